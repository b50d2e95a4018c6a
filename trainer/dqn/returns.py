"""n-step returns from windows of `n + 1` consecutive steps."""

from typing import NamedTuple

import numpy as np


class Returns(NamedTuple):
    """A window's target is `reward + discount * value(the observation at step `steps`)`."""

    reward: np.ndarray
    discount: np.ndarray
    steps: np.ndarray


def n_step_returns(reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, discount: float) -> Returns:
    """From `[windows, n + 1]` arrays.

    Each observation is stored once, so a truncated episode's final one is not there. Such a window stops one step
    earlier, at the last observation that the episode has. If that leaves no steps, it has nothing to teach.
    """
    n = reward.shape[1] - 1
    ended = (terminated | truncated)[:, :n]
    first_end = np.where(ended.any(1), ended.argmax(1), n)
    terminates = (first_end < n) & terminated[np.arange(len(reward)), first_end]
    steps = first_end + terminates
    weights = np.where(np.arange(n) < steps[:, None], discount ** np.arange(n), 0)
    later = np.where(terminates, 0, discount**steps)
    return Returns(
        (weights * reward[:, :n]).sum(1).astype(np.float32), later.astype(np.float32), steps.astype(np.int32)
    )
