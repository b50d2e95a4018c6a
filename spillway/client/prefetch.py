"""Reading ahead: several requests in flight, decoding just in time, results in order."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from itertools import islice
from typing import Any, Generic, TypeVar

from spillway.client.codecs import codec_of
from spillway.client.codecs.limits import rows_a_call
from spillway.client.processes import Threads
from spillway.protocol.message import Column
from spillway.protocol.schema import Field

Request = TypeVar("Request", bound=Sequence[object])
Fetched = TypeVar("Fetched")
Decoded = TypeVar("Decoded")

IN_FLIGHT = 4
_DECODERS = 2  # so that no core idles between the end of one piece and the start of the next
_DECODED_AT_ONCE = 2**24
_DECODED_AT_ONCE_ON_SHARED_CORES = 2**26  # whenever decoding takes a core, all of a CPU learner's threads stall
_RAW_BYTES_A_PIECE = 9 * 2**25  # just over a call to nvCOMP of Craftax rows
_WIRE_BYTES_A_REQUEST = 2**22
_RAW_BYTES_A_REQUEST = 2**28  # for data that compress extremely well, to stay far inside the store's limits
_LARGER_IF_PACKED = 5  # such rows are used up faster, and are never whole in the store
_ROWS_A_REQUEST = 2**16


def minibatches_a_piece(
    size: int, fields: Sequence[Field], device: Any, *, leave_packed: bool = False, shares_cores: bool = False
) -> int:
    """A piece is decoded in one go. Small minibatches share one, since a hand-over would cost more than they do."""
    nvcomp_room = None
    if codec_of(fields, device).name == "nvcomp":
        nvcomp_room = (device.memory_stats() or {}).get("bytes_limit", sys.maxsize)
    return max(1, rows_a_piece(fields, nvcomp_room, leave_packed, shares_cores) // size)


def rows_a_piece(fields: Sequence[Field], nvcomp_room: int | None, leave_packed: bool, shares_cores: bool) -> int:
    """`nvcomp_room` is the device's memory if nvCOMP decodes the rows, and else None.

    `shares_cores` says that the rows are for a learner that runs on the cores that decode them.
    """
    raw_bytes = max(1, sum(field.row_bytes for field in fields))
    decoded_bytes = max(1, sum(field.stored_row_bytes for field in fields)) if leave_packed else raw_bytes
    at_once = _DECODED_AT_ONCE_ON_SHARED_CORES if shares_cores else _DECODED_AT_ONCE
    wanted = max(at_once // decoded_bytes, rows_a_call(raw_bytes, nvcomp_room) if nvcomp_room else 0)
    return min(wanted, _RAW_BYTES_A_PIECE // raw_bytes, _ROWS_A_REQUEST)


def pieces_a_request(piece_rows: int, fields: Sequence[Field], compression_ratio: float) -> int:
    """Compressed pieces travel together, since a round trip would cost more than their bytes."""
    row_bytes = sum(field.row_bytes for field in fields)
    times = _LARGER_IF_PACKED if any(field.packing for field in fields) else 1
    raw_bytes = times * min(int(_WIRE_BYTES_A_REQUEST * compression_ratio), _RAW_BYTES_A_REQUEST)
    return max(1, min(raw_bytes // max(piece_rows * row_bytes, 1), _ROWS_A_REQUEST // piece_rows))


def in_runs(numbers: range, length: int, *, doubling: bool = False) -> Iterator[range]:
    """The first run is one piece long, so that the first result comes soon.

    `doubling` up to `length` suits an accelerator, which is done with one piece long before a full run has come. On
    the CPU, the extra requests cost more than they save.
    """
    start, size = 0, 1
    while start < len(numbers):
        yield numbers[start : start + size]
        start += size
        size = min(2 * size, length) if doubling else length


def split(columns: list[Column], rows: int) -> list[list[Column]]:
    """Consecutive runs of `rows` rows, without copying them."""
    return [[column[start : start + rows] for column in columns] for start in range(0, len(columns[0].rows), rows)]


class Pipeline(Generic[Request, Fetched, Decoded]):
    """Fetches and decodes on threads, and gives the pieces in the order of their requests.

    A request lists pieces, and `fetch` gives as many. Fetched pieces wait in compressed form, since only the next two
    are decoded. An error is raised in its turn. `device` is where the pieces go, or None for NumPy.
    """

    def __init__(
        self, fetch: Callable[[Request], Sequence[Fetched]], decode: Callable[[Fetched], Decoded], device: Any
    ) -> None:
        if device is not None:
            from spillway.client.devices import with_this_threads_dtypes

            fetch, decode = with_this_threads_dtypes(fetch), with_this_threads_dtypes(decode)
        self._fetch, self._decode = fetch, decode
        self._fetchers, self._decoders = Threads(IN_FLIGHT, "fetch"), Threads(_DECODERS, "decode")
        self._waiting: deque[tuple[Future[Sequence[Fetched]], deque[int]]] = deque()
        self._decoding: deque[Future[Decoded]] = deque()

    def __len__(self) -> int:
        """The pieces that have been asked for and not yet taken."""
        return len(self._decoding) + sum(len(pieces) for _, pieces in self._waiting)

    @property
    def open_requests(self) -> int:
        """Those with a piece that is not yet being decoded."""
        return len(self._waiting)

    def request(self, request: Request) -> None:
        self._waiting.append((self._fetchers.submit(self._fetch, request), deque(range(len(request)))))

    def start_decoding(self) -> None:
        while self._waiting and len(self._decoding) < _DECODERS:
            reply, pieces = self._waiting[0]
            self._decoding.append(self._decoders.submit(_decode_piece, self._decode, reply, pieces.popleft()))
            if not pieces:
                self._waiting.popleft()

    def take(self) -> Decoded:
        self.start_decoding()
        return self._decoding.popleft().result()

    def close(self) -> None:
        self._fetchers.stop()
        self._decoders.stop()
        self._waiting.clear()
        self._decoding.clear()


def _decode_piece(decode: Callable[[Fetched], Decoded], reply: Future[Sequence[Fetched]], index: int) -> Decoded:
    try:
        return decode(reply.result()[index])
    finally:
        del reply  # or its error and this frame would keep each other alive, and the reader's arrays with them


def read_ahead(
    requests: Iterable[Request],
    fetch: Callable[[Request], Sequence[Fetched]],
    decode: Callable[[Fetched], Decoded],
    in_flight: int = IN_FLIGHT,
    *,
    device: Any = None,
) -> Generator[Decoded, None, None]:
    """Yield each piece of each request, decoded, and keep the pipeline full meanwhile."""
    requests = iter(requests)
    with closing(Pipeline(fetch, decode, device)) as pipeline:
        while True:
            for request in islice(requests, in_flight - pipeline.open_requests):
                pipeline.request(request)
            if not pipeline:
                return
            yield pipeline.take()
