"""Repeated measurements, and the processes that they are taken of."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.workloads import CACHE

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Figure:
    """One cell of a table: a sample from each round."""

    table: str
    row: str
    column: str
    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def ratio(table: str, row: str, column: str, over: Sequence[float], under: Sequence[float]) -> Figure:
    """Round by round, so that a slow spell of the machine touches both sides."""
    return Figure(table, row, column, [a / b for a, b in zip(over, under, strict=True)])


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns[Case](cases: Mapping[Case, Callable[[], float]], rounds: int) -> dict[Case, list[float]]:
    """Run every case once a round. A first round, which compiles and warms caches, is thrown away."""
    samples: dict[Case, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, case in cases.items():
            samples[name].append(case())
    return {name: taken[1:] for name, taken in samples.items()}


@contextmanager
def scratch() -> Iterator[Path]:
    """On the checkout's disk, since /tmp may be RAM."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as path:
        yield Path(path)


def anonymous_megabytes(pid: int) -> float:
    """A process's memory that no file backs."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024 / 1e6


def megabytes_read(pid: int) -> float:
    """What a process has read from disks, and not from the page cache."""
    return int(Path(f"/proc/{pid}/io").read_text().partition("\nread_bytes:")[2].split()[0]) / 1e6


def store_command(data: Path, port: int = 0) -> list[str]:
    """As a module, so that it also runs in a checkout that is not installed."""
    program = [sys.executable, "-m", "store_server.cli"]
    return [*program, "serve", "--data", str(data), "--port", str(port), "--log-level", "warning"]


@contextmanager
def store_process(data: Path) -> Iterator[tuple[str, int]]:
    """A separately started store: its URL and process id."""
    with subprocess.Popen(store_command(data), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1], process.pid
        finally:
            process.terminate()


class Worker:
    """An object in a process of its own, which may be another Python's. See `benchmarks.worker`."""

    def __init__(self, target: str, *arguments: object, python: Sequence[str] = (sys.executable,)) -> None:
        self._target = target
        self._process = subprocess.Popen(
            [*python, "-m", "benchmarks.worker", target, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self._process.pid

    def start(self, method: str, *arguments: object) -> None:
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)

    def require_running(self) -> None:
        if (status := self._process.poll()) is not None:
            raise RuntimeError(f"{self._target} ended with status {status}")

    def result(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._target} ended with status {self._process.wait()}")
        return json.loads(line)

    def call(self, method: str, *arguments: object) -> Any:
        self.start(method, *arguments)
        return self.result()

    def close(self) -> None:
        self._process.communicate()
