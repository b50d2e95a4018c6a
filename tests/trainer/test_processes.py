"""Two `jax.distributed` processes on the CPU, each with a store of its own."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spillway import Store
from spillway.offload import Rollout
from tests.support.rest import eventually
from tests.support.training import envs_of, started, summary_in
from trainer.learning.teams import Team
from trainer.ppo.state import KEPT, Boundary, Transition
from trainer.ppo.training import Ppo
from trainer.runs.checkpoints import Checkpoints
from trainer.settings.ppo import PpoConfig

pytestmark = pytest.mark.slow


@contextmanager
def together(tmp_path, *flags, only_second=()):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num-processes", 2
    options = {"env": os.environ | {"JAX_PLATFORMS": "cpu"}, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                started("ppo", *flags, *meeting, "--process-id", rank, "--out", tmp_path / str(rank), *own, **options)
            )
            for rank, own in enumerate([(), only_second])
        ]


def train_together(*arguments, **options):
    with together(*arguments, **options) as processes:
        return [(process.communicate(timeout=400)[1], process.returncode) for process in processes]


def restored(out, example):
    """Both processes' states."""
    with closing(Checkpoints(out, Team(), read_only=True)) as checkpoints:
        saved = checkpoints.restore(1, {"state": example, "process1": {"state": example}})
    return saved["state"], saved["process1"]["state"]


def test_they_step_as_one_process_would_then_resume_and_learn_with_identical_parameters(tmp_path, dataset):
    shared = {"env": "CartPole-v1", "num_steps": 64, "num_minibatches": 1, "learning_rate": 3e-3}
    flags = [word for name, value in shared.items() for word in (f"--{name.replace('_', '-')}", value)]
    flags += ["--num-envs", 8, "--normalize-obs", "--normalize-rewards", "--no-anneal", "--dataset", "own"]
    results = train_together(tmp_path, *flags, "--total-steps", 1024)
    assert [status for _, status in results] == [0, 0], results

    # One process is given both stores' rows, as one rollout of twice the width.
    config = PpoConfig.of(**shared, num_envs=16, normalize_obs=True, normalize_rewards=True, anneal=False)
    ppo = Ppo(config, envs_of(config), dataset)
    start = ppo.init()
    halved = replace(config, num_envs=8)
    narrow = jax.eval_shape(Ppo(halved, envs_of(halved), "device").init)
    ends = restored(tmp_path / "0", narrow)
    with dataset.writer() as writer:
        for rank in range(2):
            with Store(data=tmp_path / str(rank) / "store") as own:
                rows = own.dataset("own").gather(np.arange(512)).data
            writer.add(Transition(**{name: x.reshape(64, 8, *x.shape[1:]) for name, x in rows.items()}, final_obs=None))
    assert len({record["digest"] for record in dataset.segments()}) == 2
    last_value = ppo.acting.apply(start.learner.policy, np.concatenate([end.actor.obs for end in ends]))[1]
    rollout = Rollout.of_segments(dataset, dataset.segments(), Transition(*[0] * 8, None), keep=KEPT, fetch=["obs"])
    alone, _ = ppo.learn(start._replace(actor=None), rollout, Boundary(jnp.zeros(16), jnp.zeros(16), None, last_value))
    # Adam's first moment is the gradients' own scale, which the size of its steps would hide.
    for end in ends:
        pair = [(state.learner.policy, state.learner.optimiser_state, state.return_moments) for state in (end, alone)]
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-5), *pair)

    results = train_together(tmp_path, *flags, "--total-steps", 60 * 1024, "--resume")
    assert [status for _, status in results] == [0, 0], results
    first, second = (summary_in(tmp_path / str(rank)) for rank in range(2))
    assert first["params_sha256"] == second["params_sha256"]
    assert min(first["final_return"], second["final_return"]) > 100
    assert first["final_return"] != second["final_return"]  # each resumed its own envs
    assert (first["steps"], first["rows_fetched"]) == (60 * 1024, 60 * 512 * 4)


def test_no_process_writes_until_all_have_taken_over_their_writers(tmp_path, proxy, name):
    appended, was_early = threading.Event(), []

    def hold_up_the_second(method, path):
        if method == "POST" and "/segments" in path:
            appended.set()
        if "/resume?writer=trainer-1" in path:
            was_early.append(appended.wait(10))

    proxy.fault = hold_up_the_second
    flags = "--env", "CartPole-v1", "--total-steps", 4096, "--store", proxy.url, "--dataset", name
    results = train_together(tmp_path, *flags)
    assert ([status for _, status in results], was_early, appended.is_set()) == ([0, 0], [False], True), results


def test_processes_with_different_settings_refuse_to_start(tmp_path):
    for complaint, status in train_together(tmp_path, "--env", "CartPole-v1", only_second=("--epochs", 2)):
        assert (status, "different settings" in complaint) == (1, True)


def test_one_process_that_fails_ends_the_other(tmp_path):
    first, second = train_together(tmp_path, "--env", "CartPole-v1", only_second=("--store", "localhost"))
    assert (first[1] != 0, second[1], "URL must look like" in second[0]) == (True, 1, True)


def test_sigterm_ends_a_process_and_then_the_other(tmp_path):
    with together(tmp_path, "--env", "CartPole-v1", "--storage", "host", "--total-steps", 10**9) as (first, second):
        eventually(lambda: (path := tmp_path / "1" / "metrics.jsonl").exists() and path.read_text(), 200)
        second.terminate()
        assert (second.wait(30), first.wait(200) != 0) == (-signal.SIGTERM, True)
