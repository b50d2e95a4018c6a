"""Swapping tickets for their rows, inside a compiled program."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spillway.client.decoding import decode_now
from spillway.client.packed_array import PackedArray, values_of
from spillway.client.prefetch import IN_FLIGHT, pieces_a_request, split
from spillway.client.processes import Threads
from spillway.offload.tickets import wire
from spillway.offload.tickets.callbacks import NUMBER, on_host, on_host_together
from spillway.offload.tickets.ledger import Entry, Ledger
from spillway.offload.tickets.node import WORDS
from spillway.offload.tickets.small_rollouts import SmallRollouts, is_an_epoch
from spillway.offload.tickets.spreading import spread
from spillway.offload.tickets.wire import Fetched
from spillway.protocol.arithmetic import divided
from spillway.protocol.message import Column
from spillway.protocol.packing import Packing
from spillway.protocol.rows import PackedRows, decompressed
from spillway.protocol.schema import Field

_fetchers = Threads(IN_FLIGHT, "redeem")


class Redeemer:
    """For one field at one place in a program. It reads ahead, but any call may come without notice, or twice."""

    def __init__(self, ledger: Ledger, field: Field, may_be_packed: bool) -> None:
        self._ledger, self._field = ledger, field
        self._compiled = wire.compiled_packings(field) if may_be_packed else ()
        self._fetching: dict[bytes, Future[Fetched]] = {}  # by their tickets
        self._ready: dict[bytes, Fetched] = {}
        self._small_rollouts = SmallRollouts(self._read_in_order)

    def redeem(self, words: jax.Array, following: jax.Array, has_following: Any) -> jax.Array:
        """The rows of tickets `[count, ..., WORDS]`. Those of `following`, which has that shape, are read meanwhile."""
        return spread(self._redeem, [words, following], has_following, words.ndim - 2)

    def _redeem(self, tickets: list[jax.Array], has_following: jax.Array) -> jax.Array:
        field, (words, following) = self._field, tickets
        count, width, _ = words.shape
        rows, room = count * width, wire.misfit_room(count * width)
        (branch,) = on_host_together(self._await, [NUMBER], words, following, has_following, pure=True)

        def taken(*shapes: tuple[tuple[int, ...], Any]) -> list[jax.Array]:
            return on_host(self._take, [jax.ShapeDtypeStruct(*shape) for shape in shapes], words, branch, pure=True)

        def whole() -> jax.Array:
            return taken(((rows, *field.shape), field.dtype))[0]

        def packed(packing: Packing) -> jax.Array:
            return PackedArray(packing, *taken(((rows, packing.row_bytes // 4), jnp.uint32))).unpacked()

        def with_misfits(packing: Packing) -> jax.Array:
            packed, positions, misfits = taken(
                ((rows, packing.row_bytes // 4), jnp.uint32),
                ((room,), jnp.int32),
                ((room, packing.values), packing.pattern_dtype),
            )
            misfits = values_of(packing, misfits).reshape(room, *field.shape)
            return PackedArray(packing, packed).unpacked().at[positions].set(misfits, mode="drop")

        packed_ways = [partial(way, packing) for way in (packed, with_misfits) for packing in self._compiled]
        return jax.lax.switch(branch, [whole, *packed_ways]).reshape(count, width, *field.shape)

    # The rest runs on the host.

    def _await(self, words: np.ndarray, following: np.ndarray, has_following: np.ndarray) -> Sequence[Any]:
        tickets, next_tickets = words.tobytes(), following.tobytes()
        ahead = self._fetching.pop(tickets, None)
        if has_following:
            self._fetching[next_tickets] = _fetchers.submit(self._fetch, next_tickets)
        with self._ledger.failures.blaming(self._field.name):
            try:
                self._ready[tickets] = fetched = ahead.result() if ahead else self._fetch_unannounced(tickets)
            except BaseException:
                self._fetching.clear()  # the program ends here
                raise
        return [np.uint32(fetched.branch)]

    def _take(self, words: np.ndarray, _branch: np.ndarray) -> Sequence[Any]:
        tickets = words.tobytes()
        fetched = self._ready.pop(tickets, None) or self._fetch(tickets)
        return [fetched.rows, *(fetched.misfits or ())]

    def _fetch_unannounced(self, tickets: bytes) -> Fetched:
        tokens, positions = _parsed(tickets)
        if self._ledger.is_in_a_store and (tokens == tokens[0]).all():
            entry = self._ledger.entry(self._field.name, int(tokens[0]), positions)
            if is_an_epoch(entry, positions):
                return self._small_rollouts.epoch(entry, positions, partial(self._fetch, tickets))
        return self._fetch(tickets)

    def _read_in_order(self, entry: Entry, epochs: int) -> Iterator[Future[Fetched]]:
        epochs_rows = self._epochs_in_order(entry, epochs)
        return (_fetchers.submit(next, epochs_rows) for _ in range(epochs))

    def _epochs_in_order(self, entry: Entry, epochs: int) -> Iterator[Fetched]:
        """Several share a request, since each one stalls a learner on the CPU. They are decoded one at a time."""
        positions, a_request = np.arange(entry.rows), self._rows_a_request(entry) // entry.rows
        if not a_request:  # even one is too large
            yield from (self._read(np.full(entry.rows, entry.token), positions) for _ in range(epochs))
            return
        for first in range(0, epochs, a_request):
            reply = self._request(entry, np.tile(positions, min(a_request, epochs - first)))
            yield from (self._decoded([positions], columns) for columns in split([reply], entry.rows))

    def _fetch(self, tickets: bytes) -> Fetched:
        return self._read(*_parsed(tickets))

    def _read(self, tokens: np.ndarray, positions: np.ndarray) -> Fetched:
        places, columns = zip(*self._columns(tokens, positions), strict=True)
        return self._decoded(places, columns)

    def _decoded(self, places: Sequence[np.ndarray], columns: Sequence[Column]) -> Fetched:
        """`places` says where in the result each column's rows go."""
        packing, rows, count = columns[0].field.packing, [column.rows for column in columns], sum(map(len, places))
        branch, room = wire.branch_for(packing, self._compiled), wire.misfit_room(count)
        packed = [part for part in rows if isinstance(part, PackedRows)]
        if branch == wire.WHOLE or sum(len(part.misfits) for part in packed) > room:
            decoded = [decode_now([column], None)[self._field.name] for column in columns]
            return Fetched(wire.WHOLE, _in_order(decoded, places))

        assert packing
        words = _in_order([decompressed(part.packed, packing.row_bytes) for part in packed], places).view(np.uint32)
        at = np.concatenate([place[part.misfits] for place, part in zip(places, packed, strict=True)])
        if not len(at):
            return Fetched(branch, words)
        misfits = np.concatenate([decompressed(part.whole, self._field.row_bytes) for part in packed])
        filler = room - len(at)
        at = np.pad(at, (0, filler), constant_values=count).astype(np.int32)
        misfits = np.pad(misfits, ((0, filler), (0, 0))).view(packing.pattern_dtype)
        return Fetched(branch + len(self._compiled), words, (at, misfits))

    def _columns(self, tokens: np.ndarray, positions: np.ndarray) -> Iterator[tuple[np.ndarray, Column]]:
        """The replies to one or more requests for each rollout, each with the places of its rows among the tickets."""
        for token in (tokens[:1] if (tokens == tokens[0]).all() else np.unique(tokens)).tolist():
            places = np.flatnonzero(tokens == token)
            entry = self._ledger.entry(self._field.name, token, positions[places])
            a_request = self._rows_a_request(entry)
            for part in np.split(places, range(a_request, len(places), a_request)):
                yield part, self._request(entry, positions[part])

    def _rows_a_request(self, entry: Entry) -> int:
        placed = entry.placed()
        return pieces_a_request(1, [placed.fields[self._field.name]], placed.compression_ratio)

    def _request(self, entry: Entry, positions: np.ndarray) -> Column:
        return entry.placed().fetch(*divided(positions, entry.width), [self._field.name])[0]


def _parsed(tickets: bytes) -> tuple[np.ndarray, np.ndarray]:
    tokens, positions = np.frombuffer(tickets, np.uint32).reshape(-1, WORDS).T
    return tokens, positions.astype(np.int64)


def _in_order(parts: list[np.ndarray], places: Sequence[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    rows = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    for part, place in zip(parts, places, strict=True):
        rows[place] = part
    return rows
