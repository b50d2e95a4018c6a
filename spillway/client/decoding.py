"""From columns to arrays, in two steps that suit different threads: staging, and decoding just before their use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spillway.client.buffers import empty_rows
from spillway.client.codecs import codec_of
from spillway.client.codecs.cpu import CpuCodec, in_parallel
from spillway.client.codecs.interface import Check, PendingValues
from spillway.client.leaves import is_sharding
from spillway.protocol.frames import Frames
from spillway.protocol.message import Column
from spillway.protocol.rows import PackedRows, decompressed, unpack_into
from spillway.protocol.schema import Field

_LEAST_PACKED_BYTES_FOR_NVCOMP = 2**21  # the host decodes fewer in about the millisecond that a call to it takes


@dataclass(frozen=True)
class Decoded:
    """Arrays by field name. A device may still be decoding them, so nothing made of them counts until `check`."""

    values: dict[str, Any]
    checks: Sequence[Check] = ()

    def check(self) -> None:
        for check in self.checks:
            check()


class Staged:
    """Columns that wait, still compressed, where they will be decoded. `device` is a placement, or None for NumPy.

    With `leave_packed`, a packed field may come as a `PackedArray`, for a compiled function to unpack as it goes.
    """

    def __init__(self, columns: Sequence[Column], device: Any, *, leave_packed: bool = False) -> None:
        self._pending = {column.field.name: _stage(column, device, leave_packed) for column in columns}

    def decode(self) -> Decoded:
        checks: list[Check] = []
        return Decoded({name: decode(checks) for name, decode in self._pending.items()}, checks)


def decode_now(columns: Sequence[Column], device: Any) -> dict[str, Any]:
    decoded = Staged(columns, device).decode()
    decoded.check()
    return decoded.values


def _stage(column: Column, device: Any, leave_packed: bool) -> PendingValues:
    if is_sharding(device):
        return _stage_shards(column, device, leave_packed)
    field, rows = column.field, column.rows
    if not isinstance(rows, PackedRows):
        return codec_of([field] if isinstance(rows, Frames) else [], device).stage(field, rows)
    if device is not None and len(rows):
        from spillway.client.devices import is_held_exactly

        if is_held_exactly(field.dtype):
            return _stage_packed(field, rows, device, leave_packed)
    return lambda _: CpuCodec(device).placed(field, _unpack_on_host(field, rows))


def _stage_shards(column: Column, sharding: Any, leave_packed: bool) -> PendingValues:
    """Each device is sent only its own rows, and decodes them itself."""
    from spillway.client.shardings import joined, one_device_at_a_time

    # A part with misfits is unpacked, and all parts must be alike.
    leave_packed = leave_packed and not (isinstance(column.rows, PackedRows) and len(column.rows.misfits))
    spans = sharding.addressable_devices_indices_map((len(column.rows),))
    with one_device_at_a_time():
        parts = [_stage(column[span], device, leave_packed) for device, (span,) in spans.items()]

    def decode(checks: list[Check]) -> Any:
        with one_device_at_a_time():
            return joined([part(checks) for part in parts], sharding)

    return decode


def _unpack_on_host(field: Field, rows: PackedRows) -> np.ndarray:
    out = empty_rows(len(rows), field.row_bytes)
    in_parallel(lambda part: unpack_into(field, rows[part], out[part]), len(rows), field.row_bytes)
    return out


def _stage_packed(field: Field, rows: PackedRows, device: Any, leave_packed: bool) -> PendingValues:
    assert field.packing
    as_words = Field(field.name, "uint32", (field.packing.row_bytes // 4,), field.path, wide=True)
    is_many = isinstance(rows.packed, Frames) and len(rows) * as_words.row_bytes >= _LEAST_PACKED_BYTES_FOR_NVCOMP
    words = codec_of([field] if is_many else [], device).stage(as_words, rows.packed)
    return lambda checks: _unpack_on_device(field, rows, words(checks), device, leave_packed)


def _unpack_on_device(field: Field, rows: PackedRows, words: Any, device: Any, leave_packed: bool) -> Any:
    from spillway.client.devices import to_device
    from spillway.client.packed_array import PackedArray, padded, unpack

    packing = field.packing
    assert packing
    if not len(rows.misfits):
        return PackedArray(packing, words) if leave_packed else unpack(PackedArray(packing, words))
    # Unpacked here, so that the caller's function is not compiled anew for each number of misfits.
    index = np.full(len(rows), -1, np.int32)
    index[rows.misfits] = np.arange(len(rows.misfits))
    misfits = padded(decompressed(rows.whole, field.row_bytes).view(packing.pattern_dtype))
    return unpack(PackedArray(packing, words, *to_device((index, misfits), device)))
