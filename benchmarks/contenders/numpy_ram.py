"""An uncompressed array in RAM."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.contenders import MINIBATCH, Contender


class NumpyRam(Contender):
    """Its buffers are allocated once and used again, so it pays for no page faults."""

    def __init__(self, workload: str, folder: str) -> None:
        super().__init__(workload, folder)
        self._buffer = np.empty_like(self.obs)
        self._out = np.empty_like(self.rows[:MINIBATCH])

    def add(self, segments: list[np.ndarray]) -> None:
        np.concatenate(segments, out=self._buffer)

    def minibatches(self, epochs: int) -> Iterator[Any]:
        for chosen in self.shuffled(epochs):
            yield self._buffer.reshape(self.rows.shape).take(chosen, axis=0, out=self._out, mode="clip")

    def stored_bytes(self) -> int:
        return self._buffer.nbytes
