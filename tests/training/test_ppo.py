import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

from tests.support.trees import assert_identical
from trainer import InvalidInputError
from trainer.client import prefetch
from trainer.envs import Actions, Step, make_envs
from trainer.episodes import Episodes
from trainer.ppo import objective
from trainer.ppo.algorithm import Ppo
from trainer.ppo.config import PpoConfig
from trainer.ppo.networks import Gaussian


@pytest.mark.parametrize(
    ("terminated", "truncated", "middle"),
    [
        (False, False, (2 + 0.5 * 30 - 20) + 0.25 * (3 + 0.5 * 40 - 30)),
        (True, False, 2 - 20),
        (False, True, 2 + 0.5 * 100 - 20),
        (True, True, 2 - 20),
    ],
)
def test_advantages_at_each_kind_of_episode_end(terminated, truncated, middle):
    def column(*values):
        return jnp.array(values)[:, None]

    advantages = objective.generalised_advantages(
        reward=column(1.0, 2.0, 3.0),
        value=column(10.0, 20.0, 30.0),
        terminated=column(False, terminated, False),
        truncated=column(False, truncated, False),
        final_value=column(0.0, 100.0, 0.0),
        last_value=jnp.array([40.0]),
        discount=0.5,
        gae_lambda=0.5,
    )
    assert advantages[:, 0].tolist() == [(1 + 0.5 * 20 - 10) + 0.25 * middle, middle, 3 + 0.5 * 40 - 30]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.1, 2.0, -2.2, -2.2),
        (1.5, 2.0, -2.4, 0.0),
        (0.5, 2.0, -1.0, -1.0),
        (0.5, -2.0, 1.6, 0.0),
        (1.5, -2.0, 3.0, 3.0),
    ],
)
def test_the_objective_is_flat_only_where_the_policy_has_gained_enough(ratio, advantage, loss, slope):
    arguments = jnp.log(jnp.array([ratio])), jnp.zeros(1), jnp.array([advantage]), 0.2
    value, gradient = jax.value_and_grad(objective.clipped_policy_loss)(*arguments)
    assert (float(value), float(gradient[0])) == pytest.approx((loss, slope), abs=1e-5)


def test_a_stray_axis_is_an_error_and_not_a_broadcast():
    with pytest.raises(InvalidInputError, match="expected one shape"):
        objective.value_loss(jnp.zeros((4, 1)), jnp.zeros(4))


def test_the_gaussian_agrees_with_the_normal_density():
    mean, log_std, action = jnp.array([[1.0, -2.0]]), jnp.array([[0.5, -1.0]]), jnp.array([[0.3, -1.5]])
    policy = Gaussian(mean, log_std)
    np.testing.assert_allclose(policy.log_prob(action), stats.norm.logpdf(action, mean, jnp.exp(log_std)).sum(), 1e-5)
    many = Gaussian(*(jnp.tile(x, (20_000, 1)) for x in policy))
    np.testing.assert_allclose(-many.log_prob(many.sample(jax.random.key(0))).mean(), policy.entropy(), 0.02)


def test_episodes_keep_the_latest_hundred_returns_across_rollouts():
    random = np.random.default_rng(0)
    episodes, running, finished = Episodes.start(4), np.zeros(4), []
    for chance in (0.0, 0.1, 0.9, 0.05):
        reward, ended = random.integers(0, 5, (40, 4)).astype(np.float32), random.random((40, 4)) < chance
        episodes = episodes.after(reward, ended)
        for rewards, ends in zip(reward, ended, strict=True):
            running += rewards
            finished += running[ends].tolist()
            running[ends] = 0
        np.testing.assert_array_equal(episodes.latest, ([np.nan] * 100 + finished)[-100:])


class TwoRooms:
    """Half of the episodes start in room 0, which pays nothing and leads to room 1. That pays 1 a step for ever.

    Every episode is truncated after one step. With a discount of 1/2 the true values are 1 and 2. Treating
    truncation as termination gives 0 and 1, and bootstrapping from the reset observation gives 1/2 and 3/2.
    """

    actions = Actions(2, continuous=False)

    def reset(self, key):
        room = jax.random.bernoulli(key, 0.5, (32,)).astype(jnp.int32)
        return room, jax.nn.one_hot(room, 2)

    def step(self, key, room, action):
        always = jnp.ones(32, bool)
        return Step(*self.reset(key), room.astype(jnp.float32), ~always, always, jax.nn.one_hot(always * 1, 2))


def trained(config, storage, envs=None):
    ppo = Ppo(config, envs or make_envs(config.env, config.num_envs), storage)
    state = ppo.init(jax.random.key(config.seed))
    for _ in range(config.iterations):
        state = ppo.iterate(state)
    return ppo, state.learner.params


def test_truncation_bootstraps_from_the_final_observation(dataset):
    config = PpoConfig(num_envs=32, num_steps=4, total_steps=128 * 40, num_minibatches=2, discount=0.5)
    ppo, params = trained(config, dataset, TwoRooms())
    np.testing.assert_allclose(ppo._apply(params, jnp.eye(2))[1], [1.0, 2.0], atol=0.03)


def test_gymnax_gives_the_observation_before_the_reset():
    envs = make_envs("CartPole-v1", 2)
    state, _ = envs.reset(jax.random.key(0))
    state = state.replace(time=jnp.array([499, 0]), x=jnp.array([1.0, 1.0]))
    step = envs.step(jax.random.key(1), state, jnp.zeros(2, jnp.int32))
    assert (step.truncated.tolist(), step.terminated.tolist()) == ([True, False], [False, False])
    np.testing.assert_allclose(step.final_obs[:, 0], [1.0, 1.0], atol=0.01)
    np.testing.assert_allclose(step.obs[:, 0], [0.0, 1.0], atol=0.06)


SMALL = {"num_envs": 8, "num_steps": 30, "total_steps": 8 * 30 * 8, "num_minibatches": 3, "epochs": 2}


@pytest.mark.parametrize(
    ("settings", "piece_bytes"),
    [
        ({"env": "Breakout-MinAtar", "segment_steps": 7, "micro_batch_size": 20}, 100_000),
        ({"env": "Pendulum-v1", "segment_steps": 1}, 1),
    ],
)
def test_all_storages_end_with_identical_parameters(dataset, monkeypatch, settings, piece_bytes):
    if jax.default_backend() != "cpu":
        pytest.skip("only the CPU promises the same bits")
    monkeypatch.setattr(prefetch, "_DECODED_AT_ONCE", piece_bytes)
    config = PpoConfig(**SMALL, **settings)
    on_device = trained(config, "device")[1]
    for storage in ("host", dataset):
        ppo, params = trained(config, storage)
        assert_identical(params, on_device)
        assert ppo.rows_fetched == config.total_steps * config.epochs


def test_micro_batches_change_only_rounding():
    settings = SMALL | {"env": "CartPole-v1", "total_steps": 240}
    with jax.default_matmul_precision("highest"):
        whole, pieces = (trained(PpoConfig(**settings, micro_batch_size=size), "device")[1] for size in (80, 16))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), whole, pieces)
