"""The background half of a writer: one thread compresses while another sends, in order."""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from spillway.client.processes import Threads, is_exiting
from spillway.protocol.errors import SpillwayError, detached
from spillway.protocol.message import Buffer

Result = TypeVar("Result")
Encode = Callable[[], Sequence[Buffer]]
Send = Callable[[Sequence[Buffer]], dict[str, Any]]
Encoded = Future[Sequence[Buffer] | BaseException]
Sent = Future[dict[str, Any] | BaseException]


class Uploader:
    """After a failure nothing more is sent, so what is stored is always a prefix of what was submitted.

    The sending thread runs only while there is work and is no daemon, so the interpreter waits for it at its exit.
    A failure is kept and raised only as a detached copy, so that it holds on to no segment.
    """

    def __init__(self, max_pending_bytes: int) -> None:
        self._max_pending_bytes = max_pending_bytes
        self._encoder = Threads(1, "encode")
        self._changed = threading.Condition()
        self._pending: deque[tuple[Encoded, Send, Sent]] = deque()
        self._pending_bytes = 0
        self._not_encoded = 0
        self._failure: BaseException | None = None
        self.has_raised = False

    def submit(self, raw_bytes: int, capture: Callable[[], Encode], send: Send) -> Sent:
        """Wait for room, then `capture` on this thread. A segment over the bound goes once the queue is empty."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._failure or not self._pending or self._pending_bytes + raw_bytes <= self._max_pending_bytes
            )
            self.raise_failure()
            encoded, sent = self._encoder.submit(self._encode, capture(), raw_bytes), Sent()
            self._pending.append((encoded, send, sent))
            self._not_encoded += 1
            self._pending_bytes += raw_bytes
            if len(self._pending) > 1:  # whoever is sending takes this one too
                return sent
            if not is_exiting():
                threading.Thread(target=self._send_all, name="spillway-send", daemon=False).start()
                return sent
        self._send_all()  # without the lock, which the encoder needs if it got the segment just before the exit began
        return sent

    def _encode(self, encode: Encode, raw_bytes: int) -> Sequence[Buffer] | BaseException:
        """A failure here takes its turn in `_send_next`, so that the segments before it are still stored."""
        result = _attempt(encode) if self._failure is None else self._failure
        with self._changed:
            self._not_encoded -= 1
            self._pending_bytes += _size(result) - raw_bytes
            self._changed.notify_all()
        return result

    def _send_all(self) -> None:
        while self._send_next():
            pass

    def _send_next(self) -> bool:
        """Whether there is another."""
        encoded, send, sent = self._pending[0]
        parts = _attempt(lambda: encoded.result())  # it is cancelled only after a failure
        result: dict[str, Any] | BaseException
        if isinstance(parts, BaseException):
            result = self._failure or parts
        else:
            result = self._failure or _attempt(partial(send, parts))
        with self._changed:
            if isinstance(result, BaseException):
                self._failure = self._failure or result
            sent.set_result(result)
            self._pending.popleft()
            self._pending_bytes -= _size(parts)
            self._changed.notify_all()
            return bool(self._pending)

    def record_of(self, sent: Sent) -> dict[str, Any]:
        """Wait for a segment's record, or raise why it is not stored."""
        if isinstance(result := sent.result(), BaseException):
            self.has_raised = True
            raise detached(result)
        return result

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def raise_failure(self) -> None:
        if self._failure:
            self.has_raised = True
            raise detached(self._failure)

    def await_encoding(self) -> None:
        """Wait until the arrays of all segments so far are no longer needed."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure or not self._not_encoded)

    def await_sending(self, timeout: float | None = None) -> bool:
        """Wait until no request is on its way or still to come. False if the time ran out."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._pending, timeout)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or not self._pending)
        self.raise_failure()

    def stop(self) -> None:
        """Give up whatever has not been sent."""
        with self._changed:
            self._failure = self._failure or SpillwayError("the writer is closed")
            self._changed.notify_all()
        self._encoder.stop()


def _attempt(work: Callable[[], Result]) -> Result | BaseException:
    try:
        return work()
    except BaseException as error:
        failure = detached(error)
        if not isinstance(error, SpillwayError):  # nobody foresaw it, so where it happened matters
            failure.add_note("".join(traceback.format_exception(error)))
        return failure


def _size(encoded: Sequence[Buffer] | BaseException) -> int:
    return 0 if isinstance(encoded, BaseException) else sum(map(len, encoded))
