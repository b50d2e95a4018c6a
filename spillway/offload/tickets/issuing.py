"""Swapping a segment's rows for tickets, inside a compiled program."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spillway.client.codecs.cpu import compress
from spillway.client.codecs.cpu import on_host as copied
from spillway.client.leaves import PackedLeaf
from spillway.client.packed_array import pack, patterns_of
from spillway.client.pytree import nested_dicts
from spillway.offload.tickets import wire
from spillway.offload.tickets.callbacks import NUMBER, on_host, on_host_together
from spillway.offload.tickets.ledger import Entry, Ledger
from spillway.offload.tickets.spreading import shard_number, spread
from spillway.protocol.errors import InvalidInputError
from spillway.protocol.frames import NO_FRAMES, as_bytes
from spillway.protocol.packing import Packing
from spillway.protocol.rows import PackedRows, converted
from spillway.protocol.schema import Field

_MOST_ROWS = 2**32  # of a rollout, since a position is one word


class Issuer:
    """For the segments of one `spill.scan`, and those of its fields that have the same leading axes.

    Args:
        spilled: The fields that get tickets.
        recorded: Those that are only stored beside them.
        to_pack: Those of the first that are packed if they gain from it.
    """

    def __init__(
        self, ledger: Ledger, spilled: list[Field], recorded: list[Field], to_pack: list[Field], length: int
    ) -> None:
        self._ledger, self._length = ledger, length
        self._fields, self._to_pack = spilled + recorded, to_pack
        self._names = tuple(field.name for field in spilled)
        self._packings = ledger.shelf(self._names).packings
        self._slots = itertools.count()
        self._staged: dict[tuple[int, str], Any] = {}
        self._open: dict[int, Entry] = {}  # by shard

    def issue(self, arrays: list[jax.Array], first_step: jax.Array, leading_axes: int) -> jax.Array:
        """Send `[steps, *leading, ...]` arrays, one for each field, and give the words of their tickets."""
        return spread(self._issue, arrays, first_step, leading_axes)

    def _issue(self, arrays: list[jax.Array], first_step: jax.Array) -> jax.Array:
        steps, width = arrays[0].shape[:2]
        if self._length * width > _MOST_ROWS:
            raise InvalidInputError(f"a rollout may have at most {_MOST_ROWS} rows on a device", field=self._names[0])
        by_field = dict(zip(self._fields, arrays, strict=True))
        slot = jnp.uint32(0)
        if self._to_pack:
            slot, *branches = on_host(self._begin, [NUMBER] * (1 + len(self._to_pack)), first_step)
            for field, branch in zip(self._to_pack, branches, strict=True):
                slot = self._stage(field, by_field.pop(field), slot, branch)
        commit = partial(self._commit, list(by_field), steps, width)
        (token,) = on_host_together(commit, [NUMBER], slot, shard_number(), first_step, *by_field.values())
        positions = first_step * width + jnp.arange(steps * width, dtype=jnp.uint32).reshape(steps, width)
        return jnp.stack([jnp.broadcast_to(token, positions.shape), positions], axis=-1)

    def _stage(self, field: Field, array: jax.Array, slot: jax.Array, branch: jax.Array) -> jax.Array:
        """Each callback gives the slot back, so that whatever needs it comes after."""

        def whole() -> jax.Array:
            return on_host(partial(self._take_whole, field), [NUMBER], slot, array)[0]

        def packed(packing: Packing) -> jax.Array:
            words, fits = pack(packing, array)
            room = wire.misfit_room(fits.size)

            def with_misfits(rows: jax.Array) -> jax.Array:
                return on_host(partial(self._take_packed, field, packing), [NUMBER], slot, words, fits, rows)[0]

            def first_misfits() -> jax.Array:
                positions = jnp.flatnonzero(~fits, size=room)
                return patterns_of(packing, jax.lax.collapse(array, 0, 2)[positions])

            misfits = (~fits).sum()
            ways = [lambda: with_misfits(jnp.uint32(0)), lambda: with_misfits(first_misfits()), whole]
            return jax.lax.switch(jnp.int32(misfits > 0) + jnp.int32(misfits > room), ways)

        return jax.lax.switch(branch, [whole, *(partial(packed, one) for one in wire.compiled_packings(field))])

    # The rest runs on the host.

    def _begin(self, _: np.ndarray) -> Sequence[Any]:
        """A slot for the segment's fields, and the branch that each should take."""
        branches = (wire.branch_for(self._packings.get(one.name), wire.compiled_packings(one)) for one in self._to_pack)
        return [np.uint32(number) for number in (next(self._slots) % 2**32, *branches)]

    def _take_whole(self, field: Field, slot: np.ndarray, array: np.ndarray) -> Sequence[Any]:
        if field.name not in self._packings:
            self._packings.setdefault(field.name, wire.surveyed_packing(field, array))  # another device may be first
        steps, width = array.shape[:2]
        if packing := self._packings[field.name]:
            rows = converted(field, as_bytes(array, steps * width), replace(field, packing=packing, wide=False))
            assert isinstance(rows, PackedRows)
            self._staged[int(slot), field.name] = PackedLeaf(packing, rows, steps, width)
        else:
            self._staged[int(slot), field.name] = copied(array, owned=False)
        return [np.uint32(slot)]

    def _take_packed(
        self, field: Field, packing: Packing, slot: np.ndarray, words: np.ndarray, fits: np.ndarray, whole: np.ndarray
    ) -> Sequence[Any]:
        misfits = np.flatnonzero(~fits)
        frames = compress(as_bytes(whole[: len(misfits)], len(misfits))) if len(misfits) else NO_FRAMES
        rows = PackedRows(as_bytes(words.copy(), fits.size), misfits, frames)
        self._staged[int(slot), field.name] = PackedLeaf(packing, rows, *fits.shape)
        return [np.uint32(slot)]

    def _commit(self, others: list[Field], steps: int, width: int, *values: np.ndarray) -> Sequence[Any]:
        slot, shard, first_step = map(int, values[:3])
        leaves = {field.path: self._staged.pop((slot, field.name)) for field in self._to_pack}
        leaves |= {field.path: copied(array, owned=False) for field, array in zip(others, values[3:], strict=True)}
        with self._ledger.failures.blaming(self._names[0]):
            if not first_step:
                self._open[shard] = self._ledger.open(self._names, self._length, width, shard)
            entry = self._open[shard]
            entry.add(nested_dicts(leaves), first_step, steps)
        return [np.uint32(entry.token)]
