import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spillway import offload
from tests.support import sparse
from tests.support.groups import limit_groups
from tests.support.training import command, summary_in
from tests.support.trees import assert_identical, rows_of

# The first six steps fit the packing that they lead to. Later ones have misfits.
XS = jax.tree.map(lambda *parts: np.concatenate(parts), *map(sparse.segment, range(3)))
POSITIONS = np.stack([np.arange(48), np.random.default_rng(0).permutation(144)[:48], 143 - np.arange(48)]).reshape(
    6, -1
)


def replay(carry, x):
    return carry, x


def device_bytes(rollout):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(rollout._on_device))


@pytest.fixture(params=["device", "host", "store"])
def storage(request, monkeypatch):
    limit_groups(monkeypatch, 60_000)  # groups with misfits, and one without
    return request.getfixturevalue("dataset") if request.param == "store" else request.param


def test_rows_that_do_not_fit_come_back_unchanged(storage):
    for _ in range(2):
        _, rollout = offload.scan(replay, None, XS, storage=storage, keep="reward", pack=True, segment_steps=5)
        assert_identical(rollout.kept["reward"], XS["reward"])
        assert_identical(rollout.scan(replay, None, POSITIONS)[1], rows_of(XS, POSITIONS))
        assert_identical(list(rollout.minibatches(POSITIONS)), [rows_of(XS, row) for row in POSITIONS])
    if storage == "device":
        assert device_bytes(rollout) < XS["view"].nbytes / 4
    else:
        assert [name for name, one in rollout._away.finish().fields.items() if one.packing] == [
            "counts",
            "grid",
            "view",
        ]


@pytest.mark.parametrize("is_x64", [False, True])
def test_a_script_may_refuse_implicit_promotion(is_x64):
    spill = offload.Spill("host", fields="view", pack=True, segment_steps=6)
    with jax.enable_x64(is_x64), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        for storage in ("device", "host"):
            _, rollout = offload.scan(replay, None, XS, storage=storage, pack=True, segment_steps=6)
            assert_identical(rollout.scan(replay, None, POSITIONS)[1], rows_of(XS, POSITIONS))
        assert_identical(spill.fetch(spill.scan(replay, None, XS)[1]), XS)


def test_a_field_with_empty_rows_comes_back(storage):
    xs = XS | {"nothing": np.zeros((*XS["reward"].shape, 0), np.float32)}
    _, rollout = offload.scan(replay, None, xs, storage=storage, pack=True)
    assert_identical(rollout.scan(replay, None, POSITIONS)[1], rows_of(xs, POSITIONS))


@pytest.mark.parametrize(("pack", "steps"), [(False, [32] * 4), (True, [128])])
def test_a_small_rollout_is_one_segment_only_if_it_is_packed(dataset, pack, steps):
    def blank(carry, _):
        return carry, jnp.zeros((64, 1024))

    _, rollout = offload.scan(blank, None, length=128, storage=dataset, pack=pack)
    next(rollout.minibatches([[0]]))
    assert [segment["steps"] for segment in dataset.segments()] == steps
    assert offload.plan(blank, None, length=128, pack=pack).segment_steps == steps[0]


def test_a_population_is_packed_too(storage):
    xs, positions = jax.tree.map(lambda x: np.stack([x, x[:, ::-1]]), XS), np.stack([POSITIONS, POSITIONS[::-1]])
    _, rollout = offload.scan(replay, None, xs, storage=storage, pack=["view", "grid"], segment_steps=6, population=2)
    each = [rows_of(jax.tree.map(lambda x, agent=agent: x[agent], xs), positions[agent]) for agent in range(2)]
    assert_identical(rollout.scan(replay, None, positions)[1], jax.tree.map(lambda *rows: np.stack(rows), *each))


def test_a_rollout_of_nothing_but_misfits_is_whole_and_the_next_is_surveyed_anew(storage):
    def ramp(level, _):
        return level + 1.0, {"obs": jnp.full((8, 256), level), "keys": jax.random.split(jax.random.key(0), 8)}

    for first in (0.0, 100.0):
        _, rollout = offload.scan(ramp, first, length=18, storage=storage, pack=True, segment_steps=2)
        expected = jax.lax.scan(ramp, first, length=18)[1]
        assert_identical(rollout.scan(replay, None, POSITIONS)[1], rows_of(expected, POSITIONS))
    if storage == "device":
        assert device_bytes(rollout) == 144 * (256 + 8)


def test_under_jit_named_fields_are_packed_and_a_misfit_is_an_error(caplog):
    def read(xs, pack):
        _, rollout = offload.scan(replay, None, xs, storage="device", pack=pack)
        sizes.append(device_bytes(rollout))
        return rollout.scan(replay, None, POSITIONS[:2])[1]

    sizes, fitting, read = [], {"view": XS["view"][:6]}, jax.jit(read, static_argnums=1)
    for pack in ("view", True):
        assert_identical(read(fitting, pack), rows_of(fitting, POSITIONS[:2]))
        assert ("Name the fields to pack" in caplog.text) == (pack is True)
    assert sizes[0] < sizes[1] / 10
    with pytest.raises(Exception, match=r"field 'view' has a row.*leave it out of pack="):
        jax.block_until_ready(read({"view": XS["view"][6:12]}, "view"))


def test_a_run_says_what_packing_does_or_would_do(server, tmp_path):
    flags = "--num-envs", 8, "--num-steps", 16, "--total-steps", 256, "--epochs", 1
    plain = command("ppo", *flags, "--storage", "device", "--out", tmp_path / "plain")
    packed = command("ppo", *flags, "--pack", "--store", server.url, "--out", tmp_path / "packed")
    assert "--pack would make observations 31x smaller" in plain
    assert "made observations 31x smaller" in packed
    if jax.default_backend() == "cpu":
        assert summary_in(tmp_path / "plain")["params_sha256"] == summary_in(tmp_path / "packed")["params_sha256"]


@pytest.mark.slow
def test_dqn_learns_the_same_from_packed_rows(server, tmp_path):
    flags = "dqn", "--env", "Breakout-MinAtar", "--store", server.url, "--min-rows", 256, "--total-steps", 4096
    command(*flags, "--out", tmp_path / "plain")
    command(*flags, "--out", tmp_path / "packed", "--pack")
    plain, packed = summary_in(tmp_path / "plain"), summary_in(tmp_path / "packed")
    assert (plain["packed"], packed["packed"], packed["params_sha256"]) == (False, True, plain["params_sha256"])
