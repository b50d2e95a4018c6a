"""The two places off the device where a rollout's segments can wait."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Protocol

import jax
import numpy as np

from store_server.protocol.errors import require_int
from store_server.protocol.frames import as_bytes
from store_server.protocol.message import Column
from store_server.protocol.schema import Field
from trainer.client import devices, leaves
from trainer.client.buffers import empty_rows
from trainer.client.dataset import Dataset
from trainer.client.writer import DEFAULT_PENDING_BYTES, Writer


class Storage(Protocol):
    """Holds one rollout."""

    compression_ratio: float

    def add(self, segment: Any) -> None:
        """Start moving the next `[steps, envs, ...]` pytree off the device. Blocks if too far behind."""

    def finish(self) -> None:
        """Wait until all segments can be fetched."""

    def fetch(self, steps: np.ndarray, envs: np.ndarray, names: list[str]) -> list[Column]:
        """The named fields at each pair of step and env. Called from several threads."""


class HostStorage:
    """Uncompressed, in pinned host memory."""

    def __init__(self, names: set[str]) -> None:
        self.compression_ratio = 1.0
        self._names = names
        self._fields: dict[str, Field] = {}
        self._segments: list[dict[str, jax.Array]] = []
        self._first_steps = [0]

    def add(self, segment: Any) -> None:
        described = leaves.describe(segment)[0]
        self._fields = {field.name: field for field, _ in described}
        jax.block_until_ready(self._segments[-1:])  # or segments would pile up on the device
        self._segments.append({field.name: devices.pin(leaf) for field, leaf in described if field.name in self._names})
        self._first_steps.append(self._first_steps[-1] + len(described[0][1]))

    def finish(self) -> None:
        jax.block_until_ready(self._segments[-1:])

    def fetch(self, steps: np.ndarray, envs: np.ndarray, names: list[str]) -> list[Column]:
        columns = {name: empty_rows(len(steps), self._fields[name].row_bytes) for name in names}
        which = np.searchsorted(self._first_steps, steps, side="right") - 1
        order = np.argsort(which)
        groups = np.split(order, np.searchsorted(which[order], range(1, len(self._segments))))
        for segment, first_step, chosen in zip(self._segments, self._first_steps, groups, strict=False):
            for name, rows in columns.items():
                length, width = segment[name].shape[:2]
                source = as_bytes(np.asarray(segment[name]), length * width)
                rows[chosen] = source.take((steps[chosen] - first_step) * width + envs[chosen], axis=0)
        return [Column(self._fields[name], rows) for name, rows in columns.items()]


class _RolloutWriter(Writer):
    def __init__(self, dataset: Dataset) -> None:
        last = dataset._info_if_exists().get("last_iteration")
        self.next_iteration: int = 0 if last is None else last + 1
        super().__init__(dataset, None, 0, DEFAULT_PENDING_BYTES)


class StoreStorage:
    """Compressed, in a dataset."""

    def __init__(self, dataset: Dataset, iteration: int | None) -> None:
        self.compression_ratio = 1.0
        self._dataset = dataset
        # Successive rollouts are one writer's steps, so that their order is on record.
        open_writers = [writer for writer in list(dataset._store._writers) if isinstance(writer, _RolloutWriter)]
        found = [writer for writer in open_writers if writer._dataset.name == dataset.name]
        self._writer = found[0] if found else _RolloutWriter(dataset)
        self._iteration = self._writer.next_iteration if iteration is None else require_int("iteration", iteration)
        self._writer.next_iteration = self._iteration + 1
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
