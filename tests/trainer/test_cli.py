import contextlib
import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.colors
import matplotlib.image
import numpy as np
import pandas
import pytest
import xarray
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.manual import ROOT
from tests.support.proxy import Proxy
from tests.support.rest import contents, eventually, segment
from tests.support.server import run
from tests.support.training import TOYS, command, own_store_of, started, summary_in

CARTPOLE = ["--env", "CartPole-v1", "--num-envs", 8, "--num-steps", 32, "--total-steps", 1100, "--segment-steps", 16]


def train(out, *flags, **options):
    result = run("spillway-train", "ppo", "--out", out, *flags, **options)
    assert result.returncode == 0, result.stderr
    return summary_in(out), result


@pytest.fixture(scope="module")
def on_device(tmp_path_factory):
    out = tmp_path_factory.mktemp("device")
    command("ppo", *CARTPOLE, "--storage", "device", "--out", out)
    return summary_in(out)


def test_the_main_job_learns_and_leaves_zarr_data(tmp_path):
    summary, result = train(tmp_path, "--total-steps", 150_000)
    first_return = float(next(line for line in result.stderr.splitlines() if line.startswith("step")).split()[-1])
    assert summary["final_returns"] == [summary["final_return"]]
    assert summary["final_return"] > 4 > 1 > first_return
    assert (summary["steps"], summary["rows_fetched"]) == (18 * 8192, 4 * 18 * 8192)
    assert min(summary[name] for name in ("steps_per_second", "upload_wait_seconds", "fetch_wait_seconds")) > 0
    assert summary["compression_ratio"] > 15
    for shown in (f"{summary['final_return']:.2f}", f"{summary['compression_ratio']:.1f}x", summary["zarr_path"]):
        assert shown in result.stdout

    assert Path(summary["zarr_path"]) == tmp_path / "store" / "zarr" / summary["dataset"]
    stored = xarray.open_zarr(summary["zarr_path"], chunks=None)
    kept = stored.isel(segment=stored["segment_present"].to_numpy())
    assert stored.attrs["attrs"]["config"] == summary["config"]
    assert set(kept["segment_iteration"].to_numpy()) == {16, 17}
    paddles = kept["obs"].isel(segment=-1, time=0).to_numpy()[..., 0].sum(axis=(1, 2))
    np.testing.assert_array_equal(paddles, np.ones(64))


def test_two_trainers_share_one_store(start_server, tmp_path, on_device):
    server = start_server()
    with ThreadPoolExecutor(2) as pool:
        by_flag = pool.submit(train, tmp_path / "a", *CARTPOLE, "--store", server.url, "--retain", "all")
        by_variable = pool.submit(train, tmp_path / "b", *CARTPOLE, env=os.environ | {"SPILLWAY_URL": server.url})
    first, second = by_flag.result()[0], by_variable.result()[0]
    listed = {info["name"]: info for info in server.http.get("/v1/datasets").json()["datasets"]}
    assert {name: info["rows"] for name, info in listed.items()} == {first["dataset"]: 1024, second["dataset"]: 512}
    assert listed[first["dataset"]]["attrs"]["config"]["env"] == "CartPole-v1"
    assert not (tmp_path / "a" / "store").exists()

    assert (on_device["dataset"], on_device["rows_fetched"]) == (None, 0)
    if first["codec"] == "cpu":
        assert first["params_sha256"] == second["params_sha256"] == on_device["params_sha256"]


def test_a_trainer_rides_out_a_restart_and_bad_connections(start_server, tmp_path, on_device):
    server = start_server(env={"SPILLWAY_TOKEN": "s3cret"})
    faults = iter(["drop reply", None, "cut reply", "drop request", None, "restart", "flip request", "drop reply"] * 2)

    def disturb(method, path):
        fault = next(faults, None) if method == "POST" else None
        if fault == "restart":
            server.kill()
            server.start()
        return fault

    with contextlib.closing(Proxy(server)) as proxy:
        proxy.fault = disturb
        environment = os.environ | {"SPILLWAY_TOKEN": "s3cret"}
        summary, result = train(tmp_path / "out", *CARTPOLE, "--store", proxy.url, "--retain", "all", env=environment)
    assert next(faults, "all used") == "all used"
    assert summary["params_sha256"] == on_device["params_sha256"] or summary["codec"] != "cpu"
    assert (
        server.http.get("/v1/datasets", headers={"Authorization": "Bearer s3cret"}).json()["datasets"][0]["rows"]
        == 1024
    )
    written = [*contents(tmp_path).values(), (result.stdout + result.stderr).encode()]
    assert not any(b"s3cret" in content for content in written)


def test_a_trainer_stops_with_the_cause_when_the_store_stays_away(proxy, tmp_path):
    proxy.fault = lambda method, path: "drop request" if "/segments" in path else None
    with pytest.raises(SystemExit, match=f"^spillway-train: the store at {proxy.url} has not answered for 2 s: "):
        command("ppo", *CARTPOLE, "--out", tmp_path, "--store", proxy.url, "--store-timeout", 2)


def test_a_run_does_not_take_over_a_dataset_that_has_data(rest, tmp_path, capsys):
    rest.add(segment())
    before = rest.info()
    with pytest.raises(SystemExit, match="already has data"):
        command("ppo", "--out", tmp_path, "--store", rest.server.url, "--dataset", rest.name)
    assert rest.info() == before
    assert "Compiling" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["ppo", "--env", "Breakout"], "did you mean Breakout-MinAtar"),
        (["ppo", "--store", "localhost"], "URL must look like"),
        (["ppo", "--resume", "--out", "nowhere"], "no run to resume in nowhere"),
        (["eval", "nowhere"], "nowhere is not the --out folder of a run"),
        (["actor", "--dataset", "d"], "an actor needs --store"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_nothing(tmp_path, monkeypatch, flags, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=complaint):
        command(*flags)
    assert not list(tmp_path.iterdir())


def test_help_and_mistakes_do_not_wait_for_jax():
    def output_of(*flags):
        result = run("spillway-train", *flags, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "COLUMNS": "200"})
        assert not re.search(r"\| +jax$|Traceback", result.stderr, re.MULTILINE)
        return result.returncode, result.stdout + result.stderr

    assert all(name in output_of()[1] for name in ("ppo", "plan", "eval", "dqn", "learner", "actor"))
    assert "(default: 1024)" in output_of("ppo", "--env", "Craftax-Symbolic-v1", "--help")[1]
    assert output_of("ppo", "--num-minibatches", 7)[0] == 1
    assert output_of("pop")[0] == 2


def test_a_sweep_reports_each_agent_and_outlives_one_that_diverges(tmp_path):
    flags = "--storage", "device", "--sweep", "learning-rate=0,1e38", "--num-seeds", 2, "--seed", 5
    printed = command("ppo", *CARTPOLE, "--out", tmp_path, *flags)
    summary = summary_in(tmp_path)
    assert [tuple(agent.values()) for agent in summary["agents"]] == [
        (0, 5, False),
        (0, 6, False),
        (1e38, 5, True),
        (1e38, 6, True),
    ]
    assert summary["final_returns"][2:] == [None, None]
    assert summary["final_return"] == pytest.approx(np.mean(summary["final_returns"][:2]))
    assert re.search(r"learning_rate=1e\+38 seed=6 +diverged", printed)

    records = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == [256, 512, 768, 1024]
    table = pandas.read_csv(tmp_path / "agents.csv")
    assert table[["learning_rate", "seed"]].tail(4).to_numpy().tolist() == [[0, 5], [0, 6], [1e38, 5], [1e38, 6]]
    assert table["value_loss"].tail(4).isna().tolist() == [False, False, True, True]
    assert table.groupby("step")["entropy"].mean().tolist() == pytest.approx([record["entropy"] for record in records])
    assert table["return"].tail(4).head(2).tolist() == pytest.approx(summary["final_returns"][:2])
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag in ("entropy", "return"):
        assert [event.value for event in board.Scalars(tag)] == pytest.approx([record[tag] for record in records])
    assert board.Scalars("returns/learning_rate_0")[-1].value == pytest.approx(summary["final_return"])
    picture = matplotlib.image.imread(tmp_path / "curve.png")[..., :3]
    assert (np.abs(picture - matplotlib.colors.to_rgb("C0")).max(-1) < 0.05).sum() > 300  # the line


@pytest.mark.parametrize("env", [f"{TOYS}:Corridor", "Gymnasium/CartPole-v1"], ids=["in JAX", "on the host"])
def test_what_is_compiled_is_kept_in_the_users_cache_folder_unless_they_have_their_own(tmp_path, env):
    def said(out, **variables):
        flags = "--env", env, "--total-steps", 2048, "--storage", "device", "--hidden-sizes"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
        environment = inherited | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_LOG_COMPILES": "1"} | variables
        return train(tmp_path / out, *flags, env=environment, cwd=ROOT)[1].stderr

    kept, unused, hit = tmp_path / "cache" / "spillway" / "jax", tmp_path / "unused", "cache hit for 'jit_iteration'"
    first = said("first")
    assert (f"What is kept in {kept}" in first, hit in first) == (True, False)
    # JAX's keys depend on the folder's path, so the user's own folder is that one, and the default moves.
    second = said("second", JAX_COMPILATION_CACHE_DIR=str(kept), XDG_CACHE_HOME=str(unused))
    assert (f"What is kept in {kept}" in second, hit in second, (unused / "spillway").exists()) == (True, True, False)
    assert "cache hit for 'jit_strongly_typed'" in second  # the first state


def test_a_run_that_diverges_says_so_and_leaves_no_checkpoint(tmp_path):
    with pytest.raises(SystemExit, match="training diverged"):
        command("ppo", *CARTPOLE, "--out", tmp_path, "--storage", "device", "--learning-rate", 1e38)
    assert not list(tmp_path.glob("checkpoints/*"))


def test_ctrl_c_ends_the_trainer_and_its_store(tmp_path):
    flags = "ppo", *CARTPOLE, "--total-steps", 10**9, "--out", tmp_path
    with started(*flags, stderr=subprocess.PIPE, text=True, start_new_session=True) as trainer:
        eventually(lambda: list(tmp_path.glob("store/zarr/*/obs/c.*")), 120)
        store = own_store_of(trainer)
        trainer.send_signal(signal.SIGINT)
        assert "interrupted" in trainer.communicate(timeout=60)[1]
    assert (trainer.returncode, store.is_running()) == (130, False)


def test_a_ctrl_c_that_was_swallowed_still_ends_a_run(tmp_path):
    flags = "--env", f"{TOYS}:swallows_ctrl_c", "--storage", "device", "--total-steps", 4096, "--out", tmp_path
    with pytest.raises(SystemExit, match="130"):
        command("ppo", *flags, "--num-envs", 8)  # not the actor's size, since envs are made once for each
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_ctrl_c_that_was_swallowed_still_ends_an_actor(server, name, tmp_path):
    flags = "--env", f"{TOYS}:swallows_ctrl_c", "--store", server.url, "--dataset", name
    with started("learner", *flags, "--total-steps", 10**4, "--out", tmp_path), pytest.raises(SystemExit, match="130"):
        command("actor", *flags)


@pytest.mark.gpu
def test_the_main_job_runs_on_nvcomp(gpu, tmp_path):
    summary, _ = train(tmp_path, "--total-steps", 300_000)
    assert (summary["codec"], summary["final_return"] > 4, summary["peak_device_bytes"] > 0) == ("nvcomp", True, True)
