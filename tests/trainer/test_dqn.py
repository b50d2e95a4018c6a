import json

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.training import TOYS, command, envs_of, summary_in
from trainer.dqn.algorithm import Dqn, Minibatch, Transition
from trainer.envs.opening import open_envs
from trainer.settings.dqn import DqnConfig


def dqn_on(store, name, **settings):
    config = DqnConfig.of(env=f"{TOYS}:Corridor", num_envs=4, num_steps=5, min_rows=20, discount=0.5, **settings)
    dataset = store.dataset(name, example=Transition(0, 0, 0, 0, 0), max_steps=5)
    dqn = Dqn(config, envs_of(config))
    dqn.use_buffer(dataset, dataset.writer())
    return config, dqn


def test_the_policy_picks_the_later_action_and_the_target_network_values_it(store, name):
    _, dqn = dqn_on(store, name)
    dqn._player.values = lambda table, obs: table[obs]
    policy, target = jnp.array([[0.0, 1.0], [5.0, 3.0]]), jnp.array([[0.0, 0.0], [10.0, 99.0]])
    zero, one = jnp.array([0]), jnp.array([1])
    _, errors = dqn._loss(policy, target, Minibatch(zero, one, 2.0 * one, 0.5 * one, one, 1.0 * one))
    assert errors.tolist() == [1 - (2 + 0.5 * 10)]


@pytest.mark.parametrize("priority_exponent", [0.0, 0.6])
def test_it_learns_the_true_values_from_transitions_that_cross_segments(store, name, priority_exponent):
    sizes = {"total_steps": 600, "updates": 32, "target_period": 16, "return_steps": 2, "final_epsilon": 1.0}
    config, dqn = dqn_on(store, name, **sizes, learning_rate=5e-3, priority_exponent=priority_exponent)
    state = dqn.init()
    for iteration in range(config.iterations):
        state, _ = dqn.iterate(state, iteration)
    values = dqn._player.values(state.learner.policy, jnp.eye(3))
    np.testing.assert_allclose(values, [[2, 2], [4, 4], [8, 8]], atol=0.05)
    # The newest rows have by far the highest priority, so it takes many draws to be sure of meeting another.
    weights = store.dataset(name).sample(4096, seed=0, priority_exponent=1.0).weights
    assert (weights.min() < 0.5) == bool(priority_exponent)


def test_the_command_stores_each_observation_once_resumes_and_is_scored(rest, tmp_path):
    flags = "dqn", "--out", tmp_path, "--store", rest.server.url, "--dataset", rest.name, "--buffer-rows", 3000
    flags += "--num-steps", 32, "--updates", 128
    command(*flags, "--total-steps", 3000)
    command(*flags, "--total-steps", 5000, "--resume")
    assert (summary_in(tmp_path)["rows_fetched"], rest.info()["rows"]) == (5 * 2 * 128 * 64, 6 * 512)
    assert [field["name"] for field in rest.info()["fields"]] == list(Transition._fields)
    assert json.loads(command("eval", tmp_path, "--json"))["steps"] == summary_in(tmp_path)["steps"] == 9 * 512


def test_atari_frames_that_are_stored_once_give_the_stacks_that_the_agent_saw(store, name):
    batches, sizes = [], {"num_envs": 2, "num_steps": 200, "min_rows": 400, "updates": 4, "batch_size": 512}
    for once in (False, True):
        config = DqnConfig.of(env="ALE/Breakout-v5", frames_once=once, **sizes)
        dataset = store.dataset(f"{name}-{once}", example=Transition(0, 0, 0, 0, 0), max_steps=200)
        with open_envs(config.env, 2) as envs, dataset.writer() as writer:
            dqn = Dqn(config, envs)
            dqn.use_buffer(dataset, writer)
            dqn.iterate(dqn.init(), 0)
            batches.append(dqn._sample(0, 1.0)[1])
        assert dataset.info()["fields"][0]["shape"] == [4, 84, 84][once:]
    stacks, frames = batches
    goes_on = stacks.discount > 0
    assert (not goes_on.all(), not np.asarray(stacks.obs).any(axis=(2, 3)).all()) == (True, True)
    np.testing.assert_array_equal(frames.obs, stacks.obs)
    np.testing.assert_array_equal(frames.next_obs[goes_on], stacks.next_obs[goes_on])


@pytest.mark.slow
def test_it_reaches_400_on_cartpole(tmp_path):
    command("dqn", "--out", tmp_path)
    assert json.loads(command("eval", tmp_path, "--json"))["mean_return"] >= 400


def test_continuous_actions_are_refused(server, tmp_path):
    with pytest.raises(SystemExit, match="DQN needs discrete actions"):
        command("dqn", "--env", "Pendulum-v1", "--out", tmp_path, "--store", server.url)
