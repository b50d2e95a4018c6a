"""Reading shuffled epochs ahead, many minibatches to a request."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from spillway.client.batches import Assembler, Batch
from spillway.client.decoding import Decoded, Staged
from spillway.client.leaves import is_sharding
from spillway.client.prefetch import in_runs, minibatches_a_piece, pieces_a_request, read_ahead
from spillway.client.remote import RemoteDataset, Snapshot
from spillway.client.row_ids import Source, marked
from spillway.protocol.schema import Field
from spillway.protocol.share import Share


@dataclass(frozen=True)
class _Piece:
    """Minibatches that are decoded in one go."""

    first: int
    rows: np.ndarray
    source: Source


@dataclass(frozen=True)
class Epochs:
    snapshot: Snapshot
    share: Share
    numbers: range
    indices: range
    """Those of each epoch's minibatches that are read."""
    query: dict[str, Any]
    """What all requests have in common."""
    fields: list[Field]
    compression_ratio: float
    device: Any
    assembler: Assembler
    ends_the_hold: bool = True

    def batches(self, first: int) -> Generator[Batch, None, None]:
        # Slicing a sharded piece into minibatches would move rows between the devices.
        a_piece = 1 if is_sharding(self.device) else minibatches_a_piece(self._minibatch_rows, self.fields, self.device)

        def fetch(request: list[tuple[int, int]]) -> list[tuple[_Piece, Staged]]:
            (epoch, index), count = request[0], min(len(request) * a_piece, self.indices.stop - request[0][1])
            reply = self.snapshot.minibatches(self.query | {"epoch": epoch, "index": index, "count": count})
            firsts = range(index, index + len(request) * a_piece + 1, a_piece)
            parts = (reply[span] for span in self._spans(firsts))
            return [
                (_Piece(first, part.rows, part.source), Staged(part.columns, self._placement(len(part.rows))))
                for first, part in zip(firsts, parts, strict=False)
            ]

        def decode(fetched: tuple[_Piece, Staged]) -> tuple[_Piece, Decoded]:
            return fetched[0], fetched[1].decode()

        try:
            with closing(read_ahead(self._requests(first, a_piece), fetch, decode, device=self.device)) as pieces:
                for piece, decoded in pieces:
                    decoded.check()
                    end = min(piece.first + a_piece, self.indices.stop)
                    for span in self._spans(range(piece.first, end + 1)):
                        self.snapshot.keep_alive()
                        values = decoded.values if a_piece == 1 else _sliced(decoded.values, span, self.device)
                        yield self.assembler.batch(self.fields, values, marked(piece.rows[span], piece.source))
        finally:
            self.release()

    def release(self) -> None:
        if self.ends_the_hold:
            self.snapshot.release()

    def _placement(self, rows: int) -> Any:
        """An epoch's last minibatch may not split evenly, and every device then gets all of it."""
        if not is_sharding(self.device):
            return self.device
        from spillway.client.shardings import part_count, replicated

        is_even = rows // (self.assembler.length or 1) % part_count(self.device) == 0
        return self.device if is_even else replicated(self.device)

    @property
    def _minibatch_rows(self) -> int:
        return self.share.size * (self.assembler.length or 1)

    def _requests(self, first: int, a_piece: int) -> Iterator[list[tuple[int, int]]]:
        """Each lists its pieces, by their epoch and their first minibatch."""
        a_request = pieces_a_request(a_piece * self._minibatch_rows, self.fields, self.compression_ratio)
        if not (an_epoch := len(self.indices)):
            return
        first_epoch, start = divmod(first, an_epoch)
        for epoch in self.numbers[first_epoch:]:
            for indices in in_runs(self.indices[start::a_piece], a_request):
                yield [(epoch, index) for index in indices]
            start = 0

    def _spans(self, indices: range) -> list[slice]:
        """From the start of each of these minibatches to that of the next, in rows from the first."""
        length, origin = self.assembler.length or 1, self.share.start(indices[0])
        return [slice(*pair) for pair in pairwise((self.share.start(index) - origin) * length for index in indices)]


@dataclass(frozen=True)
class EpochPlan:
    """What to read in each epoch, before its rows are fixed."""

    remote: RemoteDataset
    info: dict[str, Any]
    scope: dict[str, Any]
    query: dict[str, Any]
    fields: list[Field]
    device: Any
    assembler: Assembler

    def snapshot(self) -> Snapshot:
        return Snapshot.take(self.remote, self.scope, self.info["uid"])

    def share(self, snapshot: Snapshot) -> Share:
        entries = snapshot.rows // (self.assembler.length or 1)
        return Share(entries, self.query["size"], self.query["rank"], self.query["world_size"])

    def epochs(self, snapshot: Snapshot, numbers: range) -> Epochs:
        share, ratio = self.share(snapshot), self.info["compression_ratio"] or 1
        indices = range(share.minibatch_count)
        return Epochs(snapshot, share, numbers, indices, self.query, self.fields, ratio, self.device, self.assembler)


def _sliced(values: dict[str, Any], span: slice, device: Any) -> dict[str, Any]:
    if device is None:
        return {name: rows[span] for name, rows in values.items()}
    from spillway.client.devices import rows_from

    return rows_from(values, span.start, span.stop - span.start)
