"""TorchRL's replay buffer on memory-mapped storage, in process."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torchrl.data import LazyMemmapStorage, ReplayBuffer, SamplerWithoutReplacement

from benchmarks.contenders import MINIBATCH, Contender


class TorchRlMemmap(Contender):
    def empty(self) -> None:
        self._buffer: Any = None
        super().empty()
        storage = LazyMemmapStorage(len(self.rows), scratch_dir=self.folder)
        self._buffer = ReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement(), batch_size=MINIBATCH)

    def add(self, segments: list[np.ndarray]) -> None:
        for segment in segments:
            self._buffer.extend(torch.from_numpy(segment).flatten(0, 1))

    def minibatches(self, epochs: int) -> Iterator[Any]:
        for _ in range(epochs * len(self.rows) // MINIBATCH):
            yield self._buffer.sample()
