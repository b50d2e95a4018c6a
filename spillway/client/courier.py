"""Getting one segment after another into one dataset, however long a ratio or a quota holds them back."""

import logging
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from spillway.client.processes import has_crashed
from spillway.client.remote import RemoteDataset
from spillway.client.transport import FIRST_PAUSE, LONGEST_PAUSE
from spillway.protocol.errors import NotFoundError, NotReadyError, SpillwayError, StoreFullError
from spillway.protocol.message import Buffer

log = logging.getLogger("spillway")

_HELD_SECONDS_IN_A_HURRY = 0.9  # a ratio that is only pacing the writer lets it through sooner


class Courier:
    """`uid` is the dataset that the segments are for. If there was none yet, it is the one that gets the first."""

    def __init__(self, remote: RemoteDataset, uid: str | None, timeout: float | None) -> None:
        self.uid = uid
        self.is_in_a_hurry = False  # the program is on its way out with an error, which a hold must not delay
        self.stopped = threading.Event()
        self._remote, self._timeout = remote, timeout
        self._has_warned = False

    def deliver(self, origin: dict[str, Any], key: str, parts: Sequence[Buffer]) -> dict[str, Any]:
        """The segment's record."""
        began, hold = time.monotonic(), ""
        keep_as = uuid.uuid4().hex  # not the key, which another writer may be using for other data

        def attempt(wait: float) -> dict[str, Any]:
            nonlocal hold
            if hold and self._is_hurried() and time.monotonic() - began > _HELD_SECONDS_IN_A_HURRY:
                raise SpillwayError(f"the program is ending with an error, and did not wait while {hold}")
            query = origin | {"timeout": wait, "dataset_uid": self.uid, "keep_as": keep_as}
            try:
                with suppress(NotFoundError):  # the store has let the body go
                    if hold:
                        return self._remote.append(None, query, key, self.stopped)[0]
                return self._remote.append(parts, query, key, self.stopped)[0]
            except (NotReadyError, StoreFullError) as error:
                hold = str(error)
                raise

        pause, full_since = FIRST_PAUSE, None
        while True:
            try:
                return self._noted(self._remote.transport.waiting(attempt, self._timeout))
            except StoreFullError:
                full_since = full_since or time.monotonic()
                if time.monotonic() - full_since >= self._remote.transport.timeout:
                    raise
            self.stopped.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _is_hurried(self) -> bool:
        return self.is_in_a_hurry or has_crashed()

    def _noted(self, record: dict[str, Any]) -> dict[str, Any]:
        self.uid = record["dataset_uid"]
        if (warning := record.pop("warning", None)) and not self._has_warned:
            self._has_warned = True
            log.warning("In dataset %r, %s.", self._remote.name, warning)
        return record
