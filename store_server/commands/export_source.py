"""The segments that an export reads, with retention held off meanwhile."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import numpy as np

from spillway.client.prefetch import read_ahead
from spillway.client.remote import RemoteDataset, Snapshot, StoredRows
from spillway.protocol.errors import TooLargeError
from spillway.protocol.message import Column
from spillway.protocol.schema import Field
from store_server.commands import export_format
from store_server.commands.connection import chosen_segments
from store_server.commands.export_format import Manifest, row_bounds
from store_server.commands.options import Export
from store_server.storage import zarr_metadata

_IN_FLIGHT = 2  # each may be as large as several chunks


@contextmanager
def held_segments(dataset: RemoteDataset, options: Export) -> Iterator["ExportSource"]:
    scope = {"iteration": options.iteration, "writer": options.writer, "segments": options.segments}
    snapshot = Snapshot.take(dataset, scope, uid := dataset.info()["uid"])
    try:
        # Later arrivals have higher ids. If one has taken a deleted segment's place here, the renewal fails.
        listed = islice(chosen_segments(dataset, options, uid), snapshot.segments)
        source = ExportSource(StoredRows(dataset, uid), snapshot, dataset.info(), listed)
        snapshot.renew()
        yield source
    finally:
        snapshot.release()


class ExportSource:
    def __init__(
        self, rows: StoredRows, snapshot: Snapshot, info: dict[str, Any], records: Iterator[dict[str, Any]]
    ) -> None:
        self._rows, self._snapshot = rows, snapshot
        self.records, writers = export_format.pack(records)
        fields = [Field.from_json(field) for field in info["fields"]]
        arrays = export_format.array_names(fields)
        self.manifest = Manifest(**info, format=zarr_metadata.format_of(fields), arrays=arrays, writers=writers)
        self.attrs = info["attrs"]

    def read(self, field: Field, stride: int) -> Iterator[tuple[int, np.ndarray]]:
        """A field's rows as the export has them, `stride` at a time: the first one's position, and their bytes."""
        bounds, schema = row_bounds(self.records, field.per_segment), self.manifest.dataset_schema()
        starts = range(0, bounds[-1], stride)

        def fetch(request: list[int]) -> list[list[Column]]:
            positions = np.arange(request[0], min(request[0] + stride, bounds[-1]))
            which = np.searchsorted(bounds, positions, side="right") - 1
            within_segment = positions - bounds[which]
            steps, envs = np.divmod(within_segment, self.records["envs"][which])
            return [self._fetch_within_limits(schema.row_ids(self.records["id"][which], steps, envs), field)]

        def decode(parts: list[Column]) -> np.ndarray:
            return np.concatenate([part.whole_rows() for part in parts])

        with closing(read_ahead(([start] for start in starts), fetch, decode, _IN_FLIGHT)) as pieces:
            for start, rows in zip(starts, pieces, strict=True):
                self._snapshot.keep_alive()
                yield start, rows

    def _fetch_within_limits(self, row_ids: np.ndarray, field: Field) -> list[Column]:
        """What is too large for this store comes in halves."""
        try:
            return self._rows.fetch(row_ids, [field.name])
        except TooLargeError:
            if len(row_ids) == 1:
                raise
        return [part for half in np.array_split(row_ids, 2) for part in self._fetch_within_limits(half, field)]
