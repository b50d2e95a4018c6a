"""The two places off the device where a rollout's segments can wait."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import jax
import numpy as np

from store_server.protocol.errors import require_int
from store_server.protocol.frames import as_bytes
from store_server.protocol.message import Column
from store_server.protocol.schema import Field
from trainer.client import devices, leaves
from trainer.client.buffers import empty_rows
from trainer.client.codecs.cpu import in_parallel
from trainer.client.dataset import Dataset
from trainer.client.writer import DEFAULT_PENDING_BYTES, Writer

_receiver = ThreadPoolExecutor(1, thread_name_prefix="spillway-host")
_last_iterations: WeakKeyDictionary[Writer, int] = WeakKeyDictionary()


class Source(Protocol):
    """Holds one rollout."""

    compression_ratio: float

    def finish(self) -> None:
        """Wait until all segments can be fetched."""

    def fetch(self, steps: np.ndarray, envs: np.ndarray, names: list[str]) -> list[Column]:
        """The named fields at each pair of step and env. Called from several threads."""


class Storage(Source, Protocol):
    def add(self, segment: Any) -> None:
        """Start moving the next `[steps, envs, ...]` pytree off the device. Blocks if too far behind."""


class HostStorage:
    """Uncompressed, as one array of rows for each field."""

    def __init__(self, names: set[str], length: int) -> None:
        self.compression_ratio = 1.0
        self._names, self._length = names, length
        self._columns: dict[str, Column] = {}
        self._steps = self._envs = 0
        self._arrived: Future[None] | None = None

    def add(self, segment: Any) -> None:
        described = leaves.describe(segment)[0]
        steps, self._envs = described[0][1].shape[:2]
        pinned = {field: devices.pin(leaf) for field, leaf in described if field.name in self._names}
        self.finish()  # or segments would pile up on the device
        self._arrived = _receiver.submit(self._receive, pinned, self._steps * self._envs, steps * self._envs)
        self._steps += steps

    def _receive(self, pinned: dict[Field, jax.Array], first: int, count: int) -> None:
        for field, array in pinned.items():
            if not first:
                self._columns[field.name] = Column(field, empty_rows(self._length * self._envs, field.row_bytes))
            target = self._columns[field.name].rows[first : first + count]
            _take(as_bytes(np.asarray(array), count), np.arange(count), target)

    def finish(self) -> None:
        if self._arrived:
            self._arrived.result()

    def fetch(self, steps: np.ndarray, envs: np.ndarray, names: list[str]) -> list[Column]:
        rows, columns = steps * self._envs + envs, map(self._columns.__getitem__, names)
        return [Column(one.field, _take(one.rows, rows, empty_rows(len(rows), one.field.row_bytes))) for one in columns]


def _take(source: Any, rows: np.ndarray, out: Any) -> np.ndarray:
    """`out[:] = source[rows]`, on as many cores as it is worth."""

    def copy(part: slice) -> None:
        source.take(rows[part], axis=0, out=out[part], mode="clip")  # the default mode would copy twice

    in_parallel(copy, len(rows), source.shape[1])
    return out


class _RolloutWriter(Writer):
    """Successive rollouts into a dataset are one writer's steps, so that their order is on record."""

    @classmethod
    def of(cls, dataset: Dataset) -> Writer:
        for writer in list(dataset._store._writers):
            if isinstance(writer, cls) and writer._dataset.name == dataset.name:
                return writer
        return cls(dataset, None, 0, DEFAULT_PENDING_BYTES)


class StoreStorage:
    """Compressed, in a dataset."""

    def __init__(self, target: Dataset | Writer, iteration: int | None) -> None:
        self.compression_ratio = 1.0
        self._writer = target if isinstance(target, Writer) else _RolloutWriter.of(target)
        self._dataset = self._writer._dataset
        if iteration is None:
            last = _last_iterations.get(self._writer)
            last = self._dataset._info_if_exists().get("last_iteration") if last is None else last
            iteration = 0 if last is None else last + 1
        self._iteration = _last_iterations[self._writer] = require_int("iteration", iteration)
        self._records: list[Future[dict[str, Any]]] = []
        self._first_rows = np.empty(0, np.int64)
        self._uid = ""

    def add(self, segment: Any) -> None:
        with self._reporting():
            self._records += self._writer._add(segment, None, self._iteration, None, None)

    def finish(self) -> None:
        with self._reporting():
            records = [record.result() for record in self._records]
        self._uid = records[0]["dataset_uid"]  # if the store has lost its data since, row ids mean something else
        self.compression_ratio = records[0]["raw_bytes"] / records[0]["stored_bytes"]
        self._first_rows = np.concatenate(
            [record["first_row"] + record["row_stride"] * np.arange(record["steps"]) for record in records]
        )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Once the caller has seen a failure, the writer is done with, and the next rollout gets a new one."""
        try:
            yield
        except Exception:
            if self._writer._uploader.failed:
                self._writer._abandon()
            raise

    def fetch(self, steps: np.ndarray, envs: np.ndarray, names: list[str]) -> list[Column]:
        return self._dataset._gather(self._first_rows[steps] + envs, names, self._uid)[:-1]
