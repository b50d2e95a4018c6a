"""Reading ahead: several requests in flight, decoding just in time, results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from store_server.protocol.message import Column

Request = TypeVar("Request", bound=Sequence[object])
Fetched = TypeVar("Fetched")
Decoded = TypeVar("Decoded")

IN_FLIGHT = 4
_DECODERS = 2  # so that no core idles between the end of one piece and the start of the next
_DECODED_AT_ONCE = 2**24
_WIRE_BYTES_A_REQUEST = 2**22
_RAW_BYTES_A_REQUEST = 2**28  # for data that compress extremely well, to stay far inside the store's limits
_ROWS_A_REQUEST = 2**16


def minibatches_a_piece(size: int, row_bytes: int) -> int:
    """A piece is decoded in one go. Small minibatches share one, since a hand-over would cost more than they do."""
    return max(1, min(_DECODED_AT_ONCE // max(size * row_bytes, 1), _ROWS_A_REQUEST // size))


def pieces_a_request(piece_rows: int, row_bytes: int, compression_ratio: float) -> int:
    """Compressed pieces travel together, since a round trip would cost more than their bytes."""
    raw_bytes = min(int(_WIRE_BYTES_A_REQUEST * compression_ratio), _RAW_BYTES_A_REQUEST)
    return max(1, min(raw_bytes // max(piece_rows * row_bytes, 1), _ROWS_A_REQUEST // piece_rows))


def in_runs(numbers: range, length: int) -> Iterator[range]:
    """The first run is one piece long, so that the first result comes soon."""
    yield numbers[:1]
    yield from (numbers[start : start + length] for start in range(1, len(numbers), length))


def split(columns: list[Column], rows: int) -> list[list[Column]]:
    """Consecutive runs of `rows` rows, without copying them."""
    starts = range(0, len(columns[0].rows), rows)
    return [[Column(column.field, column.rows[start : start + rows]) for column in columns] for start in starts]


def read_ahead(
    requests: Iterable[Request], fetch: Callable[[Request], Sequence[Fetched]], decode: Callable[[Fetched], Decoded]
) -> Generator[Decoded, None, None]:
    """Yield each piece decoded. A request lists pieces, and `fetch` gives as many. An error is raised in its turn.

    Fetched pieces wait in compressed form. Only the one after the one in use is decoded ahead.
    """
    fetchers = ThreadPoolExecutor(IN_FLIGHT, thread_name_prefix="spillway-fetch")
    decoder = ThreadPoolExecutor(_DECODERS, thread_name_prefix="spillway-decode")

    def decode_piece(reply: Future[Sequence[Fetched]], index: int) -> Decoded:
        return decode(reply.result()[index])

    def started() -> Iterator[Future[Decoded]]:
        sent = ((len(request), fetchers.submit(fetch, request)) for request in requests)
        for count, reply in _ahead(sent, IN_FLIGHT - 1):
            for index in range(count):
                yield decoder.submit(decode_piece, reply, index)

    try:
        yield from map(Future.result, _ahead(started(), 1))
    finally:
        for pool in (fetchers, decoder):
            pool.shutdown(wait=False, cancel_futures=True)


def _ahead(items: Iterator[Fetched], count: int) -> Iterator[Fetched]:
    """The same items, drawn `count` early."""
    drawn = deque(islice(items, count))
    while True:
        drawn.extend(islice(items, 1))
        if not drawn:
            return
        yield drawn.popleft()
