"""Reading ahead: several requests in flight, decoding just in time, results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Request = TypeVar("Request")
Fetched = TypeVar("Fetched")
Decoded = TypeVar("Decoded")

IN_FLIGHT = 4
_REQUEST_BYTES = 2**24


def minibatches_a_request(minibatch_bytes: int) -> int:
    """Small minibatches travel together, since a round trip would cost more than their bytes."""
    return max(1, _REQUEST_BYTES // max(minibatch_bytes, 1))


def read_ahead(
    requests: Iterable[Request], fetch: Callable[[Request], Fetched], decode: Callable[[Fetched], Decoded]
) -> Generator[Decoded, None, None]:
    """Yield `decode(fetch(request))` for each request. An error is raised here, in its turn.

    Fetched data wait in compressed form. Only the result after the one in use is decoded, so memory holds two.
    """
    fetchers = ThreadPoolExecutor(IN_FLIGHT, thread_name_prefix="spillway-fetch")
    decoder = ThreadPoolExecutor(1, thread_name_prefix="spillway-decode")
    remaining = iter(requests)
    fetching: deque[Future[Fetched]] = deque()
    decoding: deque[Future[Decoded]] = deque()

    def start_next() -> None:
        fetching.extend(fetchers.submit(fetch, request) for request in islice(remaining, IN_FLIGHT - len(fetching)))
        if fetching:
            decoding.append(decoder.submit(lambda fetched: decode(fetched.result()), fetching.popleft()))

    try:
        start_next()
        while decoding:
            start_next()
            yield decoding.popleft().result()
    finally:
        for pool in (fetchers, decoder):
            pool.shutdown(wait=False, cancel_futures=True)
