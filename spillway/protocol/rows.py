"""The three forms of a field's rows, and the ways between them: bytes, a zstd frame each, or packed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from spillway.protocol.frames import Frames, compress_rows, decompress_rows
from spillway.protocol.schema import Field

_PIECE_BYTES = 2**20  # NumPy's temporaries for this much stay in the CPU's cache


@dataclass(frozen=True)
class PackedRows:
    """The rows of a packed field. A misfit is one that does not fit the packing: it is blank there, and kept whole."""

    packed: np.ndarray | Frames
    """`[count, packing.row_bytes]` bytes, or a frame each."""
    misfits: np.ndarray
    """Their positions, in rising order."""
    whole: Frames
    """A frame for each misfit."""

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, rows: slice) -> "PackedRows":
        start, stop, _ = rows.indices(len(self))
        inside = slice(*np.searchsorted(self.misfits, [start, stop]))
        return PackedRows(self.packed[start:stop], self.misfits[inside] - start, self.whole[inside])


Rows = np.ndarray | Frames | PackedRows


def decompressed(rows: np.ndarray | Frames, row_bytes: int) -> np.ndarray:
    return decompress_rows(rows, np.empty((len(rows), row_bytes), np.uint8)) if isinstance(rows, Frames) else rows


def whole_rows(field: Field, rows: Rows) -> np.ndarray:
    """Rows in any form as `[count, row_bytes]` bytes."""
    if not isinstance(rows, PackedRows):
        return decompressed(rows, field.row_bytes)
    return unpack_into(field, rows, np.empty((len(rows), field.row_bytes), np.uint8))


def unpack_into(field: Field, rows: PackedRows, out: np.ndarray) -> np.ndarray:
    assert field.packing
    for piece in _pieces(field, len(rows)):
        out[piece] = field.packing.unpack(decompressed(rows.packed[piece], field.packing.row_bytes))
    if len(rows.misfits):
        out[rows.misfits] = decompressed(rows.whole, field.row_bytes)
    return out


def converted(source: Field, rows: Rows, target: Field) -> Rows:
    """The rows of `source` as `target` stores them. Only a piece of them is ever whole at once, unless it must be."""
    if target.packing is None and not target.wide:
        return whole_rows(source, rows)
    pieces = (whole_rows(source, rows[piece]) for piece in _pieces(source, len(rows)))
    if target.packing is None:
        return Frames.concatenate(list(map(compress_rows, pieces)))
    return concatenate_packed([pack_rows(target, piece) for piece in pieces])


def pack_rows(field: Field, rows: np.ndarray) -> PackedRows:
    assert field.packing
    packed, fits = field.packing.pack(rows)
    misfits = np.flatnonzero(~fits)
    return PackedRows(compress_rows(packed) if field.wide else packed, misfits, compress_rows(rows[misfits]))


def reordered(rows: Rows, order: np.ndarray) -> Rows:
    """`rows[order]`, for an order that has long runs of consecutive rows."""
    runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    return concatenated([rows[int(run[0]) : int(run[-1]) + 1] for run in runs])


def concatenated(parts: list[Any]) -> Rows:
    """Of parts in one form."""
    return concatenate_packed(parts) if isinstance(parts[0], PackedRows) else _joined(parts)


def _joined(parts: list[Any]) -> np.ndarray | Frames:
    return Frames.concatenate(parts) if isinstance(parts[0], Frames) else np.concatenate(parts)


def concatenate_packed(parts: list[PackedRows]) -> PackedRows:
    """Of parts that all have frames, or none."""
    starts = np.cumsum([0, *map(len, parts[:-1])])
    return PackedRows(
        _joined([part.packed for part in parts]),
        np.concatenate([start + part.misfits for start, part in zip(starts, parts, strict=True)]),
        Frames.concatenate([part.whole for part in parts]),
    )


def _pieces(field: Field, count: int) -> Iterator[slice]:
    """At least one, even of no rows."""
    length = max(1, _PIECE_BYTES // max(field.row_bytes, 1))
    return (slice(start, start + length) for start in range(0, max(count, 1), length))
