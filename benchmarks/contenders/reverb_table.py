"""Reverb over loopback, with its server in another process and a row an item."""

import fcntl
import socket
import struct
import subprocess
import sys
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

    def __init__(self, workload: str, folder: str) -> None:
        super().__init__(workload, folder)
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare --net`"
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))
        self._server = subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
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

    def minibatches(self, epochs: int) -> Iterator[Any]:
        def stream(_: object) -> Any:
            dtype, shape = tf.as_dtype(self.rows.dtype), tf.TensorShape(self.rows.shape[1:])
            samples = reverb.TrajectoryDataset(self._address, _TABLE, dtype, shape, _SAMPLES_IN_FLIGHT)
            return samples.batch(MINIBATCH)

        batches = tf.data.Dataset.range(_SAMPLERS).interleave(stream, _SAMPLERS, num_parallel_calls=_SAMPLERS)
        for sample in batches.take(epochs * len(self.rows) // MINIBATCH).prefetch(1):
            yield sample.data

    def stored_bytes(self) -> None:
        return None  # in the server's RAM

    def close(self) -> None:
        self._server.communicate()


if __name__ == "__main__":
    selectors = reverb.selectors
    table = reverb.Table(_TABLE, selectors.Uniform(), selectors.Fifo(), 10**6, reverb.rate_limiters.MinSize(1))
    server = reverb.Server([table])
    print(server.port, flush=True)
    sys.stdin.read()
    server.stop()
