import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from spillway.offload.steps import scan_steps
from tests.support.groups import limit_groups
from tests.support.toy_envs import Darts
from tests.support.training import TOYS, envs_of, trained
from tests.support.trees import assert_identical
from trainer.ppo import algorithm
from trainer.ppo.training import Ppo
from trainer.settings.ppo import PpoConfig

TOY = {"num_envs": 32, "num_steps": 4, "total_steps": 128 * 60, "num_minibatches": 2, "learning_rate": 0.01}
SMALL = {"num_envs": 8, "num_steps": 30, "total_steps": 8 * 30 * 4, "num_minibatches": 3, "epochs": 2}
MEMORY = {"env": "MemoryChain-bsuite", "num_envs": 32, "num_steps": 32, "total_steps": 40_000, "learning_rate": 3e-3}


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-4), actual, expected)


def test_truncation_bootstraps_from_the_final_observation(dataset):
    ppo, state = trained(dataset, env=f"{TOYS}:TwoRooms", discount=0.5, normalize_rewards=False, **TOY)
    np.testing.assert_allclose(ppo.acting.apply(state.learner.policy, jnp.eye(2))[1], [1, 2], atol=0.03)


def test_values_are_the_true_ones_and_each_agent_has_its_own_discount():
    """Episodes of three steps straddle rollouts of four, so the value after the last step matters too."""
    ppo, state = trained(env=f"{TOYS}:Corridor", sweep=("discount=0.5,1",), normalize_rewards=False, **TOY)
    values = jax.vmap(lambda policy: ppo.acting.apply(policy, jnp.eye(3))[1])(state.learner.policy)
    np.testing.assert_allclose(values, [[2, 4, 8], [8, 8, 8]], atol=0.05)
    np.testing.assert_array_equal(state.returns, 8)


def test_a_continuous_policy_finds_the_best_action_in_badly_scaled_dict_observations():
    settings = TOY | {"total_steps": 128 * 250, "learning_rate": 3e-3, "network": "cnn", "entropy_weight": 0.0}
    ppo, state = trained(env=f"{TOYS}:Darts", normalize_obs=True, normalize_rewards=True, **settings)
    aim = jnp.array([-0.8, 0.0, 0.5])
    pi, values, _ = ppo.acting.apply(state.learner.policy, Darts.shown(aim))
    np.testing.assert_allclose(pi.mean, jnp.stack([aim, -aim], axis=1), atol=0.1)
    assert float(pi.log_std.max()) < -0.7
    assert float(jnp.abs(values).max()) < 1 < -float(state.returns.mean())  # it learns scaled, and reports unscaled


@pytest.mark.slow
def test_a_recurrent_policy_solves_a_memory_task_that_the_mlp_cannot(dataset):
    """The answer is shown five steps before it is asked for. A right one pays 1 and a wrong one -1."""
    recurrent = trained(dataset, recurrent=True, sequence_steps=16, segment_steps=5, **MEMORY)[1]
    assert float(recurrent.returns.mean()) > 0.9 > 0.3 > float(trained(**MEMORY)[1].returns.mean())


@pytest.mark.slow
def test_sequences_replay_the_memory_that_acted():
    """With a rate of 0, any divergence would come from a wrong first state, order or reset."""
    ppo, state = trained(**MEMORY | {"total_steps": 1024, "learning_rate": 0.0}, recurrent=True, sequence_steps=8)
    sharp = jax.tree.map(lambda leaf: 4 * leaf, state.learner.policy)  # so that the memory sways the actions
    _, metrics = ppo.iterate(state._replace(learner=state.learner._replace(policy=sharp)), 1)
    assert float(jnp.abs(metrics["kl"]).max()) < 1e-6
    forgetful = state._replace(learner=state.learner._replace(policy=sharp))
    forgetful, rollout, boundary = algorithm.collect(ppo.programs, forgetful, "device", 1)
    _, metrics = ppo.learn(forgetful, rollout, boundary._replace(memories=jnp.zeros((32, 4, 64))))
    assert float(metrics["kl"].max()) > 1e-5


@pytest.mark.parametrize(
    ("settings", "piece_bytes"),
    [
        ({"env": "Breakout-MinAtar", "segment_steps": 7, "micro_batch_size": 20}, 100_000),
        ({"env": "Pendulum-v1", "segment_steps": 1}, 1),
        pytest.param(
            {"env": "Gymnasium/CartPole-v1", "recurrent": True, "sequence_steps": 10, "num_seeds": 2},
            2**24,
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.usefixtures("on_the_cpu")
def test_all_storages_end_with_identical_parameters(dataset, monkeypatch, settings, piece_bytes):
    limit_groups(monkeypatch, piece_bytes)
    on_device = trained("device", **SMALL, **settings)[1]
    for storage in ("host", dataset):
        ppo, state = trained(storage, **SMALL, **settings)
        assert_identical(state.learner.policy, on_device.learner.policy)
        assert ppo.totals["rows_fetched"] == SMALL["total_steps"] * SMALL["epochs"] * settings.get("num_seeds", 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "CartPole-v1", "num_steps": 6, "epochs": 1, "num_seeds": 2},
        {"env": "Pendulum-v1", "num_steps": 1, "epochs": 2, "normalize_obs": True, "normalize_rewards": True},
    ],
    ids=["one gradient step", "one env step"],
)
@pytest.mark.usefixtures("on_the_cpu")
def test_an_iteration_of_one_step_rounds_on_the_device_as_it_does_elsewhere(settings):
    sizes = {"num_envs": 6, "num_minibatches": 1, "hidden_sizes": (8, 8), "total_steps": 144}
    assert_identical(*(trained(storage, **sizes, **settings)[1].learner.policy for storage in ("device", "host")))


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "Breakout-MinAtar", "segment_steps": 10},
        pytest.param(
            {"env": "Freeway-MinAtar", "recurrent": True, "sequence_steps": 10, "num_seeds": 2, "normalize_obs": True},
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.usefixtures("on_the_cpu")
def test_packing_changes_no_parameter(dataset, settings):
    unpacked = trained("device", **SMALL, **settings)[1]
    for storage in ("device", "host", dataset):
        assert_identical(trained(storage, **SMALL, **settings, pack=True)[1].learner.policy, unpacked.learner.policy)
    assert [field["name"] for field in dataset.info()["fields"] if "packing" in field] == ["obs"]


@pytest.mark.slow
def test_micro_batches_change_only_rounding():
    settings = SMALL | {"env": "CartPole-v1", "total_steps": 240, "normalize_obs": True}
    with jax.default_matmul_precision("highest"):
        whole, pieces = (trained(**settings, micro_batch_size=size)[1].learner.policy for size in (80, 16))
    assert_close(*((policy.params, policy.obs_moments[1:]) for policy in (whole, pieces)))


def test_an_agent_in_a_population_matches_its_seed_alone(dataset):
    settings = SMALL | {"env": "CartPole-v1", "normalize_obs": True, "normalize_rewards": True}
    with jax.default_matmul_precision("highest"):
        together = trained(dataset, seed=7, num_seeds=2, sweep=("learning-rate=1e-3,3e-3",), **settings)[1]
        alone = trained(seed=8, learning_rate=3e-3, **settings)[1]
    agents = [jax.tree.map(lambda leaf, agent=agent: leaf[agent], together.learner.policy) for agent in range(4)]
    assert_close(agents[3], alone.learner.policy)
    np.testing.assert_array_equal(together.returns[3], alone.returns)
    for other in agents[:3]:
        with pytest.raises(AssertionError):
            assert_close(other, alone.learner.policy)


def test_final_observations_are_stored_on_request(dataset):
    settings = {"num_envs": 2, "num_steps": 4, "total_steps": 8, "num_minibatches": 1, "clip_rewards": True}
    _, state = trained(dataset, env=f"{TOYS}:countdowns", store_final_obs=True, **settings)
    rows = dataset.gather(np.arange(8)).data
    ended = rows.terminated | rows.truncated
    assert ended.any()
    np.testing.assert_array_equal(rows.final_obs["time"][:, 0], np.where(ended, rows.obs["time"][:, 0] + 1, 0))
    assert min(rows.reward.min(), np.nanmin(state.returns)) >= 5  # only learning sees them clipped


def test_rollouts_of_any_length_step_with_one_program():
    """So the compilation cache serves them all, which saves minutes on Craftax."""

    def program(**settings):
        config = PpoConfig.of(env="CartPole-v1", **settings)
        ppo = Ppo(config, envs_of(config), "host")
        state = jax.eval_shape(ppo.init)
        carry = state.learner.policy, state.learner.hyperparameters.discount, state.actor
        return scan_steps.lower(Partial(ppo.acting.step), carry, None, 0, 8, None, ()).as_text()

    assert program(num_steps=16) == program(num_steps=64, micro_batch_size=64, pack=True)
