"""`make gpu-check`, or `python -m benchmarks.gpu_check`: what matters most on an NVIDIA GPU, within eight minutes."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import tyro

from benchmarks.measure import ROOT, scratch

_ALL_SECONDS = 470
_POLL_SECONDS = 0.1
_PATIENCE_IN_A_REHEARSAL = 5  # which may share a few cores with other tests


@dataclass(frozen=True)
class Step:
    name: str
    arguments: Sequence[str]
    """Python's."""
    most_seconds: float


def stages(out: Path, rehearse: bool) -> list[list[Step]]:
    """The most important first. The steps of a stage run side by side, so one that is timed has a stage to itself.

    Their limits add up to more than there is, so an early stage can use a late one's time.
    """

    def tests(name: str, path: str, *choice: str) -> Step:
        needs = [] if rehearse else ["--require-gpu"]
        return Step(name, ["-m", "pytest", "-q", f"tests/spillway/{path}", *choice, *needs], 180)

    def benchmark(part: str, seconds: float) -> Step:
        options = ["--rehearse", "--rounds", "1"] if rehearse else ["--rounds", "3"]
        return Step(part, ["-m", "benchmarks", "--only", part, "--out", str(out / part), *options], seconds)

    return [
        [
            tests("codec-tests", "client/test_codecs.py", "-m", "not gpu" if rehearse else "gpu"),
            tests("spill-tests", "offload/test_spill.py", "-k", "store and (under_jit or do_not_fit)"),
            benchmark("gpu-compile", 330),
        ],
        [benchmark("gpu-training", 240)],
        [benchmark("one-jit", 120)],
        [benchmark("gpu-by-length", 180), benchmark("gpu-past-the-card", 180)],
        [benchmark("gpu-feed", 120)],
    ]


def check(stages: Sequence[Sequence[Step]], out: Path, seconds: float) -> bool:
    """Run each step whatever became of those before it, and keep `results.md` up to date."""
    out.mkdir(parents=True, exist_ok=True)
    deadline, report, passed = time.monotonic() + seconds, [], True
    with scratch() as compiled:  # trainers that share a program compile it once
        for stage in stages:
            for step, outcome, elapsed in _side_by_side(stage, deadline, out, compiled):
                passed &= outcome == "passed"
                tables = _tables_of(step, out)
                section = f"## {step.name}: {outcome} after {elapsed:.0f} s\n"
                report.append(f"{section}\n{tables.read_text()}" if tables.exists() else section)
                print(report[-1], flush=True)
                (out / "results.md").write_text("\n".join(report))
    return passed


def _tables_of(step: Step, out: Path) -> Path:
    return out / step.name / "results.md"


def _side_by_side(
    steps: Sequence[Step], deadline: float, out: Path, compiled: Path
) -> Iterator[tuple[Step, str, float]]:
    """Each step as it ends, with its outcome and its seconds."""
    began = time.monotonic()
    for step in steps:
        _tables_of(step, out).unlink(missing_ok=True)
    if began >= deadline:
        yield from ((step, "had no time left", 0) for step in steps)
        return
    with ExitStack() as stack:
        running = {stack.enter_context(_started(step, out, compiled)): step for step in steps}
        while running:
            time.sleep(_POLL_SECONDS)
            now = time.monotonic()
            for process, step in list(running.items()):
                if (status := process.poll()) is None and now < min(deadline, began + step.most_seconds):
                    continue
                _end(process)
                del running[process]
                outcomes = {0: "passed", None: "ran out of time"}
                yield step, outcomes.get(status, f"failed (see {step.name}.log)"), now - began


@contextmanager
def _started(step: Step, out: Path, compiled: Path) -> Iterator[subprocess.Popen[bytes]]:
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(compiled), "PYTHONUNBUFFERED": "1"}
    with (out / f"{step.name}.log").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its trainers and its store can be ended with it
        )
    try:
        yield process
    finally:
        if process.returncode is None:
            _end(process)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def main(out: Path = Path("runs/gpu-check"), rehearse: bool = False) -> None:
    """Test the GPU codec and Spill, then measure training, memory and the feed. It fails if any of these does.

    Args:
        out: The folder for results.md, and for each step's log and figures.
        rehearse: Take the same steps with a tiny task, on any device.
    """
    out, patience = out.resolve(), _PATIENCE_IN_A_REHEARSAL if rehearse else 1
    planned = [
        [replace(step, most_seconds=patience * step.most_seconds) for step in stage] for stage in stages(out, rehearse)
    ]
    sys.exit(not check(planned, out, patience * _ALL_SECONDS))


if __name__ == "__main__":
    tyro.cli(main)
