"""`trainer.train`."""

import contextlib
import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from flax import nnx

from spillway import ConflictError, InvalidInputError
from tests.support.toy_envs import Corridor, Darts, swallows_ctrl_c
from tests.support.training import TOYS, command, summary_in
from tests.support.trees import assert_identical
from trainer import PpoConfig, train

SMALL = {"env": "CartPole-v1", "num_envs": 4, "num_steps": 32, "total_steps": 384, "epochs": 2, "storage": "device"}
TOY = {"env": "toy", "num_envs": 32, "num_steps": 4, "total_steps": 128 * 60, "num_minibatches": 2, "storage": "device"}


class Linear(nn.Module):
    outputs: list  # which has no hash

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.outputs[0], name="policy")(obs), nn.Dense(1, name="value")(obs)


LINEAR = Linear([2])


def value_is_the_parameter(params, apply, batch, hyperparameters):
    _, value = apply(params, batch.obs)
    wanted = hyperparameters.loss_params["wanted"]
    return jnp.square(value - wanted).mean(), {"wanted": wanted, "clip_seen": hyperparameters.clip}


@contextlib.contextmanager
def compilations(caplog):
    found = []
    caplog.clear()
    with jax.log_compiles():
        yield found
    found += [message[:80] for message in caplog.messages if message.startswith("Compiling")]


def test_it_gives_what_the_command_does_and_writes_and_prints_nothing(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    result = train(PpoConfig.of(**SMALL | {"storage": "store", "total_steps": 384.0}, hidden_sizes=[64, 64]))
    assert (list(tmp_path.iterdir()), capfd.readouterr()) == ([], ("", ""))

    flags = [word for name, value in SMALL.items() for word in (f"--{name.replace('_', '-')}", value)]
    command("ppo", *flags)
    (out,) = tmp_path.glob("runs/ppo-CartPole-v1-*")
    assert result.summary["params_sha256"] == summary_in(out)["params_sha256"] or jax.default_backend() != "cpu"
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert result.steps.tolist() == [record["step"] for record in records] == [128, 256, 384]
    for name in ("return", "policy_loss", "value_loss", "entropy", "kl"):
        np.testing.assert_allclose(result.curves[name], [[record[name] for record in records]], 1e-3, 1e-5)


def test_each_variant_reaches_the_loss_and_the_parameters_are_the_networks():
    config = PpoConfig.of(**TOY, learning_rate=0.1, num_seeds=2, seed=3, sweep={"clip": [0.25, 0.5]})
    own = {"envs": Corridor, "network": LINEAR, "loss": value_is_the_parameter}
    result = train(config, **own, loss_params={"wanted": jnp.array([-1.0, 2.0])})
    assert [tuple(agent.values()) for agent in result.agents] == [
        (variant, clip, seed) for variant in (0, 1) for clip in (0.25, 0.5) for seed in (3, 4)
    ]
    _, values = jax.vmap(LINEAR.apply, (0, None))(result.params, jnp.eye(3))
    np.testing.assert_allclose(values[..., 0].T, [np.repeat([-1, 2], 4)] * 3, atol=0.02)
    table = pandas.DataFrame(result.table())
    assert len(table) == 8 * 60
    assert (table.wanted == 3 * table.variant - 1).all()
    assert (table.clip_seen == table["clip"]).all()


@pytest.mark.parametrize(
    ("env", "storage", "pack"),
    [("CartPole-v1", "device", False), ("Breakout-MinAtar", "store", True), (f"{TOYS}:countdowns", "host", False)],
)
def test_a_call_with_other_values_compiles_nothing(store, caplog, env, storage, pack):
    def call(seed, rates, wanted):
        settings = SMALL | {"env": env, "storage": storage, "pack": pack, "seed": seed, "discount": seed / 10}
        config = PpoConfig.of(**settings, sweep={"learning_rate": rates}, store=store.url if pack else None)
        with compilations(caplog) as compiled:
            return train(config, loss=value_is_the_parameter, loss_params={"wanted": wanted}), compiled

    before = {info["name"] for info in store.datasets()}
    first, compiled = call(1, [1e-3, 1e-2], np.array([1.0]))
    assert compiled
    second, compiled = call(2, [0.1, 0.0], np.array([5.0]))
    assert compiled == []
    assert (second.curves["wanted"] == 5).all()
    assert first.summary["params_sha256"] != second.summary["params_sha256"]
    if jax.default_backend() == "cpu":
        assert_identical(call(1, [1e-3, 1e-2], np.array([1.0]))[0].params, first.params)
    assert {info["name"] for info in store.datasets()} == before


class Thrower(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.log_std = nnx.Linear(1, 3, rngs=rngs), nnx.Param(jnp.zeros(2))

    def __call__(self, obs):
        outputs = self.linear(obs["aim"])
        return (outputs[:, :2], self.log_std[...]), outputs[:, 2]


def test_an_nnx_network_learns_continuous_actions_and_acts_on_raw_observations():
    config = PpoConfig.of(**TOY, learning_rate=0.03, normalize_obs=True, entropy_weight=0)
    result = train(config, envs=Darts, network=nnx.bridge.to_linen(Thrower))
    aim = jnp.array([-0.8, 0.0, 0.5])
    np.testing.assert_allclose(result.act(Darts.shown(aim))[0], jnp.stack([aim, -aim], axis=1), atol=0.1)


def test_acting_takes_observations_as_the_network_saw_them_or_says_why_not():
    result = train(PpoConfig.of(**SMALL | {"env": "Breakout-MinAtar"}))
    grids, key = np.random.default_rng(0).random((50, 10, 10, 4)) < 0.3, jax.random.key(0)
    expected = result.act(grids.astype(np.float32), key=key)[0]
    for same in (grids, grids.astype(np.uint8), grids.astype(float), grids.tolist()):
        assert_identical(result.act(same, key=key)[0], expected)
    for other in (grids.transpose(0, 3, 1, 2), grids[0], {"grid": grids}, 1.0):
        with pytest.raises(InvalidInputError, match=r"obs is .*; expected float32\[N, 10, 10, 4\]"):
            result.act(other)
    with pytest.raises(InvalidInputError, match=r"memory has shape \(50, 8\); expected None"):
        result.act(grids, memory=np.zeros((50, 8)))


class Remembering(nn.Module):
    @nn.compact
    def __call__(self, obs, memory):
        memory, features = nn.GRUCell(memory.shape[1])(memory, obs.reshape(len(obs), -1))
        return nn.Dense(2)(features), nn.Dense(1)(features), memory


@pytest.mark.slow
def test_a_users_recurrent_network_solves_a_memory_task():
    sizes = {"num_envs": 32, "num_steps": 32, "sequence_steps": 16, "total_steps": 60_000, "learning_rate": 5e-3}
    config = PpoConfig.of(env="MemoryChain-bsuite", recurrent=True, storage="device", **sizes)
    assert train(config, network=Remembering()).curves["return"][0, -1] > 0.9


def test_a_run_in_a_folder_resumes_only_with_its_own_parts_and_keeps_its_table(tmp_path):
    settings = SMALL | {"out": str(tmp_path), "num_seeds": 2, "anneal": False}
    first = train(PpoConfig.of(**settings), network=LINEAR)
    for flags in (("ppo", "--resume", "--out"), ("eval",)):
        with pytest.raises(SystemExit, match="was given its own network from Python, and this is given only settings"):
            command(*flags, tmp_path)
    with pytest.raises(InvalidInputError, match="has --epochs 2, which cannot change"):
        train(PpoConfig.of(**settings | {"epochs": 1}, resume=True), network=LINEAR)
    with pytest.raises(ConflictError, match="already holds a run"):
        train(PpoConfig.of(**settings), network=LINEAR)

    with (tmp_path / "agents.csv").open("a") as table:
        table.write("0,0,512,1,1,1,1,1\n1,1,5")  # as a process leaves it that is killed after its checkpoint
    resumed = train(PpoConfig.of(**settings | {"total_steps": 640}, resume=True), network=LINEAR)
    assert resumed.steps.tolist() == [128, 256, 384, 512, 640]
    assert_identical({name: curve[:, :3] for name, curve in resumed.curves.items()}, first.curves)
    pandas.testing.assert_frame_equal(pandas.read_csv(tmp_path / "agents.csv"), pandas.DataFrame(resumed.table()))


def test_a_run_resumes_only_with_the_loss_params_that_it_had(tmp_path):
    def call(wanted, **settings):
        config = PpoConfig.of(**SMALL | settings, out=tmp_path, anneal=False)
        return train(config, loss=value_is_the_parameter, loss_params={"wanted": np.array(wanted)})

    call([0.1, 2.0])
    settings = (tmp_path / "settings.json").read_text()
    with pytest.raises(ConflictError, match="was given other loss_params"):
        call([0.1, 3.0], resume=True, total_steps=512)
    assert (tmp_path / "settings.json").read_text() == settings
    assert call([0.1, 2.0], resume=True, total_steps=512).curves["wanted"][1].tolist() == [2.0] * 4


@dataclasses.dataclass
class Corridors:
    """A dataclass that is not frozen has no hash."""

    def __call__(self, num_envs):
        return Corridor(num_envs)


TINY = TOY | {"num_envs": 2, "num_steps": 3, "total_steps": 6, "epochs": 1}


def test_the_envs_may_come_from_an_object_without_a_hash():
    assert train(PpoConfig.of(**TINY), envs=Corridors()).curves["return"].tolist() == [[8.0]]


def test_a_loss_sees_values_while_jit_is_disabled():
    seen = []

    def loss(params, apply, batch, _):
        seen.extend(batch.reward.tolist())
        return apply(params, batch.obs)[1].mean()

    with jax.disable_jit():
        train(PpoConfig.of(**TINY), envs=Corridor, network=LINEAR, loss=loss)
    assert sorted(seen) == [0, 0, 0, 0, 8, 8]


def test_a_ctrl_c_that_was_swallowed_still_ends_the_call_and_not_the_next():
    with pytest.raises(KeyboardInterrupt):
        train(PpoConfig.of(**TINY), envs=swallows_ctrl_c)
    assert train(PpoConfig.of(**TINY), envs=Corridor).steps[-1] == TINY["total_steps"]


def test_loss_params_may_be_infinite_or_as_large_as_their_dtype_allows():
    def loss(params, apply, batch, hyperparameters):
        limit, mask, scale = hyperparameters.loss_params
        return apply(params, batch.obs)[1].mean(), {"seen": jnp.isinf(limit) & (mask == 2**31 - 1) & (scale == 3)}

    given = np.array([np.inf]), np.array([2**31 - 1]), jnp.array([3], jnp.bfloat16)
    result = train(PpoConfig.of(**TINY), envs=Corridor, network=LINEAR, loss=loss, loss_params=given)
    assert result.curves["seen"].tolist() == [[1.0]]


def test_64_bit_mode_may_be_turned_on_between_calls():
    train(PpoConfig.of(**SMALL))
    with jax.enable_x64(True):
        assert np.isfinite(train(PpoConfig.of(**SMALL)).curves["value_loss"]).all()


@pytest.mark.parametrize(
    "settings",
    [{"envs": Darts, "normalize_obs": True, "normalize_rewards": True}, {"envs": Corridor, "recurrent": True}],
)
def test_the_script_may_forbid_implicit_rank_promotion(settings):
    flags = TOY | {"total_steps": 256} | settings
    envs = flags.pop("envs")
    with jax.numpy_rank_promotion("raise"):
        result = train(PpoConfig.of(**flags), envs=envs)
    assert np.isfinite(result.curves["value_loss"]).all()


def with_loss(result):
    return {"loss": lambda params, apply, batch, _: result(apply(params, batch.obs)[1])}


def with_wanted(values):
    return {"loss": value_is_the_parameter, "loss_params": {"wanted": values}}


@pytest.mark.parametrize(
    ("own", "complaint"),
    [
        ({"network": Linear}, "must be an instance of a flax.linen.Module"),
        ({"network": Linear([3])}, r"gives shapes \(\[4, 3\], \[4, 1\]\); expected logits, value as \(\[4, 2\], \[4\]"),
        ({"network": nn.Dense(2)}, r"gives shapes \[4, 2\]; expected logits, value"),
        ({"envs": Corridor(4)}, "envs must be a function of num_envs, not a Corridor"),
        (with_loss(lambda value: value), r"the loss gives shapes \[32\]; expected a scalar"),
        (with_loss(lambda value: (value.mean(), {"step": value})), "a metric named 'step'"),
        (with_loss(lambda value: (value.mean(), {"rows_fetched": value})), "a metric named 'rows_fetched'"),
        (with_loss(lambda value: (value.mean(), {"critic": {"mean": value}})), "metric 'critic' is a dict; expected"),
        (with_loss(lambda value: (value.mean(), {0: value})), "a metric named 0; expected one line of text"),
        (with_loss(lambda value: (value.mean(), {"a\nb": value})), "expected one line of text"),
        ({"loss_params": np.ones(2)}, "no use without a loss"),
        ({"loss": value_is_the_parameter, "loss_params": {"wanted": 1.0}}, "one first axis of variants"),
        ({"loss": value_is_the_parameter, "loss_params": (np.ones(2), np.ones(3))}, r"shapes \(\[2\], \[3\]\)"),
        (with_wanted(np.array([1, 2**31])), "holds 2147483648, which does not fit JAX's int32"),
        (with_wanted(np.array([1.0, -1e39])), r"holds -1e\+39, which does not fit JAX's float32"),
        (with_wanted(np.array(["huber", "mse"])), r"loss_params\['wanted'\] has dtype <U5; expected numbers"),
        (with_wanted(np.array([None, 1.0])), "has dtype object; expected numbers"),
        (with_wanted(jax.random.split(jax.random.key(0))), "holds PRNG keys; pass jax.random.key_data"),
    ],
)
def test_a_part_that_does_not_fit_is_explained(own, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        train(PpoConfig.of(**SMALL), **own)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (SMALL, r"must come from PpoConfig\.of"),
        (PpoConfig.of(num_minibatches=7), "--num-minibatches 7 does not divide"),
        (dataclasses.replace(PpoConfig.of(), storage="disk"), "storage = 'disk'"),
        (PpoConfig.of(config="run.toml"), "only the command reads a TOML file"),
        (PpoConfig.of(resume=True), "--resume needs --out"),
        (PpoConfig.of(**SMALL, variants=3), "variants is 3, but it counts the sets of loss_params: 1"),
    ],
)
def test_bad_settings_are_explained(config, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        train(config)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"learning_rte": 0.1}, "no setting 'learning_rte'; did you mean learning_rate"),
        ({"NUM_ENVS": 4}, "did you mean num_envs"),
        ({"storage": "disk"}, "storage = 'disk'"),
        ({"env": None}, "env = None"),
        ({"preset": ["atari"]}, r"preset = \['atari'\]"),
    ],
)
def test_a_wrong_keyword_is_explained_where_it_is_written(settings, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        PpoConfig.of(**settings)
