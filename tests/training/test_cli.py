import contextlib
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import xarray

from tests.support.proxy import Proxy
from tests.support.rest import contents, eventually, segment
from tests.support.server import BIN, run

CARTPOLE = ["--env", "CartPole-v1", "--num-envs", 8, "--num-steps", 32, "--total-steps", 1100, "--segment-steps", 16]


def train(out, *flags, **options):
    result = run("spillway-train", "ppo", "--out", out, *flags, **options)
    assert result.returncode == 0, result.stderr
    return json.loads((out / "summary.json").read_text()), result


@pytest.fixture(scope="module")
def on_device(tmp_path_factory):
    return train(tmp_path_factory.mktemp("device"), *CARTPOLE, "--storage", "device")[0]


def test_the_main_job_learns_and_leaves_zarr_data(tmp_path):
    summary, result = train(tmp_path, "--total-steps", 150_000)
    first_return = float(next(line for line in result.stderr.splitlines() if line.startswith("step")).split()[-1])
    assert summary["final_returns"] == [summary["final_return"]]
    assert summary["final_return"] > 4 > 1 > first_return
    assert (summary["steps"], summary["rows_fetched"]) == (18 * 8192, 4 * 18 * 8192)
    assert summary["steps_per_second"] > 0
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
    proxy.fault = lambda method, path: "drop request" if method == "POST" else None
    result = run("spillway-train", "ppo", *CARTPOLE, "--out", tmp_path, "--store", proxy.url, "--store-timeout", 2)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(
        f"spillway-train: the store at {proxy.url} has not answered for 2 s: "
    )


def test_a_run_does_not_take_over_a_dataset_that_has_data(rest, tmp_path):
    rest.add(segment())
    before = rest.info()
    result = run("spillway-train", "ppo", "--out", tmp_path, "--store", rest.server.url, "--dataset", rest.name)
    assert (result.returncode, "already has data" in result.stderr) == (1, True)
    assert rest.info() == before


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--env", "Breakout"], "did you mean Breakout-MinAtar"),
        (["--num-minibatches", 7], "--num-minibatches 7 does not divide the rollout's 8192 rows"),
        (["--micro-batch-size", 300], "try 128 or 256"),
        (["--total-steps", 100], "--total-steps 100 is less than"),
        (["--num-envs", 0], "--num-envs must be"),
        (["--discount", "nan"], "--discount must be"),
        (["--storage", "host", "--store", "http://127.0.0.1:1"], "no use with --storage host"),
        (["--store", "localhost"], "URL must look like"),
    ],
)
def test_bad_flags_get_a_message_and_change_nothing(tmp_path, flags, complaint):
    result = run("spillway-train", "ppo", *flags, cwd=tmp_path)
    assert result.returncode in (1, 2)
    assert complaint in " ".join(result.stderr.replace("│", "").split())
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_ctrl_c_ends_the_trainer_and_its_store(tmp_path):
    command = [BIN / "spillway-train", "ppo", "--env", "CartPole-v1", "--total-steps", "1000000000", "--out", tmp_path]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its child
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as trainer:
        try:
            eventually(lambda: list(tmp_path.glob("store/zarr/*/obs/c.*")), 120)
            (store,) = psutil.Process(trainer.pid).children()
            trainer.send_signal(signal.SIGINT)
            assert "interrupted" in trainer.communicate(timeout=60)[1]
        finally:
            trainer.kill()
    assert (trainer.returncode, store.is_running()) == (130, False)


@pytest.mark.gpu
def test_the_main_job_runs_on_nvcomp(gpu, tmp_path):
    summary, _ = train(tmp_path, "--total-steps", 300_000)
    assert (summary["codec"], summary["final_return"] > 4, summary["peak_device_bytes"] > 0) == ("nvcomp", True, True)
