"""Reading ahead across epochs, for a rollout so small that an epoch asks for all of it at once.

The next epoch's order is not known until it begins, but its rows are. So they are read in time order meanwhile, and
shuffled on the host.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from spillway.offload.tickets.ledger import Entry
from spillway.offload.tickets.wire import Fetched


@dataclass
class _Progress:
    """Of the epochs over one rollout."""

    token: int
    later_epochs: Iterator[Future[Fetched]]
    """Each step starts to get one more epoch's rows ready."""
    begun: int = 0
    next_rows: Future[Fetched] | None = None


class SmallRollouts:
    """For one field at one place in a program. `read_in_order` gives a rollout's rows for a number of epochs."""

    def __init__(self, read_in_order: Callable[[Entry, int], Iterator[Future[Fetched]]]) -> None:
        self._read_in_order = read_in_order
        self._progress: dict[int, _Progress] = {}  # by shard

    def epoch(self, entry: Entry, order: np.ndarray, read_now: Callable[[], Fetched]) -> Fetched:
        """The rollout's rows in this order. `read_now` gives the same, for when they have not been read ahead."""
        progress = self._progress.pop(entry.shard, None)  # taken out, so that a failure is forgotten
        if progress is None or progress.token != entry.token:
            # As many as the rollout before had, so that nothing is read for an epoch that never comes.
            expected = progress.begun if progress else 1
            progress = _Progress(entry.token, self._read_in_order(entry, expected - 1))
        in_time_order = progress.next_rows.result() if progress.next_rows else None
        progress.next_rows = next(progress.later_epochs, None)  # now, since an epoch can take less time than a read
        rows = in_time_order.shuffled(order) if in_time_order else read_now()
        progress.begun += 1
        self._progress[entry.shard] = progress
        return rows


def is_an_epoch(entry: Entry, positions: np.ndarray) -> bool:
    """Whether they are each of its rows once."""
    return len(positions) == entry.rows and bool(np.bincount(positions, minlength=entry.rows).all())
