"""The chance of each window of one length, under one exponent. A single row is a window of length 1."""

import numpy as np

from spillway.protocol.schema import Schema
from store_server.sampling.episode_ends import EpisodeEnds
from store_server.sampling.sum_tree import SumTree
from store_server.sampling.timeline import Timeline, spans
from store_server.storage.segment_table import UNSET


class Distribution:
    """Uniform, with a leaf for each segment, or given `priorities` or `ends`, with a leaf for each row.

    Rows are time-major, so those of a segment that begin a whole window are its first so many.
    """

    def __init__(
        self, timeline: Timeline, length: int, exponent: float, priorities: np.ndarray | None, ends: EpisodeEnds | None
    ) -> None:
        """With `ends`, a window that leaves its episode has no chance."""
        self._timeline, self._length, self._exponent, self._priorities = timeline, length, exponent, priorities
        self.ends, self._is_by_row = ends, priorities is not None or ends is not None
        self._tree = SumTree(timeline.place_capacity if self._is_by_row else timeline.slot_capacity)
        self._rows, self._windows = np.zeros((2, timeline.slot_capacity), np.int64)
        self._min_iteration = UNSET
        self.stale = set(np.flatnonzero(timeline.is_live).tolist())
        self.rows = self.windows = 0

    @property
    def is_empty(self) -> bool:
        return not self._tree.total

    def refresh(self, min_iteration: int) -> None:
        """Catch up with the stale slots, and with those that a change of `min_iteration` lets in or shuts out."""
        timeline = self._timeline
        self.stale.update(timeline.with_iterations(*sorted((self._min_iteration, min_iteration))))
        self._min_iteration = min_iteration
        if not self.stale:
            return
        if self.ends:
            self.ends.catch_up()
        changed = np.fromiter(self.stale, np.int64, len(self.stale))
        is_all = timeline.is_live[changed].sum() == len(timeline.segments)
        for slots, counts in timeline.in_groups(timeline.leading_to(changed, 1 if is_all else self._length)):
            rows, windows = counts * self._accepts(slots), self._starting_steps(slots) * timeline.envs[slots]
            self.rows += int((rows - self._rows[slots]).sum())
            self.windows += int((windows - self._windows[slots]).sum())
            before = self._windows[slots]
            self._rows[slots], self._windows[slots] = rows, windows
            if not self._is_by_row:
                self._tree.set(slots, windows)
            else:
                first = np.minimum(windows, before)
                if self.ends:  # a resume may have put other flags after the windows that leave the segment
                    staying = counts - (self._length - 1) * timeline.envs[slots]
                    first = np.minimum(first, staying.clip(min=0))
                differing = np.maximum(windows, before) - first
                places = spans(timeline.first_places[slots] + first, differing)
                self._weigh(slots.repeat(differing), places)
        self.stale.clear()

    def reweigh(self, slots: np.ndarray, places: np.ndarray) -> None:
        """After a change of these rows' priorities."""
        if self._priorities is not None:
            self._weigh(slots, places)

    def _weigh(self, slots: np.ndarray, places: np.ndarray) -> None:
        weights = (places - self._timeline.first_places[slots] < self._windows[slots]).astype(np.float64)
        if self.ends:
            weights *= self.ends.stays_within(slots, places, self._length)
        if self._priorities is not None:
            weights *= self._priorities[places].astype(np.float64) ** self._exponent
        self._tree.set(places, weights)

    def _accepts(self, slots: np.ndarray) -> np.ndarray:
        timeline = self._timeline
        return (slots != UNSET) & timeline.is_live[slots] & (timeline.iterations[slots] >= self._min_iteration)

    def _starting_steps(self, slots: np.ndarray) -> np.ndarray:
        """How many of each segment's steps begin a whole window."""
        steps, is_accepted = self._timeline.steps[slots], self._accepts(slots)
        lacking = np.full(len(slots), self._length - 1)
        unfinished, reached = np.flatnonzero(is_accepted & (lacking > 0)), slots.copy()
        while len(unfinished):
            reached[unfinished] = self._timeline.following[reached[unfinished]]
            unfinished = unfinished[self._accepts(reached[unfinished])]
            lacking[unfinished] -= self._timeline.steps[reached[unfinished]]
            unfinished = unfinished[lacking[unfinished] > 0]
        return (steps - lacking.clip(0, steps)) * is_accepted

    def draw(self, fractions: np.ndarray, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
        """`[count, length]` row ids, and numbers in proportion to the windows' chances."""
        timeline = self._timeline
        leaves, remainders = self._tree.find(fractions)
        if not self._is_by_row:
            slots, cells, chances = leaves, remainders.astype(np.int64), np.ones(len(leaves))
        else:
            slots = np.searchsorted(timeline.first_places, leaves, side="right") - 1
            cells, chances = leaves - timeline.first_places[slots], self._tree.weights[leaves]
        steps, envs = np.divmod(cells, timeline.envs[slots])
        if self._length == 1:
            return schema.row_ids(timeline.ids[slots], steps, envs)[:, None], chances
        firsts, counts, left = [], [], np.full(len(slots), self._length)
        while left.any():  # a turn for each segment that a window touches
            firsts.append(schema.row_ids(timeline.ids[slots], steps, envs))
            counts.append(np.minimum(timeline.steps[slots] - steps, left))
            left = left - counts[-1]
            slots, steps = np.where(left, timeline.following[slots], slots), np.zeros_like(steps)
        rows = spans(np.stack(firsts, axis=1).ravel(), np.stack(counts, axis=1).ravel(), schema.cells(1, 0))
        return rows.reshape(-1, self._length), chances
