"""Bytes appended and read in each of the last seconds."""

import time
from collections import deque

WINDOW_SECONDS = 120


class Traffic:
    """Only the event loop uses it, so it needs no lock."""

    def __init__(self) -> None:
        self._seconds: deque[tuple[int, int]] = deque(maxlen=WINDOW_SECONDS + 1)

    def add(self, nbytes: int) -> None:
        now = int(time.monotonic())
        earlier = self._seconds.pop()[1] if self._seconds and self._seconds[-1][0] == now else 0
        self._seconds.append((now, earlier + nbytes))

    def by_second(self) -> list[int]:
        """Oldest first, without the second that is still going."""
        now, known = int(time.monotonic()), dict(self._seconds)
        return [known.get(second, 0) for second in range(now - WINDOW_SECONDS, now)]
