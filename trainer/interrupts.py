"""JAX can swallow a KeyboardInterrupt that comes while it traces, and a run would then go on."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_received: list[int] = []


def _interrupt(number: int, _frame: object) -> None:
    _received.append(number)
    raise KeyboardInterrupt


@contextmanager
def remembering_interrupts() -> Iterator[None]:
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler  # a background job ignores the signal
    if not is_usual or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _received.clear()


def raise_swallowed_interrupt() -> None:
    """For a long loop to call on each turn."""
    if _received:
        raise KeyboardInterrupt
