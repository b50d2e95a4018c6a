"""Cutting segments into whole sequences of consecutive steps."""

import numpy as np

from store_server.episodes.index import Episodes
from store_server.storage.continuation import TimeAxis


class Sequences:
    """Each stretch of time is cut every `length` steps from its start. They are numbered by stretch, time and env.

    A stretch starts at one of `times` on the axis, lasts `steps`, and has `widths` envs from one of `first_envs` on.
    """

    def __init__(
        self,
        axis: TimeAxis,
        length: int,
        times: np.ndarray,
        steps: np.ndarray,
        first_envs: np.ndarray,
        widths: np.ndarray,
    ) -> None:
        self._axis, self._length = axis, length
        self._times, self._first_envs, self._widths = times, first_envs, widths
        self._bounds = np.concatenate([[0], np.cumsum(steps // length * widths)])
        self.count = int(self._bounds[-1])
        self.longest_stretch = int(steps[widths > 0].max(initial=0))

    @classmethod
    def of_chains(cls, axis: TimeAxis, length: int, first_env: int, widths: np.ndarray) -> "Sequences":
        """`widths` says how many envs of each of the table's segments take part."""
        times, widths = axis.times[axis.chain_ranks], widths[axis.order[axis.chain_ranks]]
        return cls(axis, length, times, np.diff(times, append=axis.times[-1]), np.full(len(times), first_env), widths)

    @classmethod
    def of_episodes(cls, episodes: Episodes, length: int, envs: range) -> "Sequences":
        takes_part = (episodes.envs >= envs.start) & (episodes.envs < envs.stop)
        return cls(episodes.axis, length, episodes.times, episodes.lengths, episodes.envs, takes_part.astype(np.int64))

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """`[len(numbers), length]` row ids."""
        stretch = np.searchsorted(self._bounds, numbers, side="right") - 1
        within_stretch = numbers - self._bounds[stretch]
        cuts, envs = np.divmod(within_stretch, self._widths[stretch])
        times = (self._times[stretch] + cuts * self._length)[:, None] + np.arange(self._length)
        return self._axis.rows(times, (self._first_envs[stretch] + envs)[:, None])
