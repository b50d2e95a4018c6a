import json
import shutil

import numpy as np
import psutil
import pytest

from spillway import Store
from tests.support.manual import ROOT
from tests.support.rest import eventually
from tests.support.server import run
from tests.support.training import TOYS, command, own_store_of, started, summary_in
from trainer import PpoConfig, train

SIZES = "--num-envs", 8, "--num-steps", 16, "--segment-steps", 8, "--total-steps", 128 * 12, "--epochs", 2
EVERYTHING = "--env", "Pendulum-v1", "--recurrent", "--num-minibatches", 4, "--micro-batch-size", 16, "--num-seeds", 2


def records_in(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.usefixtures("on_the_cpu")
def test_a_killed_run_resumes_to_the_same_parameters_and_dataset(store, proxy, name, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    flags = "ppo", *SIZES, *EVERYTHING, "--retain", "all", "--store", proxy.url
    command(*flags, "--out", whole, "--dataset", f"{name}-whole")

    # It dies between the two segments of iteration 5. Its last checkpoint is removed, so iteration 4 is lost too.
    with started(*flags, "--out", broken, "--dataset", name, "--checkpoint-seconds", 0) as trainer:
        proxy.fault = lambda method, path: trainer.kill() or "drop request" if "first_step=88" in path else None
        assert trainer.wait(300) == -9
    proxy.fail("")
    assert len(store.dataset(name).segments()) == 11
    shutil.rmtree(broken / "checkpoints" / "5")
    with (broken / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"iteration": 6, "st')
    command("ppo", "--resume", "--out", broken, "--checkpoint-seconds", 60)

    for key in ("params_sha256", "final_returns", "rows_fetched", "steps"):
        assert summary_in(broken)[key] == summary_in(whole)[key]
    assert [one["value_loss"] for one in records_in(broken)] == [one["value_loss"] for one in records_in(whole)]
    resumed, unbroken = (store.dataset(one).segments() for one in (name, f"{name}-whole"))
    assert [one["first_step"] for one in resumed] == list(range(0, 192, 8))
    assert [(one["iteration"], one["digest"]) for one in resumed] == [
        (one["iteration"], one["digest"]) for one in unbroken
    ]


@pytest.mark.slow
def test_a_run_killed_before_any_checkpoint_starts_again_on_its_own_store(tmp_path):
    flags = "ppo", "--env", f"{TOYS}:countdowns", *SIZES, "--retain", "all", "--out", tmp_path, "--resume"
    with started(*flags, "--total-steps", 10**9) as trainer:
        eventually(lambda: list(tmp_path.glob("store/zarr/*/reward/c.3*")), 120)
        with pytest.raises(SystemExit, match="another process is training"):
            command(*flags)
        orphan = own_store_of(trainer)
    eventually(lambda: not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE)
    command(*flags)
    command(*flags, "--total-steps", 128 * 13)  # with envs on the host, whose episodes start afresh
    assert [record["iteration"] for record in records_in(tmp_path)] == list(range(1, 14))
    with Store(data=tmp_path / "store") as store:
        records = store.dataset(summary_in(tmp_path)["dataset"]).segments()
    assert [record["first_step"] for record in records] == [*range(0, 192, 8), 193, 201]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    flags = "--env", "CartPole-v1", "--total-steps", 60_000, "--sweep", "learning-rate=0,3e-3"
    command("ppo", *flags, "--storage", "device", "--out", out)
    return out


def test_eval_scores_each_agent_of_a_checkpoint(finished):
    result = json.loads(command("eval", finished, "--episodes", 50, "--json"))
    untrained, trained = result["agents"]
    assert (result["steps"], untrained["learning_rate"], trained["unfinished"]) == (29 * 2048, 0, 0)
    assert 15 < untrained["mean_return"] < 30 < 150 < trained["mean_return"]
    assert result["mean_return"] == pytest.approx(np.mean([untrained["mean_return"], trained["mean_return"]]))
    assert "5.00, deviation 0.00, 3 episodes cut" in command(
        "eval", finished, "--episodes", 3, "--max-steps", 5, "--greedy"
    )


def test_resuming_a_finished_run_changes_nothing(finished):
    before = summary_in(finished), records_in(finished)
    command("ppo", "--out", finished, "--resume")
    assert summary_in(finished) | {"peak_device_bytes": None} == before[0] | {"peak_device_bytes": None}
    assert records_in(finished) == before[1]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["ppo"], "already holds a run; pass --resume"),
        (["ppo", "--resume", "--num-envs", 32], "has --num-envs 16, which cannot change"),
        (["ppo", "--resume", "--total-steps", 5000], "less than the 59392 that the run has taken"),
        (["dqn", "--resume"], "holds a run of `spillway-train ppo`"),
    ],
)
def test_a_run_is_not_overwritten_or_bent(finished, flags, complaint):
    with pytest.raises(SystemExit, match=complaint):
        command(*flags, "--out", finished)
    assert [path.name for path in finished.glob("checkpoints/*")] == ["29"]


def test_a_refused_resume_leaves_the_dataset_as_it_was(server, store, name, tmp_path):
    flags = "ppo", "--env", "CartPole-v1", *SIZES, "--store", server.url, "--dataset", name, "--out", tmp_path
    command(*flags, "--retain", "all")
    dataset = store.dataset(name)
    before = dataset.info()["attrs"], dataset.segments()
    with pytest.raises(SystemExit, match="less than the 1536 that the run has taken"):
        command(*flags, "--resume", "--retain", 1, "--total-steps", 256)
    assert (dataset.info()["attrs"], dataset.segments()) == before

    command(*flags, "--resume", "--retain", 2, "--total-steps", 128 * 13)
    assert dataset.info()["attrs"]["config"]["retain"] == 2
    assert {record["iteration"] for record in dataset.segments()} == {11, 12}


@pytest.mark.parametrize("flags", [["ppo", "--epochs", 2], ["dqn", "--min-rows", 128]], ids=["ppo", "dqn"])
def test_a_resume_that_cannot_read_its_checkpoint_keeps_what_came_after_it(server, store, name, tmp_path, flags):
    flags = *flags, "--env", "CartPole-v1", "--num-envs", 8, "--num-steps", 16, "--total-steps", 128 * 12
    flags = *flags, "--store", server.url, "--dataset", name, "--out", tmp_path
    command(*flags, "--checkpoint-seconds", 0)
    shutil.rmtree(tmp_path / "checkpoints" / "12")  # as if the run had been killed before it
    (tmp_path / "checkpoints/11/default/_METADATA").write_text("{")

    def records():
        logs = (tmp_path / "metrics.jsonl", tmp_path / "agents.csv", *tmp_path.glob("tensorboard/*"))
        return store.dataset(name).segments(), {path.name: path.read_bytes() for path in logs}

    before = records()
    assert before[0][-1]["iteration"] == 11
    with pytest.raises(SystemExit, match="checkpoints/11 cannot be read"):
        command(*flags, "--resume")
    assert records() == before


def test_a_resume_from_python_keeps_the_settings_that_it_leaves_out(server, store, name, tmp_path):
    flags = "ppo", "--env", "CartPole-v1", *SIZES, "--store", server.url, "--dataset", name, "--out", tmp_path
    command(*flags, "--retain", "all", "--store-timeout", 7)
    before = summary_in(tmp_path)["config"]

    assert PpoConfig.of(resume=True, out=tmp_path).total_steps == 128 * 12
    train(PpoConfig.of(resume=True, out=str(tmp_path), store=server.url, total_steps=128 * 13))
    assert summary_in(tmp_path)["config"] == before | {"total_steps": 128 * 13}
    assert {record["iteration"] for record in store.dataset(name).segments()} == set(range(13))


def test_a_damaged_checkpoint_is_named(finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "copy")
    for path in copy.glob("checkpoints/29/**/d/*"):
        path.write_bytes(b"")
    result = run("spillway-train", "eval", copy, cwd=ROOT)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "checkpoints/29 cannot be read" in message
    assert message.endswith("value of size 0); remove it to use the one before")
