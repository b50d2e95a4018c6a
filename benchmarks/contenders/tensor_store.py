"""TensorStore in process, on the same layout as Spillway's: a shard a segment, a zstd chunk a row."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore

from benchmarks.contenders import SEGMENT_STEPS, Contender

_READS_IN_FLIGHT = 2


class TensorStore(Contender):
    def empty(self) -> None:
        super().empty()
        row = list(self.rows.shape[1:])
        codecs = [
            {"name": "bytes", "configuration": {"endian": "little"}},
            {"name": "zstd", "configuration": {"level": -1}},
        ]
        shard = [SEGMENT_STEPS * self.obs.shape[1], *row]
        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": str(self.folder)},
            "context": {"file_io_sync": False},
            "recheck_cached_data": False,
            "metadata": {
                "shape": self.rows.shape,
                "data_type": self.rows.dtype.name,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
                "codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": [1, *row], "codecs": codecs}}],
            },
        }
        self._array = tensorstore.open(spec, create=True).result()

    def add(self, segments: list[np.ndarray]) -> None:
        writes = []
        for index, segment in enumerate(segments):
            rows = segment.reshape(-1, *self.rows.shape[1:])
            writes.append(self._array[index * len(rows) : (index + 1) * len(rows)].write(rows))
        for write in writes:
            write.result()

    def minibatches(self, epochs: int) -> Iterator[Any]:
        reads: deque[Any] = deque()
        for chosen in self.shuffled(epochs):
            reads.append(self._array[chosen].read())
            if len(reads) >= _READS_IN_FLIGHT:
                yield reads.popleft().result()
        for read in reads:
            yield read.result()
