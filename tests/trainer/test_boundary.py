"""What users' environments really give: each is put right, or refused in one line."""

from functools import partial
from unittest import mock

import flax.linen as nn
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.wrappers.vector import DictInfoToList

from spillway import InvalidInputError
from tests.support.toy_envs import Clock, switches
from tests.support.training import TOYS
from tests.support.trees import assert_identical
from trainer import PpoConfig, train
from trainer.envs import Actions, make_envs
from trainer.envs.checked import CheckedEnvs
from trainer.envs.opening import open_envs
from trainer.settings.dqn import DqnConfig

KEY = jax.random.key(0)
SIZES = {"env": "clock", "num_envs": 4, "num_steps": 8, "total_steps": 96, "epochs": 1, "num_minibatches": 1}


def play(envs, actions):
    def step(state, action):
        result = envs.step(KEY, state, action)
        return result.state, result._replace(state=None)

    return jax.lax.scan(step, envs.reset(KEY)[0], jnp.asarray(actions))


def changing(names, change):
    return lambda step: step._replace(**{name: jax.tree.map(change, getattr(step, name)) for name in names.split()})


@pytest.mark.parametrize(
    "change",
    [
        changing("terminated truncated", lambda flag: flag.astype(jnp.int32)),
        changing("terminated truncated", lambda flag: 255 * flag.astype(jnp.uint8)),
        changing("terminated truncated reward", lambda values: values.astype(jnp.float16)[:, None]),
        changing("reward", lambda reward: 1),
        changing("terminated", lambda flag: False),
        changing("terminated", lambda flag: np.zeros(4, int)),
        changing("obs final_obs state", lambda values: values.astype(jnp.int32)),
        tuple,
    ],
)
def test_other_dtypes_and_shapes_give_the_same_steps(change):
    clean, changed = (play(CheckedEnvs(envs, 4), np.zeros((6, 4), int))[1] for envs in (Clock(4), Clock(4, change)))
    assert_identical(changed, clean)


@pytest.mark.parametrize("env", [name for name in gymnax.registered_envs if "MNIST" not in name])  # it downloads
def test_trusting_an_env_changes_no_dtype(env):
    envs = make_envs(env, 2)
    trusted, watched = CheckedEnvs(envs, 2, is_trusted=True), CheckedEnvs(envs, 2)
    state, obs = jax.eval_shape(watched.reset, KEY)
    assert jax.eval_shape(trusted.reset, KEY) == (watched.saved(state), obs)


def test_the_step_of_a_trusted_env_is_traced_once():
    kind = type(gymnax.make("CartPole-v1")[0])
    with mock.patch.object(kind, "step_env", autospec=True, side_effect=kind.step_env) as step:
        play(CheckedEnvs(make_envs("CartPole-v1", 4), 4, is_trusted=True), np.zeros((2, 4), int))
    assert step.call_count == 1


def test_integer_flags_store_the_true_final_observation(store, name):
    envs = partial(Clock, change=changing("terminated truncated", lambda flag: flag.astype(jnp.int32)))
    train(PpoConfig.of(**SIZES, store=store.url, dataset=name, store_final_obs=True, retain="all"), envs=envs)
    rows = store.dataset(name).gather(np.arange(96)).data
    assert rows["truncated"].dtype == bool
    assert rows["final_obs"]["time"][rows["truncated"]].ravel().tolist() == [5.0] * 16


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (changing("reward", lambda reward: jnp.ones((4, 2))), r"reward is \[4, 2\]; expected \[4\]"),
        (changing("truncated", lambda flag: flag[:3]), r"truncated is \[3\]; expected \[4\]"),
        (lambda step: step._replace(truncated=None), r"truncated is None; expected \[4\]"),
        (changing("obs", lambda obs: obs[:, 0]), r"obs is {'time': \[4\]}, but what reset gave is {'time': \[4, 1\]}"),
        (lambda step: step._replace(final_obs=step.obs["time"]), r"final_obs is \[4, 1\], but obs is {'time'"),
        (lambda step: step._replace(state=(step.state, 0)), "state is .* but what reset gave"),
        (lambda step: step[:5], "gave no trainer.envs.Step"),
        (lambda step: step._replace(final_obs=None), "PPO needs the env's final_obs"),
    ],
)
def test_what_cannot_be_put_right_is_named(change, complaint):
    with pytest.raises(InvalidInputError, match=complaint) as caught:
        train(PpoConfig.of(**SIZES, storage="device"), envs=partial(Clock, change=change))
    assert "\n" not in str(caught.value)


def spoiling(field, at_step, value=jnp.nan):
    """In env 2. The state counts the steps taken."""

    def change(step):
        is_spoiled = (step.state == at_step + 1) & (jnp.arange(4) == 2)
        return changing(field, lambda leaf: jnp.where(is_spoiled, value, leaf.T).T)(step)

    return partial(Clock, change=change)


@pytest.mark.parametrize(
    ("envs", "complaint"),
    [
        (spoiling("obs", 10), "obs.time is not finite in env 2 at step 11"),
        (spoiling("reward", 3, jnp.inf), "reward is not finite in env 2 at step 3"),
        (spoiling("final_obs", 4), "final_obs.time is not finite in env 2 at step 4"),
        (spoiling("obs reward", 3), "reward is not finite in env 2 at step 3"),
        (spoiling("final_obs", 3), None),  # nothing reads it where the episode goes on
    ],
)
def test_the_first_value_that_is_not_finite_is_found(envs, complaint):
    checked = CheckedEnvs(envs(4), 4)
    faults = checked.faults(play(checked, np.zeros((16, 4), int))[0], first_step=0)
    assert [fault.message for fault in faults.values()] == [complaint] * bool(complaint)


def test_a_run_ends_with_the_field_env_and_step_which_count_on_after_a_resume(tmp_path):
    envs, settings = spoiling("obs", 29), SIZES | {"storage": "device", "out": tmp_path, "anneal": False}
    train(PpoConfig.of(**settings), envs=envs)
    with pytest.raises(InvalidInputError, match=r"^the environment's obs\.time is not finite in env 2 at step 30$"):
        train(PpoConfig.of(**settings | {"total_steps": 960}, resume=True), envs=envs)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["3"]


def test_dqn_names_it_too(server):
    config = DqnConfig.of(env="clock", num_envs=4, num_steps=16, total_steps=4000, store=server.url)
    with pytest.raises(InvalidInputError, match="reward is not finite in env 2 at step 20"):
        train(config, envs=spoiling("reward", 20))


class Alone(Clock):
    """It also observes its neighbours, of whom there are none."""

    def reset(self, key):
        steps, obs = super().reset(key)
        return steps, self.with_neighbours(obs)

    def step(self, key, steps, action):
        step = super().step(key, steps, action)
        return step._replace(obs=self.with_neighbours(step.obs), final_obs=self.with_neighbours(step.final_obs))

    def with_neighbours(self, obs):
        return obs | {"neighbours": jnp.zeros((len(self.zeros), 0, 2))}


class RemembersTheTime(nn.Module):
    @nn.compact
    def __call__(self, obs, memory):
        return nn.Dense(2)(memory), nn.Dense(1)(memory), memory + obs["time"]


def test_an_observation_may_have_an_empty_part_in_ppo():
    config = PpoConfig.of(**SIZES, storage="device", recurrent=True, num_seeds=2)
    assert train(config, envs=Alone, network=RemembersTheTime()).summary["final_returns"] == [5, 5]


def test_an_observation_may_have_an_empty_part_in_dqn(server):
    config = DqnConfig.of(env="clock", num_envs=4, num_steps=8, total_steps=96, min_rows=16, store=server.url)
    assert train(config, envs=Alone).summary["final_return"] == 5


class Unlucky(Clock):
    """At the third step, one agent in two gets a reward that is NaN."""

    def step(self, key, steps, action):
        step = super().step(key, steps, action)
        return step._replace(reward=jnp.where((steps == 2) & jax.random.bernoulli(key), jnp.nan, step.reward))


def test_the_other_agents_of_a_population_go_on(caplog):
    result = train(PpoConfig.of(**SIZES, storage="device", num_seeds=6), envs=Unlucky)
    unlucky = [index for index, agent in enumerate(result.summary["agents"]) if agent["diverged"]]
    assert 0 < len(unlucky) < 6
    assert caplog.messages == [
        f"Agent {agent} cannot go on learning: the environment's reward is not finite in env {4 * agent} at step 2."
        for agent in unlucky
    ]


def test_the_env_is_not_blamed_for_what_a_diverged_policy_made_it_do():
    class Echo(Clock):
        actions = Actions(1, continuous=True)

        def step(self, key, steps, action):
            return super().step(key, steps, action)._replace(reward=action)

    envs = CheckedEnvs(Echo(4), 4)
    state, steps = play(envs, np.full((2, 4, 1), np.nan))
    assert (np.isnan(steps.reward).all(), envs.faults(state, 0)) == (True, {})


def test_a_gymnasium_env_that_fills_one_array_keeps_its_last_observation():
    with open_envs(f"{TOYS}:switches", 2) as envs:
        assert envs.actions == Actions((2, 3))
        _, steps = play(envs, np.tile([[0, 2], [1, 0]], (3, 1, 1)))
    assert steps.final_obs[2].tolist() == [[3, 10, 22], [3, 11, 20]]
    assert not steps.obs[2].any()


@pytest.mark.parametrize("is_masked", [False, True])
def test_info_may_be_a_list_with_a_dict_for_each_env(is_masked):
    def taxis(num_envs):
        return gymnasium.make_vec("Taxi-v4", num_envs, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=3)

    def steps_of(factory):
        with open_envs("taxis", 4, is_masked, factory) as envs:
            return jax.device_get(play(envs, np.arange(28).reshape(7, 4) % 3)[1])

    expected = steps_of(taxis)
    assert expected.truncated.sum() == 8
    assert_identical(steps_of(lambda num_envs: DictInfoToList(taxis(num_envs))), expected)


def test_an_end_without_a_final_observation_is_named():
    class Silent(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    with (
        open_envs("silent", 2, factory=lambda num_envs: Silent(switches(num_envs))) as envs,
        pytest.raises(jax.errors.JaxRuntimeError, match="an episode ended, but the env's info has no 'final_obs'"),
    ):
        jax.block_until_ready(play(envs, np.zeros((3, 2, 2), int)))


@pytest.mark.slow
def test_one_in_another_process_is_warned_of(caplog):
    with open_envs(f"{TOYS}:switches_elsewhere", 1) as envs:
        jax.block_until_ready(play(envs, np.zeros((90, 1, 2), int)))
    assert ["make its step return a copy" in message for message in caplog.messages] == [True]


def test_an_env_says_how_it_closes_and_that_it_cannot_be_restored(store, name, tmp_path):
    closed = []

    class Outside(Clock):
        restorable = False

        def close(self):
            closed.append(self)

    settings = SIZES | {"out": tmp_path, "store": store.url, "dataset": name, "retain": "all", "anneal": False}
    train(PpoConfig.of(**settings), envs=Outside)
    train(PpoConfig.of(**settings | {"total_steps": 128}, resume=True), envs=Outside)
    last = store.dataset(name).segments()[-1]
    assert (len(closed), last["first_step"]) == (2, 25)
    assert store.dataset(name).gather([last["first_row"]]).data["obs"]["time"] == 0  # a restored clock would show 4
