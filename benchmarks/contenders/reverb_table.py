"""Reverb over loopback, with its server in another process and a row an item."""

import fcntl
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import reverb
import tensorflow as tf

from benchmarks.contenders import MINIBATCH, Contender

_TABLE = "feed"
_WRITERS, _SAMPLERS, _SAMPLES_IN_FLIGHT = 2, 2, 256
_ITEMS_IN_FLIGHT = 40  # from 50 on, it logs warnings
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1


class Reverb(Contender):
    """Its server listens on every interface, so this runs in a network namespace that has only loopback."""

    def __init__(self, workload: str, folder: str, *table: str) -> None:
        super().__init__(workload, folder)
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare --net`"
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))
        command = [sys.executable, "-m", __name__, *table]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._server.stdout
        self._address = f"localhost:{int(self._server.stdout.readline())}"
        self._client = reverb.Client(self._address)

    def empty(self) -> None:
        self._client.reset(_TABLE)

    def add(self, segments: list[np.ndarray]) -> None:
        with ThreadPoolExecutor(_WRITERS) as pool:
            list(pool.map(self._write, [segments[first::_WRITERS] for first in range(_WRITERS)]))

    def _write(self, segments: list[np.ndarray]) -> None:
        with self._client.trajectory_writer(num_keep_alive_refs=1, validate_items=False) as writer:
            for segment in segments:
                for row in segment.reshape(-1, *self.rows.shape[1:]):
                    writer.append(row)
                    writer.create_item(_TABLE, 1.0, writer.history[-1])
                    writer.flush(block_until_num_items=_ITEMS_IN_FLIGHT)
            writer.flush()

    def _batches(self, size: int, count: int) -> Any:
        def stream(_: object) -> Any:
            dtype, shape = tf.as_dtype(self.rows.dtype), tf.TensorShape(self.rows.shape[1:])
            samples = reverb.TrajectoryDataset(self._address, _TABLE, dtype, shape, _SAMPLES_IN_FLIGHT)
            return samples.batch(size)

        batches = tf.data.Dataset.range(_SAMPLERS).interleave(stream, _SAMPLERS, num_parallel_calls=_SAMPLERS)
        return batches.take(count).prefetch(1)

    def minibatches(self, epochs: int) -> Iterator[Any]:
        for sample in self._batches(MINIBATCH, epochs * len(self.rows) // MINIBATCH):
            yield sample.data

    def stored_bytes(self) -> None:
        return None  # in the server's RAM

    def close(self) -> None:
        self._server.communicate()


class PrioritisedReverb(Reverb):
    def __init__(self, workload: str, size: str, exponent: str) -> None:
        super().__init__(workload, "", size, exponent)
        self._size = int(size)

    def fill(self) -> None:
        starts = range(0, self._size, MINIBATCH)
        self.add([self.rows[start % len(self.rows) :][: min(MINIBATCH, self._size - start)] for start in starts])
        assert self._client.server_info()[_TABLE].current_size == self._size

    def time_stream(self, size: int, count: int, updates: bool) -> float:
        """Milliseconds a batch, after the first."""
        batches = iter(self._batches(size, count + 1))
        next(batches)
        start = time.perf_counter()
        for batch in batches:
            if updates:
                priorities = zip(batch.info.key.numpy().tolist(), self.random.random(size).tolist(), strict=True)
                self._client.mutate_priorities(_TABLE, dict(priorities))
        return 1e3 * (time.perf_counter() - start) / count


if __name__ == "__main__":
    selectors, arguments = reverb.selectors, sys.argv[1:]
    sampler = selectors.Prioritized(float(arguments[1])) if arguments else selectors.Uniform()
    max_size = int(arguments[0]) if arguments else 10**6
    table = reverb.Table(_TABLE, sampler, selectors.Fifo(), max_size, reverb.rate_limiters.MinSize(1))
    server = reverb.Server([table])
    print(server.port, flush=True)
    sys.stdin.read()
    server.stop()
