"""Ways to hold observations and read them shuffled, each behind the same timed steps."""

import shutil
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

SEGMENT_STEPS = 16
MINIBATCH = 1024


class Contender:
    def __init__(self, workload: str, folder: str) -> None:
        self.obs = np.load(workload)
        self.rows = self.obs.reshape(-1, *self.obs.shape[2:])
        self.folder = Path(folder)
        self.random = np.random.default_rng(0)

    def empty(self) -> None:
        """Start afresh. This is not timed."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()

    def add(self, segments: list[np.ndarray]) -> None:
        """Take `[steps, envs, ...]` segments one at a time, and return when all can be read."""
        raise NotImplementedError

    def minibatches(self, epochs: int) -> Iterable[Any]:
        """Shuffled and decoded in this process's memory."""
        raise NotImplementedError

    def stored_bytes(self) -> int | None:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())

    def close(self) -> None:
        pass

    def shuffled(self, epochs: int) -> np.ndarray:
        return np.concatenate([self.random.permutation(len(self.rows)) for _ in range(epochs)]).reshape(-1, MINIBATCH)

    def time_ingest(self) -> float:
        """Raw GB a second."""
        self.empty()
        start = time.perf_counter()
        self.add(np.split(self.obs, len(self.obs) // SEGMENT_STEPS))
        return self.obs.nbytes / (time.perf_counter() - start) / 1e9

    def time_feed(self, epochs: int) -> float:
        """Raw GB a second."""
        start = time.perf_counter()
        count = sum(len(minibatch) for minibatch in self.minibatches(epochs))
        elapsed = time.perf_counter() - start
        assert count == epochs * len(self.rows), count
        return epochs * self.obs.nbytes / elapsed / 1e9

    def check(self) -> None:
        """Nobody gets a figure for rows that are wrong, or that are not spread over the data."""
        known = {zlib.crc32(row) for row in self.rows}
        seen = {zlib.crc32(row) for batch in self.minibatches(1) for row in np.ascontiguousarray(batch)}
        assert seen <= known
        assert len(seen) > len(known) / 2  # sampling with replacement sees at least 63%
