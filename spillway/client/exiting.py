"""The end of a process that has not closed its stores. If segments are lost, its status must not be 0."""

import atexit
import ctypes
import multiprocessing.util
import os
import sys
from typing import Protocol

from spillway.client.processes import PerProcess, has_crashed

_AFTER_ALL_OTHERS = -(2**30)  # such as the flushing of the worker's queues


class Unclosed(Protocol):
    def close_unattended(self, has_crashed: bool) -> list[str]: ...


def is_failure(error: BaseException | None) -> bool:
    """`sys.exit(0)` and the closing of a generator are exceptions too, but they are orderly ends."""
    return bool(error.code) if isinstance(error, SystemExit) else not isinstance(error, GeneratorExit | None)


def _start_watching() -> dict[Unclosed, None]:
    if multiprocessing.parent_process():  # a forked worker ends without running what `atexit` has
        multiprocessing.util.Finalize(None, _end_a_worker, exitpriority=_AFTER_ALL_OTHERS)
    else:
        atexit.register(_end_a_script)
    return {}


_watched = PerProcess(_start_watching)


def watch(unclosed: Unclosed) -> None:
    _watched.get()[unclosed] = None


def unwatch(unclosed: Unclosed) -> None:
    _watched.get().pop(unclosed, None)


def _has_lost_segments(crashed: bool) -> bool:
    complaints = [one for unclosed in reversed(list(_watched.get())) for one in unclosed.close_unattended(crashed)]
    for complaint in complaints:
        print(f"spillway: {complaint}", file=sys.stderr, flush=True)
    return bool(complaints)


def _end_a_script() -> None:
    if _has_lost_segments(has_crashed()):
        # Python ignores an exit from here, and `os._exit` would skip other handlers and leave files unflushed.
        # So the C library is told to call `_exit(1)` once Python has finished.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _end_a_worker() -> None:
    crashed = has_crashed() or is_failure(sys.exception())  # Python 3.11 comes here before its exit begins
    if _has_lost_segments(crashed) and not crashed:  # a crash has its own status, and may have a traceback to print
        sys.stdout.flush()
        os._exit(1)
