"""Spillway over HTTP, and the yardstick for it: one core that only decodes the same frames."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.contenders import MINIBATCH, Contender
from store_server.protocol.frames import Frames, as_bytes, compress_rows, decompress_rows
from trainer import Store


class Spillway(Contender):
    def __init__(self, workload: str, folder: str) -> None:
        super().__init__(workload, folder)
        self._store = Store(data=folder)
        self._dataset = self._store.dataset("feed")

    def empty(self) -> None:
        self._dataset.delete()

    def add(self, segments: list[np.ndarray]) -> None:
        with self._dataset.writer() as writer:
            for segment in segments:
                writer.add({"obs": segment})

    def minibatches(self, epochs: int) -> Iterator[Any]:
        for batch in self._dataset.minibatches(MINIBATCH, epochs=epochs, seed=int(self.random.integers(2**32))):
            yield batch.data["obs"]

    def stored_bytes(self) -> int:
        return self._dataset.info()["stored_bytes"]

    def close(self) -> None:
        self._store.close()


class OneCore(Contender):
    """The frames are shuffled and joined beforehand, and go into one buffer that is used again and again."""

    def add(self, segments: list[np.ndarray]) -> None:
        rows = as_bytes(self.rows, len(self.rows))
        self._minibatches: list[Frames] = [compress_rows(rows[chosen]) for chosen in self.shuffled(1)]
        self._out = np.empty_like(self.rows[:MINIBATCH])

    def minibatches(self, epochs: int) -> Iterator[Any]:
        for frames in self._minibatches * epochs:
            decompress_rows(frames, as_bytes(self._out, MINIBATCH))
            yield self._out
