import importlib.util

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax import wrappers

from spillway import InvalidInputError
from tests.support.toy_envs import Corridor
from tests.support.training import TOYS, command, summary_in
from tests.support.trees import assert_identical
from trainer.envs import make_envs
from trainer.envs.opening import open_envs

KEY = jax.random.key(0)


def test_gymnax_gives_the_observation_before_the_reset():
    envs = make_envs(f"{TOYS}:short_cartpole", 2)
    state = envs.reset(KEY)[0].replace(time=jnp.array([1, 0]), x=jnp.array([1.0, 1.0]))
    step = envs.step(KEY, state, jnp.zeros(2, jnp.int32))
    assert (step.truncated.tolist(), step.terminated.tolist()) == ([True, False], [False, False])
    np.testing.assert_allclose(step.final_obs[:, 0], [1.0, 1.0], atol=0.01)
    np.testing.assert_allclose(step.obs[:, 0], [0.0, 1.0], atol=0.06)


def play(envs, key, actions):
    def step(state, action):
        result = envs.step(key, state, action)
        return result.state, result._replace(state=None)

    return jax.lax.scan(step, envs.reset(key)[0], jnp.asarray(actions))[1]


class PassingOn:
    """A wrapper as scripts define their own."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)


def steps_of(factory):
    with open_envs("own", 2, factory=factory) as envs:
        return play(envs, KEY, np.zeros((3, 2), int))


def test_a_wrapped_gymnax_env_gives_its_wrappers_steps():
    env, params = gymnax.make("Catch-bsuite")
    wrapped = PassingOn(wrappers.LogWrapper(wrappers.FlattenObservationWrapper(env)))
    plain = steps_of(lambda _: (env, params))
    flattened = plain._replace(obs=plain.obs.reshape(3, 2, 50), final_obs=plain.final_obs.reshape(3, 2, 50))
    assert_identical(steps_of(lambda _: (wrapped, params)), flattened)


def test_a_gymnax_env_with_only_a_done_flag_is_explained():
    env, params = gymnax.make("Catch-bsuite")
    with pytest.raises(InvalidInputError, match="step must give terminated, truncated and info"):
        steps_of(lambda _: (wrappers.LegacyStepAPIWrapper(env), params))


def test_a_users_own_envs_may_be_wrapped():
    assert_identical(steps_of(lambda count: PassingOn(Corridor(count))), steps_of(Corridor))


def test_gymnasium_keeps_both_ends_and_the_final_observation_for_each_agent():
    envs = make_envs(f"{TOYS}:countdowns", 2)
    actions = np.array([[[0, 0], [0, 1], [0, 0], [0, 0]], [[0, 0], [0, 0], [1, 0], [0, 0]]])
    steps = jax.jit(jax.vmap(lambda key, chosen: play(envs, key, chosen)))(jax.random.split(KEY), actions)
    np.testing.assert_array_equal(steps.reward, actions + 5)
    np.testing.assert_array_equal(steps.terminated, actions == 1)
    assert np.argwhere(steps.truncated).tolist() == [[0, 2, 0], [1, 2, 0], [1, 2, 1]]
    assert steps.final_obs["time"][0, ..., 0].T.tolist() == [[1, 2, 3, 1], [1, 2, 1, 2]]
    assert steps.obs["time"][0, ..., 0].T.tolist() == [[1, 2, 0, 1], [1, 0, 1, 2]]
    np.testing.assert_array_equal(steps.final_obs["seen"], steps.final_obs["time"] == np.arange(4))


def test_gymnasium_gives_64_bit_observations_to_a_program_that_was_compiled_for_them():
    """It is run outside the mode, which would not reach a callback's thread either."""
    envs = make_envs(f"{TOYS}:countdowns", 2)
    with jax.enable_x64(True):
        compiled = jax.jit(lambda: play(envs, KEY, [[0, 0]] * 2).obs).lower().compile()
    obs = jax.tree.map(np.asarray, compiled())
    assert_identical(obs["time"], np.array([[[1], [1]], [[2], [2]]], np.float64))
    assert obs["seen"].argmax(axis=-1).tolist() == [[1, 1], [2, 2]]


def test_gymnasium_cuts_continuous_actions_to_their_bounds():
    envs = make_envs("Gymnasium/MountainCarContinuous-v0", 2)
    np.testing.assert_allclose(play(envs, KEY, [[[50.0], [0.5]]]).reward, [[-0.1, -0.025]], 1e-5)


def test_atari_ends_an_episode_in_the_same_step_with_unclipped_rewards():
    steps = play(make_envs("ALE/MsPacman-v5", 2), KEY, np.random.default_rng(0).integers(0, 9, (800, 2)))
    time, env = np.argwhere(steps.terminated)[0]
    assert float(steps.reward.max()) >= 10
    np.testing.assert_array_equal(steps.final_obs[time, env, :3], steps.obs[time - 1, env, 1:])  # a stack of frames
    assert (steps.final_obs[time, env] != steps.obs[time, env]).any()
    np.testing.assert_array_equal((steps.final_obs != steps.obs).any((2, 3, 4)), steps.ended)


@pytest.mark.slow
def test_craftax_tells_death_from_the_time_limit():
    envs = make_envs("Craftax-Classic-Symbolic-v1", 4)
    state, first_obs = jax.jit(envs.reset)(KEY)
    last = envs._params.max_timesteps - 1
    state = state.replace(timestep=jnp.array([5, last, 5, last]), player_health=jnp.array([9, 9, -9, -9]))
    step = jax.jit(envs.step)(jax.random.key(1), state, jnp.zeros(4, jnp.int32))
    assert (step.terminated.tolist(), step.truncated.tolist()) == ([0, 0, 1, 1], [0, 1, 0, 1])
    assert step.state.timestep.tolist() == [6, 0, 0, 0]
    assert (step.obs != step.final_obs).any(1).tolist() == [0, 1, 1, 1]
    assert (step.final_obs != first_obs).sum() < (step.obs != first_obs).sum()


@pytest.mark.parametrize(
    ("env", "shape"),
    [
        ("ALE/Breakout-v5", [4, 84, 84]),
        pytest.param("Craftax-Symbolic-v1", [8268], marks=pytest.mark.slow),
        pytest.param("Craftax-Classic-Pixels-v1", [63, 63, 3], marks=pytest.mark.slow),
    ],
)
def test_a_short_run_completes_through_the_store(rest, tmp_path, env, shape):
    sizes = "--num-envs", 2, "--num-steps", 16, "--total-steps", 64, "--epochs", 1
    command("ppo", "--env", env, *sizes, "--out", tmp_path, "--store", rest.server.url, "--dataset", rest.name)
    assert summary_in(tmp_path)["rows_fetched"] == rest.info()["rows"] == 64
    assert {field["name"]: field["shape"] for field in rest.info()["fields"]}["obs"] == shape


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("cartpole", "did you mean CartPole-v1"),
        ("Craftax-Symbolic", "did you mean Craftax-Symbolic-v1"),
        ("ALE/Breakuot-v5", "did you mean ALE/Breakout-v5"),
        ("PongNoFrameskip-v4", "did you mean .*ALE/Pong-v5"),
        ("LunarLander-v3", "Box2D is not installed"),
        ("no_such_module:make", "No module named 'no_such_module'"),
        ("folder/envs.py:make", "must look like my_package.my_module:make_envs"),
        (f"{TOYS}:missing", "has no function 'missing'"),
        (f"{TOYS}:one_env", "gave Countdown; expected a trainer.envs.Envs"),
        (f"{TOYS}:too_few", r"shape \(3, 3\); expected \[4, ...\]"),
        (f"{TOYS}:resets_late", "make it with autoreset_mode='SameStep'"),
    ],
)
def test_a_bad_environment_is_explained(name, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        make_envs(name, 4)


@pytest.mark.parametrize(
    ("name", "arguments"), [("Craftax-Pixels-v1", "--no-deps craftax imageio"), ("ALE/Pong-v5", r"'\.\[atari\]'")]
)
def test_a_missing_extra_names_its_install_command(monkeypatch, name, arguments):
    monkeypatch.setattr(importlib.util, "find_spec", lambda module: None)
    with pytest.raises(InvalidInputError, match=f"`pip install {arguments}`"):
        make_envs(name, 1)
