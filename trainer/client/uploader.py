"""The background half of a writer: one thread compresses while another sends, in order."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from store_server.protocol.errors import SpillwayError
from store_server.protocol.message import Buffer

Encode = Callable[[], Sequence[Buffer]]
Send = Callable[[Sequence[Buffer]], dict[str, Any]]


class Uploader:
    """After a failure nothing more is sent, so what is stored is always a prefix of what was submitted.

    These are executor threads, so work that is still queued when the interpreter exits is finished first.
    """

    def __init__(self, max_pending_bytes: int) -> None:
        self._max_pending_bytes = max_pending_bytes
        self._encoder = ThreadPoolExecutor(1, thread_name_prefix="spillway-encode")
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="spillway-send")
        self._changed = threading.Condition()
        self._pending = 0
        self._pending_bytes = 0
        self._failure: BaseException | None = None

    def submit(self, raw_bytes: int, capture: Callable[[], Encode], send: Send) -> Future[dict[str, Any]]:
        """Wait for room, then `capture` on this thread. A segment over the bound goes once the queue is empty."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._failure or not self._pending or self._pending_bytes + raw_bytes <= self._max_pending_bytes
            )
            self.raise_failure()
            encoded = self._encoder.submit(self._encode, capture(), raw_bytes)
            self._pending += 1
            self._pending_bytes += raw_bytes
            return self._sender.submit(self._send, encoded, send)

    def _encode(self, encode: Encode, raw_bytes: int) -> Sequence[Buffer]:
        self.raise_failure()
        parts = encode()
        with self._changed:
            self._pending_bytes += sum(map(len, parts)) - raw_bytes
            self._changed.notify_all()
        return parts

    def _send(self, encoded: Future[Sequence[Buffer]], send: Send) -> dict[str, Any]:
        nbytes = 0
        try:
            parts = encoded.result()
            nbytes = sum(map(len, parts))
            self.raise_failure()
            return send(parts)
        except BaseException as error:
            self._failure = self._failure or error
            raise
        finally:
            with self._changed:
                self._pending -= 1
                self._pending_bytes -= nbytes
                self._changed.notify_all()

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or not self._pending)
        self.raise_failure()

    def stop(self) -> None:
        """Give up whatever has not been sent."""
        with self._changed:
            self._failure = self._failure or SpillwayError("the writer is closed")
            self._changed.notify_all()
        for pool in (self._encoder, self._sender):
            pool.shutdown(wait=False)
