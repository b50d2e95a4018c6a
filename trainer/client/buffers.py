"""Large host buffers that are used again once nothing refers to them.

The kernel has to fault in and clear fresh memory, which costs up to half as much as decoding into it.
"""

import weakref
from collections import deque

import numpy as np

_ALIGNMENT = 64  # what JAX on the CPU needs to take the memory as it is, without a copy
_SMALLEST_REUSED = 2**20
_MAX_IDLE_BUFFERS = 4
_LARGEST_REUSED = 2**29

# Only atomic operations touch this, because a buffer can come back in any thread, in the middle of anything.
_idle: deque[np.ndarray] = deque(maxlen=_MAX_IDLE_BUFFERS)


class _Loan:
    """The base of the array that is handed out. Every view of it, and any JAX array on it, keeps this alive."""

    def __init__(self, memory: np.ndarray) -> None:
        self.__array_interface__ = memory.__array_interface__
        self._memory = memory


def empty_rows(count: int, row_bytes: int) -> np.ndarray:
    """Uninitialised `[count, row_bytes]` bytes, which are the caller's for as long as it keeps them."""
    nbytes = count * row_bytes
    if not _SMALLEST_REUSED <= nbytes <= _LARGEST_REUSED:
        return _allocate(nbytes).reshape(count, row_bytes)
    memory = _take_idle(nbytes)
    loan = _Loan(memory)
    weakref.finalize(loan, _idle.append, memory).atexit = False
    return np.asarray(loan).reshape(count, row_bytes)


def _take_idle(nbytes: int) -> np.ndarray:
    for _ in range(len(_idle)):
        try:
            memory = _idle.pop()
        except IndexError:
            break
        if len(memory) == nbytes:
            return memory
        _idle.appendleft(memory)
    return _allocate(nbytes)


def _allocate(nbytes: int) -> np.ndarray:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes]
