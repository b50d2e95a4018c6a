"""Reading shuffled epochs ahead, many minibatches to a request."""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain, pairwise

from store_server.protocol.message import Column
from store_server.protocol.share import Share
from trainer.client.batches import Batch
from trainer.client.prefetch import in_runs, minibatches_a_piece, pieces_a_request, read_ahead


def read_epochs(
    share: Share,
    epochs: int,
    length: int,
    row_bytes: int,
    compression_ratio: float,
    ask: Callable[[dict[str, int]], list[Column]],
    assemble: Callable[[list[Column]], Batch],
) -> Iterator[Batch]:
    """`length` is the number of rows in each of the share's entries."""
    a_piece = minibatches_a_piece(share.size * length, row_bytes)
    a_request = pieces_a_request(a_piece * share.size * length, row_bytes, compression_ratio)
    pieces = range(0, share.minibatch_count, a_piece)
    requests = ([(epoch, index) for index in run] for epoch in range(epochs) for run in in_runs(pieces, a_request))

    def cut(columns: list[Column], indices: range) -> list[list[Column]]:
        """From the start of each of these minibatches to that of the next, without copying."""
        bounds = [(share.start(index) - share.start(indices[0])) * length for index in indices]
        return [[Column(one.field, one.rows[start:stop]) for one in columns] for start, stop in pairwise(bounds)]

    def fetch(request: list[tuple[int, int]]) -> list[tuple[int, list[Column]]]:
        (epoch, index), count = request[0], len(request) * a_piece
        indices = range(index, index + count + 1, a_piece)
        return list(zip(indices, cut(ask({"epoch": epoch, "index": index, "count": count}), indices), strict=False))

    def decode(piece: tuple[int, list[Column]]) -> list[Batch]:
        index, columns = piece
        return list(map(assemble, cut(columns, range(index, min(index + a_piece, share.minibatch_count) + 1))))

    with closing(read_ahead(filter(None, requests), fetch, decode)) as decoded:
        yield from chain.from_iterable(decoded)
