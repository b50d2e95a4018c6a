import re

import jax
import numpy as np
import pytest

from spillway.offload import rollout
from tests.support.devices import shard_shape
from tests.support.training import command, summary_in, trained

BREAKOUT = {"env": "Breakout-MinAtar", "num_envs": 8, "num_steps": 10, "num_minibatches": 2, "total_steps": 80}
CARTPOLE = {"env": "CartPole-v1", "num_envs": 8, "num_steps": 16, "num_minibatches": 2, "total_steps": 128}


def assert_same_step(state, alone):
    """Adam's first moment is the gradients' own scale, which the size of its steps would hide."""
    pair = [(one.learner.policy, one.learner.optimiser_state, one.return_moments) for one in (state, alone)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-5), *pair)


@pytest.fixture(scope="module")
def breakout_alone():
    return trained(**BREAKOUT, learning_rate=1e-4)[1]


@pytest.mark.parametrize(("devices", "kind", "pack"), [(2, "store", False), (4, "store", True), (4, "device", False)])
def test_a_step_is_one_devices_and_none_holds_a_minibatch(dataset, breakout_alone, devices, kind, pack, monkeypatch):
    programs, scan_group = [], rollout.scan_group

    def noting_the_program(*arguments):
        programs.append(scan_group.lower(*arguments).compile().as_text())
        return scan_group(*arguments)

    monkeypatch.setattr(rollout, "scan_group", noting_the_program)
    storage = dataset if kind == "store" else kind
    _, state = trained(storage, **BREAKOUT, learning_rate=1e-4, devices=devices, pack=pack)
    assert_same_step(state, breakout_alone)
    assert shard_shape(state.actor.obs)[0] == 8 // devices
    row = r"(400|10,10,4)\]"
    assert re.search(rf"\[{40 // devices},{row}", programs[0])
    assert not re.search(rf"[\[,](40|80|10,8),(1,)?{row}", programs[0])


def test_a_recurrent_agent_with_normalisers_and_micro_batches():
    settings = CARTPOLE | {"recurrent": True, "sequence_steps": 8, "normalize_obs": True, "micro_batch_size": 32}
    assert_same_step(trained("host", **settings, devices=4)[1], trained(**settings)[1])


def test_a_population_is_spread_and_its_agents_learn_as_on_one_device(dataset):
    settings = CARTPOLE | {"num_seeds": 4}
    _, state = trained(dataset, **settings, devices=4)
    assert {shard_shape(leaf)[0] for leaf in jax.tree.leaves(state.learner)} == {1}
    assert_same_step(state, trained(**settings)[1])


@pytest.mark.parametrize("agents", [1, 2])
def test_fast_convolutions_take_the_step_of_one_device(agents):
    settings = BREAKOUT | {"network": "cnn", "num_seeds": agents, "learning_rate": 1e-4}
    assert_same_step(trained("host", **settings, devices=2, fast_convolutions=True)[1], trained(**settings)[1])


@pytest.mark.parametrize("fast_convolutions", [False, True])
def test_later_iterations_compile_nothing(dataset, caplog, fast_convolutions):
    ppo, state = trained(dataset, **CARTPOLE, devices=2, fast_convolutions=fast_convolutions)
    with jax.log_compiles():
        jax.block_until_ready(ppo.iterate(state, 1))
    assert not [record.message for record in caplog.records if "Compiling" in record.message]


def test_a_run_resumes_on_another_number_of_devices_and_is_evaluated(tmp_path):
    command("ppo", "--env", "CartPole-v1", "--devices", 2, "--total-steps", 20_480, "--out", tmp_path)
    command("ppo", "--resume", "--devices", 4, "--total-steps", 61_440, "--out", tmp_path)
    assert summary_in(tmp_path)["final_return"] > 100
    assert "return" in command("eval", tmp_path).lower()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--devices", 8], "JAX finds only 4"),
        (["--devices", 3], "does not divide both 16 envs and a minibatch's 512 rows; try 2 or 4"),
        (["--devices", 2, "--num-seeds", 3], "does not divide the 3 agents"),
        (["--devices", 2, "--env", "Gymnasium/CartPole-v1"], "steps on the host"),
        (["--cluster", "slurm"], "srun started; SLURM_NTASKS is not set"),
    ],
)
def test_what_cannot_be_spread_is_refused(tmp_path, flags, complaint):
    with pytest.raises(SystemExit, match=complaint):
        command("ppo", "--env", "CartPole-v1", "--storage", "host", "--out", tmp_path, *flags)
