"""`--fast-convolutions`. How much faster it is belongs to the benchmarks."""

import threading

import flax.linen as nn
import jax
import numpy as np
import pytest

from tests.support.groups import limit_groups
from tests.support.rest import eventually
from tests.support.training import TOYS, command, summary_in, trained
from tests.support.trees import assert_identical
from trainer import PpoConfig, train
from trainer.settings.dqn import DqnConfig

pytestmark = pytest.mark.usefixtures("on_the_cpu")

SIZES = {"env": "Breakout-MinAtar", "num_envs": 4, "num_steps": 8, "total_steps": 64}
PPO = SIZES | {"network": "cnn", "num_minibatches": 2, "epochs": 2}


class Convolving(nn.Module):
    @nn.compact
    def __call__(self, obs):
        features = nn.Conv(2, (3, 3))(obs).reshape(len(obs), -1)
        return nn.Dense(3)(features), nn.Dense(1)(features)


class Flat(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(3)(obs.reshape(len(obs), -1)), nn.Dense(1)(obs.reshape(len(obs), -1))


def assert_equal_to_rounding(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), actual, expected)


def is_warned(caplog):
    return "--fast-convolutions" in caplog.text


@pytest.fixture
def looped_convolutions(monkeypatch):
    """Whether each `lax.scan` that is traced from now on has the gradient of a convolution in it."""
    found, scan = [], jax.lax.scan

    def noting(step, carry, xs=None, *arguments, **options):
        program = jax.make_jaxpr(lambda: scan(step, carry, xs, *arguments, **options))()
        found.append("lhs_spec=(3, 0, 1, 2)" in str(program))  # the kernel's gradient swaps batch and channels
        return scan(step, carry, xs, *arguments, **options)

    monkeypatch.setattr(jax.lax, "scan", noting)
    return found


@pytest.mark.parametrize("settings", [{}, {"num_seeds": 2, "micro_batch_size": 8}], ids=["one agent", "a population"])
def test_ppo_changes_only_by_rounding(settings):
    plain, fast = (trained(**PPO, **settings, fast_convolutions=on) for on in (False, True))
    assert_equal_to_rounding(fast[1].learner, plain[1].learner)
    assert_equal_to_rounding(*(ppo.iterate(state, 2)[1] for ppo, state in (fast, plain)))


def test_all_storages_still_end_with_identical_parameters(dataset, monkeypatch):
    limit_groups(monkeypatch, 60_000)
    on_device = trained("device", **PPO, fast_convolutions=True)[1].learner
    assert_identical(trained("host", **PPO, fast_convolutions=True)[1].learner, on_device)
    assert_identical(trained(dataset, **PPO, fast_convolutions=True, pack=True)[1].learner, on_device)


def test_dqn_changes_only_by_rounding_and_keeps_gradients_out_of_loops(server, looped_convolutions, caplog):
    sizes = SIZES | {"total_steps": 128, "min_rows": 32, "updates": 3, "batch_size": 8, "priority_exponent": 0.6}
    fast = train(DqnConfig.of(**sizes, store=server.url, fast_convolutions=True))
    assert (any(looped_convolutions), is_warned(caplog)) == (False, False)
    plain = train(DqnConfig.of(**sizes, store=server.url))
    assert (any(looped_convolutions), is_warned(caplog)) == (True, True)
    assert_equal_to_rounding((fast.params, fast.curves["loss"]), (plain.params, plain.curves["loss"]))


@pytest.mark.parametrize("is_on", [False, True])
def test_a_users_own_convolutions_leave_the_loop_or_are_warned_of(looped_convolutions, caplog, is_on):
    train(PpoConfig.of(**SIZES, storage="device", fast_convolutions=is_on), network=Convolving())
    assert any(looped_convolutions) == is_warned(caplog) == (not is_on)


def test_a_network_without_convolutions_gets_no_warning(caplog):
    train(PpoConfig.of(**PPO, storage="device"), network=Flat())
    train(PpoConfig.of(**SIZES, storage="device"))
    assert not is_warned(caplog)


def test_a_run_that_was_warned_can_resume_with_the_flag(tmp_path, caplog):
    flags = "ppo", "--out", tmp_path, "--env", f"{TOYS}:Darts", "--network", "cnn", "--storage", "device"
    command(*flags, "--num-steps", 4, "--total-steps", 64)
    assert is_warned(caplog)
    caplog.clear()
    command("ppo", "--out", tmp_path, "--resume", "--total-steps", 128, "--fast-convolutions")
    assert (summary_in(tmp_path)["steps"], is_warned(caplog)) == (128, False)


def test_a_failed_gradient_step_ends_the_reading_though_its_traceback_is_kept(monkeypatch):
    def failing_loss(*_):
        raise ZeroDivisionError

    def readers():
        return {thread for thread in threading.enumerate() if thread.name.startswith("spillway-fetch")}

    limit_groups(monkeypatch, 1)
    before = readers()
    with pytest.raises(ZeroDivisionError) as kept:
        train(PpoConfig.of(**PPO, storage="host", fast_convolutions=True), loss=failing_loss)
    eventually(lambda: readers() <= before)
    del kept
