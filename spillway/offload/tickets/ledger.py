"""Which rollout each ticket belongs to, for as long as its rows are kept."""

import secrets
import threading
from typing import Any

import numpy as np

from spillway.offload.placed import Placed
from spillway.offload.storages import Storage
from spillway.offload.tickets.failures import Failures
from spillway.offload.tickets.node import changed_by_arithmetic
from spillway.offload.tickets.shelves import Shelf
from spillway.protocol.errors import GoneError, InvalidInputError

_TOKENS = 2**32
# Successive rollouts get tokens far apart, so that arithmetic on one does not give another.
_STRIDE = 0x9E3779B1
_INVERSE_STRIDE = pow(_STRIDE, -1, _TOKENS)


class Entry:
    """One rollout on one device."""

    def __init__(self, token: int, storage: Storage, length: int, width: int, shard: int) -> None:
        self.token, self.rows, self.width, self.shard = token, length * width, width, shard
        self._storage, self._steps = storage, 0
        self._placed: Placed | None = None
        self._lock = threading.Lock()

    def add(self, segment: Any, first_step: int, steps: int) -> None:
        with self._lock:
            if first_step != self._steps:
                raise InvalidInputError("two rollouts are being collected at once; give each a Spill of its own")
            self._storage.add(segment)
            self._steps += steps

    def placed(self) -> Placed:
        """Waits until all its segments have arrived."""
        with self._lock:
            self._placed = self._placed or self._storage.finish()
            return self._placed


class _Section:
    """A shelf, and the tokens of the iterations that it keeps."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self.iteration = shelf.first_iteration
        self.tokens: dict[int, dict[int, int]] = {self.iteration: {}}  # by iteration, and then by shard


class Ledger:
    """The host's half of a `Spill`. Its methods are called from XLA's threads."""

    def __init__(self, shelf: Shelf, failures: Failures) -> None:
        self._first_shelf, self.failures = shelf, failures
        self.is_in_a_store = shelf.is_a_store
        self._sections: dict[tuple[str, ...], _Section] = {}
        self._entries: dict[int, Entry] = {}
        self._first_token, self._opened = secrets.randbelow(_TOKENS), 0
        self._lock = threading.Lock()

    def shelf(self, names: tuple[str, ...]) -> Shelf:
        """For these fields, which share their leading axes."""
        with self._lock:
            if names not in self._sections:
                shelf = self._first_shelf.beside(names[0]) if self._sections else self._first_shelf
                self._sections[names] = _Section(shelf)
            return self._sections[names].shelf

    def open(self, names: tuple[str, ...], length: int, width: int, shard: int) -> Entry:
        """A device's second rollout starts the next iteration, and the oldest is then forgotten."""
        with self._lock:
            section = self._sections[names]
            if shard in section.tokens[section.iteration]:
                section.iteration += 1
                section.tokens[section.iteration] = {}
                for token in section.tokens.pop(section.iteration - section.shelf.iterations_kept, {}).values():
                    del self._entries[token]
            storage = section.shelf.storage(set(names), length, width, shard, section.iteration)
            token = (self._first_token + self._opened * _STRIDE) % _TOKENS
            self._opened += 1
            section.tokens[section.iteration][shard] = token
            self._entries[token] = Entry(token, storage, length, width, shard)
            return self._entries[token]

    def entry(self, name: str, token: int, positions: np.ndarray) -> Entry:
        """That of some tickets of one field."""
        entry = self._entries.get(token)
        if entry is None and (token - self._first_token) * _INVERSE_STRIDE % _TOKENS < self._opened:
            raise GoneError(
                f"field {name!r} has a ticket whose row has been evicted: only the latest "
                f"{self._first_shelf.iterations_kept} rollouts are kept",
                field=name,
            )
        if entry is None or positions.max() >= entry.rows or name not in entry.placed().fields:
            raise changed_by_arithmetic(name)
        return entry

    def flush(self) -> None:
        for section in self._sections.values():
            section.shelf.flush()
