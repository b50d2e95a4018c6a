"""Short leases that keep retention away from the segments of an epoch in progress."""

import threading
import time

import numpy as np

_MAX_HOLDS = 1024


class Holds:
    """Kept in memory only: after a restart, a reader's next request renews its hold."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._holds: dict[str, tuple[float, np.ndarray]] = {}

    def renew(self, holder: str, segments: np.ndarray) -> None:
        with self._lock:
            self._holds.pop(holder, None)
            self._holds[holder] = time.monotonic() + self._seconds, segments
            if len(self._holds) > _MAX_HOLDS:
                del self._holds[next(iter(self._holds))]

    def release(self, holder: str) -> None:
        with self._lock:
            self._holds.pop(holder, None)

    def covers(self, segments: np.ndarray) -> np.ndarray:
        now = time.monotonic()
        with self._lock:
            self._holds = {holder: hold for holder, hold in self._holds.items() if hold[0] > now}
            held = [ids for _, ids in self._holds.values()]
        return np.isin(segments, np.concatenate(held)) if held else np.zeros(len(segments), bool)
