"""A dataset's priority updates as a file that only grows, until it is written again in short.

a batch: XXH3-64 of the rest | count | next segment | highest priority | int64 row ids | float32 priorities
"""

import logging
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from store_server.storage import files

BYTES_A_ROW = 12
_HEADER = struct.Struct("<8sQQd")

log = logging.getLogger(__name__)


class Update(NamedTuple):
    rows: np.ndarray
    priorities: np.ndarray
    next_segment: int
    highest: float  # the priority that segments from `next_segment` on start with


class PriorityLog:
    """An update is written before its reply, and synced soon after: a learner cannot wait for the disk at each step."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self._path = path
        self._scratch = scratch
        self._is_synced = True
        self.nbytes = 0

    def read(self) -> list[Update]:
        """Call this before writing. It cuts off what a crash left unfinished."""
        content = memoryview(self._path.read_bytes() if self._path.exists() else b"")
        updates, start = [], 0
        while start + _HEADER.size <= len(content):
            checksum, count, next_segment, highest = _HEADER.unpack_from(content, start)
            end = start + _HEADER.size + BYTES_A_ROW * count
            if end > len(content) or xxhash.xxh3_64_digest(content[start + len(checksum) : end]) != checksum:
                break
            rows = np.frombuffer(content, "<i8", count, start + _HEADER.size)
            updates.append(Update(rows, np.frombuffer(content, "<f4", count, end - 4 * count), next_segment, highest))
            start = end
        if start < len(content):
            log.warning("dropped the last %d bytes of %s, which are not whole", len(content) - start, self._path)
            os.truncate(self._path, start)
        self.nbytes = start
        return updates

    def append(self, update: Update) -> None:
        if not self.nbytes:
            return self.replace([update])
        with self._path.open("r+b") as file:
            file.seek(self.nbytes)  # over whatever a failed write left
            file.write(content := _encode(update))
        self.nbytes += len(content)
        self._is_synced = False

    def replace(self, updates: Iterable[Update]) -> None:
        self._path.parent.mkdir(exist_ok=True)
        parts: Iterator[bytes] = map(_encode, updates)
        with files.staged(self._scratch, [parts]) as (temporary,):
            self.nbytes = temporary.replace(self._path).stat().st_size
        for folder in self._path.parents[:2]:
            files.sync(folder)

    def sync(self) -> None:
        if not self._is_synced:
            self._is_synced = True
            with suppress(FileNotFoundError):  # the dataset has just been deleted
                files.sync(self._path)


def _encode(update: Update) -> bytes:
    header = _HEADER.pack(b"", len(update.rows), update.next_segment, update.highest)
    content = header[8:] + update.rows.astype("<i8").tobytes() + update.priorities.astype("<f4").tobytes()
    return xxhash.xxh3_64_digest(content) + content
