"""What must not be shared with another process: sockets, locks and threads."""

import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_this_process = object()


def this_process() -> object:
    """A mark that differs in a forked child and in an unpickled copy. Unlike a process id, it never comes again."""
    return _this_process


def _become_the_child() -> None:
    global _this_process
    _this_process = object()


os.register_at_fork(after_in_child=_become_the_child)

_is_exiting = _has_crashed = False
_at_exit: list[Callable[[], None]] = []


def is_exiting() -> bool:
    """From then on thread pools take no work, and early releases of Python 3.12 start no thread."""
    return _is_exiting


def has_crashed() -> bool:
    """Whether the process is exiting because of an exception, which may be Ctrl-C."""
    return _has_crashed


def at_exit(finish: Callable[[], None]) -> None:
    """Unlike with `atexit`, other threads and an embedded store are still there when this is called."""
    _at_exit.append(finish)


def _begin_exiting() -> None:
    global _is_exiting, _has_crashed
    _is_exiting, _has_crashed = True, _is_ending_with_an_error()
    for finish in _at_exit:
        finish()


def _is_ending_with_an_error() -> bool:
    # A `multiprocessing` worker has caught its exception by now. Only a variable of that frame still tells of it.
    runs_a_worker = BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]  # noqa: SLF001
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is runs_a_worker:
            return bool(frame.f_locals.get("exitcode"))
    return hasattr(sys, "last_value")


# Only this hook runs before the standard library shuts its thread pools down.
threading._register_atexit(_begin_exiting)  # type: ignore[attr-defined]  # noqa: SLF001


class PerProcess(Generic[Value]):
    """A value that each process makes for itself at its first use.

    A forked child never touches its parent's, whose locks may be held by threads that the child does not have.
    """

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._values: dict[object, Value] = {}

    def get(self) -> Value:
        if _this_process not in self._values:
            self._values.setdefault(_this_process, self._make())  # if two threads make one, both get the first
        return self._values[_this_process]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)


class Threads:
    """A pool of threads that also works in a forked child. While the process exits, the caller does the work."""

    def __init__(self, count: int, name: str) -> None:
        self._executor = PerProcess(partial(ThreadPoolExecutor, count, f"spillway-{name}"))

    def submit(self, work: Callable[..., Value], *arguments: Any) -> Future[Value]:
        if not _is_exiting:
            try:
                return self._executor.get().submit(work, *arguments)
            except RuntimeError as error:  # the exit may have begun since the check
                if "new futures after interpreter shutdown" not in str(error):
                    raise
        done: Future[Value] = Future()
        done.set_result(work(*arguments))
        return done

    def stop(self) -> None:
        """Work that has not started is cancelled, and the rest is not waited for."""
        if not sys.is_finalizing():  # by then the threads have ended, and the pool's module may be half cleared
            self._executor.get().shutdown(wait=False, cancel_futures=True)
