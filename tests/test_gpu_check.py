import json
import subprocess
import sys

import pytest

from benchmarks.gpu_check import Step, check
from tests.support.manual import ROOT


def test_it_goes_on_after_a_failure_and_keeps_the_figures_of_a_step_that_it_had_to_end(tmp_path):
    tables = tmp_path / "slow" / "results.md"
    tables.parent.mkdir()
    slow = f"import pathlib, time; pathlib.Path({str(tables)!r}).write_text('| a figure |'); time.sleep(600)"
    steps = [Step("broken", ["-c", "1 / 0"], 60), Step("slow", ["-c", slow], 3), Step("fine", ["-c", ""], 60)]
    assert not check([[step] for step in steps], tmp_path, 120)
    lines = [line.partition(" after")[0] for line in (tmp_path / "results.md").read_text().splitlines() if line]
    assert lines == [
        "## broken: failed (see broken.log)",
        "## slow: ran out of time",
        "| a figure |",
        "## fine: passed",
    ]
    assert "ZeroDivisionError" in (tmp_path / "broken.log").read_text()


def test_the_steps_of_a_stage_run_side_by_side_and_the_next_stage_waits_for_all(tmp_path):
    def step(name, code):
        return Step(name, ["-c", f"import os, time; os.chdir({str(tmp_path)!r})\n{code}"], 60)

    waiting = step("waiting", "while not os.path.exists('a'): time.sleep(0.01)\ntime.sleep(0.5); os.mkdir('b')")
    assert check([[waiting, step("awaited", "os.mkdir('a')")], [step("later", "os.rmdir('b')")]], tmp_path, 120)


def test_a_step_is_not_started_once_the_time_is_up(tmp_path):
    assert not check([[Step("slow", ["-c", "import time; time.sleep(600)"], 60)], [Step("late", [], 60)]], tmp_path, 1)
    lines = [line.partition(" after")[0] for line in (tmp_path / "results.md").read_text().splitlines() if line]
    assert lines == ["## slow: ran out of time", "## late: had no time left"]


@pytest.mark.slow
def test_a_rehearsal_takes_every_step(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--out", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + "".join(log.read_text() for log in tmp_path.glob("*.log"))
    assert (tmp_path / "results.md").read_text().count(": passed after") == 8
    assert "Spill, store, packed" in (tmp_path / "one-jit" / "results.md").read_text()
    assert "| for uploads | for minibatches |" in (tmp_path / "gpu-training" / "results.md").read_text()
    assert (tmp_path / "gpu-past-the-card" / "results.md").read_text().count("larger than the card, store") == 2
    for part in ("gpu-training", "gpu-by-length", "gpu-past-the-card", "gpu-feed"):
        rows = {figure["row"] for figure in json.loads((tmp_path / part / "results.json").read_text())["figures"]}
        assert any("store, packed, cpu codec" in row for row in rows)
        assert all("codec" in row for row in rows if "store" in row)
