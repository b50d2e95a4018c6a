"""Rows by id, from caches that share one budget across all datasets."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from spillway.protocol.errors import GoneError, InvalidInputError
from spillway.protocol.frames import NO_FRAMES
from spillway.protocol.message import Column
from spillway.protocol.rows import PackedRows, Rows
from spillway.protocol.schema import Field, Schema
from store_server.storage.column_cache import Claim, ColumnCache, NarrowColumn, OpenShard, WideColumn
from store_server.storage.decoded_file import DecodedFile
from store_server.storage.misfits import Misfits
from store_server.storage.segment_table import UNSET, SegmentTable, find
from store_server.storage.space import Space
from store_server.storage.zarr_tree import ZarrTree


class CacheBudget:
    """Bounds all readers' caches together, by clearing those of the datasets that were read longest ago."""

    def __init__(self, max_bytes: int, max_maps: int = 60_000) -> None:
        self.max_bytes = max_bytes
        self.max_maps = max_maps  # Linux allows a process about 65,000
        self._lock = threading.Lock()
        self._usage: dict[Reader, tuple[int, int]] = {}

    def charge(self, reader: "Reader", nbytes: int, maps: int) -> None:
        with self._lock:
            unchanged = self._usage.pop(reader, None) == (nbytes, maps)
            self._usage[reader] = nbytes, maps
            cleared = []
            while not unchanged and len(self._usage) > 1 and self._is_exceeded():
                cleared.append(next(iter(self._usage)))
                del self._usage[cleared[-1]]
        for other in cleared:
            other.clear()

    def release(self, reader: "Reader") -> None:
        with self._lock:
            self._usage.pop(reader, None)

    def _is_exceeded(self) -> bool:
        nbytes, maps = map(sum, zip(*self._usage.values(), strict=True))
        return nbytes > self.max_bytes or maps > self.max_maps


@dataclass(frozen=True)
class _Places:
    segments: np.ndarray  # without repeats
    which: np.ndarray  # each row's index into `segments`
    cells: np.ndarray  # each row's place within its segment
    reach: int  # how many live segments there are from the first of them to the last


class Reader:
    def __init__(
        self,
        schema: Schema,
        tree: ZarrTree,
        open_shard: OpenShard,
        budget: CacheBudget,
        space: Space,
        fate_of: Callable[[int], str],
    ) -> None:
        """`fate_of` says what became of a segment that is gone."""
        self._schema = schema
        self._fate_of = fate_of
        self._budget = budget
        self._columns: dict[str, ColumnCache] = {}
        packed = [field for field in schema.fields if field.packing]
        self._misfits = {one.name: Misfits(one, open_shard, budget.max_bytes // 16 // len(packed)) for one in packed}
        wide = [field for field in schema.fields if field.wide]
        narrow = [field for field in schema.fields if not field.wide and field.row_bytes]
        # Frame offsets and narrow values may each take half of the budget.
        for field in wide:
            offset_bytes = 4 * schema.segment_rows * len(wide)
            capacity = min(budget.max_bytes // 2 // offset_bytes, budget.max_maps // len(wide))
            self._columns[field.name] = WideColumn(field, open_shard, capacity, self._cell_count(field), self._charge)
        self._narrow_capacity = budget.max_bytes // 2 // max(sum(map(schema.segment_bytes, narrow)), 1)
        for field in narrow:
            self._columns[field.name] = NarrowColumn(field, open_shard, self._narrow_capacity, self._cell_count(field))
        by_step = [field for field in narrow if not field.per_segment]
        self._file = DecodedFile(schema, by_step, tree, open_shard, space) if by_step else None

    def _cell_count(self, field: Field) -> int:
        return field.row_count(self._schema.max_steps, self._schema.max_envs)

    def gather(
        self, table: SegmentTable, rows: np.ndarray, fields: list[Field], claim: Claim, is_a_glance: bool
    ) -> list[Column]:
        """Wide and packed fields come as they are stored. A per-segment field gives the value for each row's env."""
        places = self._locate(table, rows)
        try:
            found = {} if is_a_glance else self._from_file(table, places, fields, claim)
            return [Column(field, self._read(field, places, found.get(field.name), claim)) for field in fields]
        finally:
            self._charge()

    def _from_file(
        self, table: SegmentTable, places: _Places, fields: list[Field], claim: Claim
    ) -> dict[str, np.ndarray]:
        """Narrow fields, if the read is scattered over more segments than the cache holds."""
        if not self._file or places.reach <= max(self._narrow_capacity, 1):
            return {}
        spans = {field.name: self._file.spans[field] for field in fields if field in self._file.spans}
        if not spans or not self._file.is_worthwhile(len(places.segments), len(table)):
            return {}
        claim(2 * len(places.cells) * self._file.row_bytes)
        rows = self._file.read(table, places.segments, places.which, places.cells)
        return {} if rows is None else {name: np.ascontiguousarray(rows[:, span]) for name, span in spans.items()}

    def _charge(self, maps_to_come: int = 0) -> None:
        maps = maps_to_come + sum(column.maps for column in self._columns.values())
        self._budget.charge(self, sum(cache.nbytes for cache in self._caches()), maps)

    def _caches(self) -> list[ColumnCache | Misfits]:
        return [*self._columns.values(), *self._misfits.values()]

    def _read(self, field: Field, places: _Places, found: np.ndarray | None, claim: Claim) -> Rows:
        if not field.row_bytes or not len(places.cells):
            nothing = np.empty((len(places.cells), field.stored_row_bytes), np.uint8)
            return PackedRows(nothing, places.cells, NO_FRAMES) if field.packing else nothing
        cells = self._schema.steps_and_envs(places.cells)[1] if field.per_segment else places.cells
        asked = places.segments, places.which, cells
        rows = self._columns[field.name].read(*asked, claim) if found is None else found
        return PackedRows(rows, *self._misfits[field.name].read(*asked, claim)) if field.packing else rows

    def _locate(self, table: SegmentTable, rows: np.ndarray) -> _Places:
        segment_of_row, cells = self._schema.segments_and_cells(rows)
        segments, which = _distinct(segment_of_row)
        positions = find(table.ids, segments)
        if (positions == UNSET).any():
            first = np.argmax(positions[which] == UNSET)
            row, segment = rows[first], segment_of_row[first]
            if 0 <= segment < table.next_id:
                raise GoneError(f"row {row} was in segment {segment}, which {self._fate_of(int(segment))}")
            end = self._schema.row_ids(table.next_id)
            raise InvalidInputError(f"there is no row {row}; expected a row id from 0 to {end - 1}")
        if (table.steps[positions] * table.envs[positions] < self._schema.segment_rows).any():
            self._refuse_padding(table, rows, positions[which], cells)
        reach = int(positions[-1] - positions[0]) + 1 if len(positions) else 0
        return _Places(segments, which, cells, reach)

    def _refuse_padding(self, table: SegmentTable, rows: np.ndarray, positions: np.ndarray, cells: np.ndarray) -> None:
        """`positions` has the place of each row's segment in the table."""
        steps, envs = self._schema.steps_and_envs(cells)
        padding = (steps >= table.steps[positions]) | (envs >= table.envs[positions])
        if padding.any():
            first = np.argmax(padding)
            position = positions[first]
            raise InvalidInputError(
                f"row {rows[first]} is padding: it would be step {steps[first]} of env {envs[first]} in segment "
                f"{table.ids[position]}, which has {table.steps[position]} steps of {table.envs[position]} envs"
            )

    def forget(self, segments: list[int]) -> None:
        """Unmap removed shards, without which their disk space would stay in use."""
        for cache in self._caches():
            cache.forget(segments)
        if self._file:
            self._file.forget(segments)

    def close(self) -> None:
        self.clear()
        if self._file:
            self._file.clear()

    def clear(self) -> None:
        """Give back the memory."""
        self._budget.release(self)
        for cache in self._caches():
            cache.clear()


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse. Ids usually lie close together, and then marking them beats sorting."""
    if not len(values) or int(values.max()) - int(low := values.min()) > 16 * len(values):
        return np.unique(values, return_inverse=True)
    offsets = values - low
    present = np.flatnonzero(np.bincount(offsets))
    rank = np.empty(present[-1] + 1, np.int64)
    rank[present] = np.arange(len(present))
    return present + low, rank[offsets]
