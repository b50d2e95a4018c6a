"""From an array, NumPy or JAX, to a column: packed if its field is, and compressed if that is wide."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from spillway.client.codecs import codec_of
from spillway.client.codecs.cpu import compress, on_host
from spillway.client.leaves import PackedLeaf, is_jax_array
from spillway.protocol.frames import NO_FRAMES, as_bytes
from spillway.protocol.message import Column
from spillway.protocol.rows import PackedRows, Rows, concatenated, converted, reordered
from spillway.protocol.schema import Field

PendingColumn = Callable[[], Column]


def capture(field: Field, array: Any, count: int, *, owned: bool) -> PendingColumn:
    """Start on `array`, which has `count` rows. Unless it is `owned`, the caller may at once overwrite or donate it.

    The result does the slow part when it is called, on any thread.
    """
    if isinstance(array, PackedLeaf):
        return lambda: Column(field, _as_stored(array, field))
    device, packs_on_device = None, False
    if is_jax_array(array):
        from spillway.client.devices import is_held_exactly, only_device

        device, packs_on_device = only_device(array), is_held_exactly(field.dtype)
        if device is None:
            return _capture_shards(field, array, count, owned)
    if not field.packing:
        finish = codec_of([field], device).encode(field, array, count, owned=owned)
        return lambda: Column(field, finish())
    if packs_on_device:
        return _pack_on_device(field, array if owned else array.copy(), count)
    captured = on_host(array, owned=owned)
    return lambda: Column(field, converted(field.without_packing(), as_bytes(np.asarray(captured), count), field))


def _capture_shards(field: Field, array: Any, count: int, owned: bool) -> PendingColumn:
    """Each device packs and compresses its own rows, and only the results are put in order."""
    from spillway.client.shardings import one_device_at_a_time, shards_of_rows

    if not (shards := shards_of_rows(array, array.ndim - len(field.shape))):
        return capture(field, np.asarray(array), count, owned=owned)
    with one_device_at_a_time():
        pending = [capture(field, part, len(positions), owned=owned) for positions, part in shards]
    order = np.argsort(np.concatenate([positions for positions, _ in shards]))
    return lambda: Column(field, reordered(concatenated([finish().rows for finish in pending]), order))


def _as_stored(leaf: PackedLeaf, field: Field) -> Rows:
    rows = leaf.rows
    if leaf.packing != field.packing:  # another writer settled the dataset's schema
        return converted(replace(field, packing=leaf.packing, wide=False), rows, field)
    assert isinstance(rows.packed, np.ndarray)
    return replace(rows, packed=compress(rows.packed)) if field.wide else rows


def _pack_on_device(field: Field, array: Any, count: int) -> PendingColumn:
    """Only the packed rows leave the device. `array` waits there until it is known whether it has misfits."""
    from spillway.client.devices import with_this_threads_dtypes
    from spillway.client.packed_array import pack, patterns_at

    packing = field.packing
    assert packing
    packed, fits = (on_host(part, owned=True) for part in pack(packing, array))

    def finish() -> Column:
        rows, misfits, whole = as_bytes(np.asarray(packed), count), np.flatnonzero(~np.asarray(fits)), NO_FRAMES
        if len(misfits):
            whole = compress(as_bytes(np.asarray(patterns_at(packing, array, misfits))[: len(misfits)], len(misfits)))
        return Column(field, PackedRows(compress(rows) if field.wide else rows, misfits, whole))

    return with_this_threads_dtypes(finish)
