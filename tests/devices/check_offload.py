import contextlib
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from spillway import GoneError, InvalidInputError, offload
from spillway.client.shardings import one_device_at_a_time
from spillway.offload import rollout as rollout_module
from spillway.offload.tickets.redeeming import Redeemer
from tests.support import sixty_four_bits
from tests.support.devices import mesh_of, shard_shape
from tests.support.groups import limit_groups
from tests.support.slow_learner import most_steps_waiting
from tests.support.trees import assert_identical, rows_of

STEPS, ENVS, WIDTH, SIZE = 6, 8, 333, 20
POSITIONS = np.random.default_rng(0).integers(STEPS * ENVS, size=(6, SIZE))


def step(state, _):
    """Each env has a number. From the fourth step on, some rows do not fit the packing."""
    numbers, clock = state
    obs = ((numbers[:, None] * 7 + clock + jnp.arange(WIDTH)) % 5 == 0).astype(jnp.float32)
    obs = jnp.where(((numbers % 4 == 1) & (clock == 4))[:, None], obs - 0.5, obs)
    return (numbers, clock + 1), {"obs": obs, "reward": (numbers * 10 + clock).astype(jnp.float32)}


def start(envs=ENVS):
    return np.arange(envs, dtype=np.int32), np.int32(0)


@contextlib.contextmanager
def on_mesh(count, kind):
    mesh = mesh_of(count, kind)
    with jax.set_mesh(mesh) if kind == "explicit" else contextlib.nullcontext():
        yield lambda tree, *spec: jax.device_put(tree, NamedSharding(mesh, P(*spec)))


@pytest.fixture(params=["device", "host", "store"])
def storage(request):
    return request.getfixturevalue("dataset") if request.param == "store" else request.param


def descend(weights, rows):
    gradient = jax.grad(lambda weights: jnp.mean(((rows["obs"] * weights).sum(axis=1) - rows["reward"]) ** 2))(weights)
    return weights - 1e-3 * gradient, None


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(("count", "kind"), [(2, "automatic"), (4, "automatic"), (4, "explicit")])
def test_scan_gives_split_minibatches_and_one_devices_step(storage, count, kind, pack, monkeypatch):
    expected = rows_of(jax.lax.scan(step, start(), length=STEPS)[1], POSITIONS)
    alone = jax.lax.scan(descend, jnp.zeros(WIDTH), expected)[0]
    programs, scan_group = [], rollout_module.scan_group

    def noting_the_program(*arguments):
        programs.append(scan_group.lower(*arguments).compile().as_text())
        return scan_group(*arguments)

    monkeypatch.setattr(rollout_module, "scan_group", noting_the_program)
    with on_mesh(count, kind) as put:
        init = put(start()[0], "data"), put(start()[1])
        _, rollout = offload.scan(step, init, length=STEPS, storage=storage, keep="reward", pack=pack, segment_steps=2)
        minibatches = list(rollout.minibatches(POSITIONS))
        weights, _ = rollout.scan(descend, put(np.zeros(WIDTH, np.float32)), POSITIONS)
        with pytest.raises(InvalidInputError, match=f"multiple of {count}"):
            rollout.minibatches(POSITIONS[:, :5])
    assert {shard_shape(leaf)[0] for leaf in jax.tree.leaves(minibatches)} == {SIZE // count}
    assert_identical(jax.tree.map(lambda *rows: np.stack(rows), *minibatches), expected)
    np.testing.assert_allclose(weights, alone, rtol=1e-5)
    # Of one device's program: it has its part of a minibatch, and nothing as large as a whole one or a whole rollout.
    assert f"{SIZE // count},{WIDTH}]" in programs[0]
    assert not re.findall(rf"[\[,]({SIZE}|{STEPS},{ENVS}|{STEPS * ENVS}),(1,)?{WIDTH}\]", programs[0])


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_a_loop_in_python_does_not_run_ahead_of_the_devices(dataset, kind, monkeypatch):
    limit_groups(monkeypatch, 1)
    with on_mesh(4, kind) as put:
        _, rollout = offload.scan(step, (put(start()[0], "data"), put(start()[1])), length=STEPS, storage=dataset)
        assert most_steps_waiting(rollout.minibatches(POSITIONS), "obs") <= 1


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_scan_spreads_a_population(storage, kind):
    init = np.arange(4 * ENVS, dtype=np.int32).reshape(4, ENVS), np.zeros(4, np.int32)
    positions = np.stack([np.roll(POSITIONS, agent) for agent in range(4)])
    expected = jax.vmap(lambda init, chosen: rows_of(jax.lax.scan(step, init, length=STEPS)[1], chosen))(
        init, positions
    )
    with on_mesh(4, kind) as put:
        options = {"keep": "reward", "pack": True, "segment_steps": 2, "population": 4}
        _, rollout = offload.scan(step, put(init, "data"), length=STEPS, storage=storage, **options)
        _, seen = rollout.scan(lambda _, rows: (None, rows), None, positions)
    assert shard_shape(seen["obs"])[0] == 1
    assert_identical(seen, expected)


def train_on_own_envs(scan, numbers):
    """Under `shard_map`. The weights are the same on all devices, so JAX adds up their gradients."""

    def iteration(carry, _):
        state, rollout = scan(step, carry[0], None, STEPS)
        minibatches = jax.tree.map(lambda x: x.reshape(3, -1, *x.shape[2:])[:, ::-1], rollout)
        return (state, scan(descend, carry[1], minibatches)[0]), None

    return jax.lax.scan(iteration, ((numbers, 0), jnp.zeros(WIDTH)), None, 3)[0][1]


@pytest.mark.parametrize("count", [2, 4])
def test_spill_under_shard_map(storage, count):
    spill, numbers = offload.Spill(storage, pack=storage != "device", segment_steps=2), start()[0]
    on_each = partial(jax.shard_map, mesh=mesh_of(count), in_specs=P("data"), out_specs=P())
    ours, theirs = (jax.jit(on_each(partial(train_on_own_envs, scan)))(numbers) for scan in (spill.scan, jax.lax.scan))
    assert_identical(ours, theirs)
    if not isinstance(storage, str):
        writers = {record["writer"] for record in storage.segments()}
        assert [len(storage.segments(writer=writer)) for writer in writers] == [6] * count


def test_spill_with_large_segments_on_more_devices_than_cores():
    spill = offload.Spill("host")

    def total(image):
        rollout = spill.scan(lambda image, _: (image + 1, {"obs": image}), image, None, 4)[1]
        return jax.lax.psum(spill.fetch(rollout)["obs"].mean(), "data")

    program = jax.shard_map(total, mesh=mesh_of(4), in_specs=P("data"), out_specs=P())
    assert jax.jit(program)(jnp.zeros((16, 2**17))) == 6


@pytest.mark.parametrize(("count", "kind"), [(2, "automatic"), (4, "automatic"), (4, "explicit")])
def test_spill_on_a_mesh_fetches_each_devices_part(dataset, count, kind, monkeypatch):
    def train(scan, init):
        rollout = scan(step, init, None, STEPS)[1]
        order = {"out_sharding": P(None, "data")} if kind == "explicit" else {}
        minibatches = jax.tree.map(lambda x: x.at[np.divmod(POSITIONS, ENVS)].get(**order), rollout)
        return scan(lambda weights, rows: (descend(weights, rows)[0], [rows]), jnp.zeros(WIDTH), minibatches)

    fetched, fetch = [], Redeemer._await
    monkeypatch.setattr(Redeemer, "_await", lambda *given: fetched.append(given[1].shape[1]) or fetch(*given))
    spill = offload.Spill(dataset, pack=True, segment_steps=2)
    with on_mesh(count, kind) as put:
        init = put(start()[0], "data"), put(start()[1])
        (weights, seen), expected = (jax.jit(partial(train, scan))(init) for scan in (spill.scan, jax.lax.scan))
    jax.block_until_ready((weights, seen))  # until then, the callbacks may not have run
    assert fetched == [SIZE // count] * count
    assert shard_shape(seen[0]["obs"])[1] == SIZE // count
    assert_identical(seen, expected[1])
    np.testing.assert_allclose(weights, expected[0], rtol=1e-5)


def assert_four_seeds_collect_as_without_a_spill(dataset, placed):
    def collect(scan, fetch, init):
        return fetch(scan(step, init, None, STEPS)[1])

    spill = offload.Spill(dataset, pack=True)
    init = np.arange(4 * ENVS, dtype=np.int32).reshape(4, ENVS), np.zeros(4, np.int32)
    ours = jax.jit(jax.vmap(partial(collect, spill.scan, spill.fetch)))(placed(init))
    with one_device_at_a_time():
        assert_identical(ours, jax.vmap(partial(collect, jax.lax.scan, lambda rows: rows))(init))
    assert dataset.info()["rows"] == 4 * STEPS * ENVS


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_spill_under_vmap_with_the_seeds_on_the_devices(dataset, kind):
    with on_mesh(4, kind) as put:
        assert_four_seeds_collect_as_without_a_spill(dataset, lambda init: put(init, "data"))


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="it cannot compile axis_index in nested shard_maps")
def test_spill_under_vmap_with_the_seeds_on_one_axis_of_a_mesh_and_the_envs_on_the_other(dataset):
    specs = P("seeds", "envs"), P("seeds")
    with jax.set_mesh(jax.make_mesh((2, 2), ("seeds", "envs"), (jax.sharding.AxisType.Explicit,) * 2)):
        assert_four_seeds_collect_as_without_a_spill(dataset, lambda init: jax.device_put(init, specs))
    assert [record["envs"] for record in dataset.segments()] == [ENVS] * 4  # two seeds, and half the envs of each


@pytest.mark.parametrize("kind", ["host", "device"])
def test_spill_works_through_jaxs_own_callbacks_where_it_cannot_see_the_mesh(kind):
    """An accelerator always takes that way."""

    def collect(scan, fetch, numbers):
        return fetch(scan(step, (numbers, 0), None, STEPS if kind == "host" else 4)[1])

    spill, split = offload.Spill(kind, pack=True, segment_steps=2), NamedSharding(mesh_of(2), P("data"))
    ours = jax.jit(partial(collect, spill.scan, spill.fetch), in_shardings=split)(start()[0])
    assert_identical(ours, collect(jax.lax.scan, lambda rows: rows, start()[0]))


def test_64_bit_values_come_whole_through_jaxs_own_callbacks():
    spill = offload.Spill("host", fields=list(sixty_four_bits.ROWS), segment_steps=2)
    rows = sixty_four_bits.spilled(spill, out_shardings=NamedSharding(mesh_of(2), P("data")))
    assert_identical(rows, rows_of(sixty_four_bits.ROWS, sixty_four_bits.POSITIONS))


def test_an_error_on_one_device_ends_all(dataset):
    spill, specs = offload.Spill(dataset), {"mesh": mesh_of(4), "in_specs": P(None, "data")}
    collect = jax.shard_map(
        lambda numbers: spill.scan(step, (numbers[0], 0), None, STEPS)[1], out_specs=P(None, "data"), **specs
    )
    total = jax.shard_map(lambda rows: jax.lax.psum(spill.fetch(rows)["obs"].sum(), "data"), out_specs=P(), **specs)
    with spill:
        rollout = jax.jit(collect)(start()[0][None])
    dataset.delete_segment(2)
    with pytest.raises(GoneError, match="field 'obs'"), spill:
        jax.block_until_ready(jax.jit(total)(rollout))
