"""MultiDiscrete actions and action masks."""

import itertools
import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnax.environments import spaces as gymnax_spaces

from spillway import InvalidInputError
from tests.support.toy_envs import Clock, Lock
from tests.support.training import TOYS, command
from trainer import PpoConfig, train
from trainer.envs import Actions
from trainer.envs.action_spaces import actions_of, native_actions
from trainer.envs.masks import mask_in, masked, without_minus_infinity
from trainer.ppo.networks import distribution

LOCK = {"env": f"{TOYS}:Lock", "num_envs": 32, "num_steps": 8, "total_steps": 256 * 30, "learning_rate": 0.01}


def all_rows(dataset):
    return dataset.gather(np.arange(len(dataset))).data


def test_a_multidiscrete_task_is_learned_and_no_masked_action_is_ever_taken(store, name):
    result = train(PpoConfig.of(**LOCK, mask_actions=True, store=store.url, dataset=name, retain="all"))
    returns = result.curves["return"][0]
    assert returns[0] < 1.1 < 1.95 < returns[-1]  # guessing among the allowed pays 1/2 + 1/3
    rows = all_rows(store.dataset(name))
    assert rows["action"].shape == (256 * 30, 2)
    assert np.take_along_axis(rows["obs"]["action_mask"], rows["action"] + [0, 3], axis=1).all()
    assert np.isfinite(result.curves["entropy"]).all()
    digits, obs = Lock(50).reset(jax.random.key(1))
    np.testing.assert_array_equal(result.act(obs)[0], digits)


def test_a_mask_is_applied_only_when_asked_for(caplog):
    result = train(PpoConfig.of(**LOCK | {"total_steps": 256}, storage="device"))
    assert result.curves["return"][0, 0] < -100
    assert "not applied without --mask-actions" in caplog.text


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_taxis_mask_comes_from_its_info(store, name, tmp_path, algorithm):
    """A pick-up or a drop-off that is masked costs 10, and a random agent tries one at every third step."""
    flags = "--env", "Taxi-v4", "--mask-actions", "--num-envs", 2, "--num-steps", 128, "--total-steps", 512
    flags += ("--min-rows", 256, "--updates", 2) if algorithm == "dqn" else ("--epochs", 1)
    command(algorithm, *flags, "--out", tmp_path, "--store", store.url, "--dataset", name)
    rows = all_rows(store.dataset(name))
    assert rows["truncated"].any()
    assert rows["obs"]["action_mask"][np.arange(512), rows["action"]].all()
    assert (rows["reward"].min(), set(rows["action"].tolist()) >= {0, 1, 2, 3}) == (-1, True)
    scored = json.loads(command("eval", tmp_path, "--json", "--episodes", 2))
    assert scored["mean_return"] >= -200


def test_the_distribution_is_the_product_of_its_parts_without_the_masked():
    logits, mask = jnp.array([[0.0, 50.0, 1.0, 2.0, -1.0]]), jnp.array([[1, 0, 1, 1, 1]])

    def policy(logits):
        return distribution(masked(logits, {"action_mask": mask}), Actions((3, 2)))

    pairs = list(itertools.product(range(3), range(2)))
    chances = np.array([np.exp(policy(logits).log_prob(jnp.array([pair])))[0] for pair in pairs])
    expected = np.outer([1, 0, np.e], np.exp([2, -1])).ravel()
    np.testing.assert_allclose(chances, expected / expected.sum(), rtol=1e-5)
    np.testing.assert_allclose(policy(logits).entropy(), -(chances * np.log(chances + 1e-30)).sum(), rtol=1e-5)
    assert policy(logits).mode().tolist() == [[2, 0]]
    gradient = jax.grad(lambda logits: policy(logits).entropy().sum())(logits)
    assert (np.isfinite(gradient).all(), gradient[0, 1]) == (True, 0)
    draws = policy(jnp.tile(logits, (20_000, 1))).sample(jax.random.key(0))
    np.testing.assert_allclose(np.bincount(2 * draws[:, 0] + draws[:, 1]) / 20_000, chances, atol=0.01)


@pytest.mark.parametrize(
    "mask",
    [np.array([[1, 0, 0, 1]]), np.array([[[True, False], [False, True]]]), (np.array([[1.0, 0]]), np.array([[0, 1]]))],
)
def test_a_mask_may_be_flat_or_by_part(mask):
    assert mask_in({"action_mask": mask}).tolist() == [[True, False, False, True]]


@pytest.mark.parametrize(
    ("space", "sizes", "native"),
    [
        (spaces.MultiBinary(2), (2, 2), [[1, 0]]),
        (spaces.Tuple([spaces.Discrete(2, start=5), spaces.Discrete(3)]), (2, 3), ([6], [0])),
        (gymnax_spaces.Tuple([gymnax_spaces.Discrete(2), gymnax_spaces.Discrete(3)]), (2, 3), ([1], [0])),
    ],
)
def test_other_spaces_of_several_choices(space, sizes, native):
    assert actions_of(space) == Actions(list(sizes))
    assert jax.tree.map(np.ndarray.tolist, native_actions(space, np.array([[1, 0]]))) == native


class Masked(Clock):
    def __init__(self, num_envs, mask_at):
        super().__init__(num_envs, lambda step: step._replace(obs=self.shown(step.state), final_obs=self.shown(0)))
        self.mask_at = mask_at

    def shown(self, steps):
        return {"action_mask": self.mask_at((self.zeros + steps)[:, None])}

    def reset(self, key):
        return self.zeros, self.shown(0)


@pytest.mark.parametrize(
    ("env", "envs", "complaint"),
    [
        ("CartPole-v1", None, "needs an 'action_mask' in the observations"),
        ("Pendulum-v1", None, "needs discrete actions"),
        ("own", partial(Masked, mask_at=lambda steps: steps < jnp.ones(3)), "has 3 values; expected 2"),
        ("own", partial(Masked, mask_at=lambda steps: steps < jnp.array([2, 3])), "no action in env 0 at step 3"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_refused(env, envs, complaint):
    sizes = {"num_envs": 2, "num_steps": 8, "total_steps": 16, "num_minibatches": 1}
    with pytest.raises(InvalidInputError, match=complaint):
        train(PpoConfig.of(env=env, **sizes, mask_actions=True, storage="device"), envs=envs)


def test_dqn_refuses_several_choices(server, tmp_path):
    with pytest.raises(SystemExit, match="has MultiDiscrete ones; try ppo"):
        command("dqn", "--env", f"{TOYS}:Lock", "--out", tmp_path, "--store", server.url)


@pytest.mark.parametrize(("given", "size"), [(np.int64(3), 3), (jnp.int32(3), 3), (jnp.array([[2, 3]]), (2, 3))])
def test_sizes_from_arrays_are_plain_integers(given, size):
    assert repr(Actions(given)) == repr(Actions(size))


@pytest.mark.parametrize("size", [0, 2.5, "3", (2, 0), ()])
def test_a_size_that_counts_nothing_is_refused(size):
    with pytest.raises(InvalidInputError, match="size"):
        Actions(size)


def test_a_mask_overrules_a_network_that_rules_out_all_that_it_allows():
    logits = without_minus_infinity(jnp.tile(jnp.array([0, -jnp.inf, -jnp.inf]), (200, 1)))
    pi = distribution(masked(logits, {"action_mask": jnp.tile(jnp.array([0, 0, 1]), (200, 1))}), Actions(3))
    assert set(pi.sample(jax.random.key(0)).tolist()) == {2}
