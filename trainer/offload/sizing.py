"""Default sizes for the pieces of a rollout."""

import math
from typing import Any

import jax

_LEAST_SEGMENT_BYTES = 2**23  # a smaller segment costs more to sync than to compress
_MOST_SEGMENT_BYTES = 2**28
_SEGMENTS_A_ROLLOUT = 4  # enough that most of the uploading hides behind stepping


def tree_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def largest_divisor(number: int, at_most: int) -> int:
    """Pieces of one size need one compilation."""
    return next(divisor for divisor in range(max(1, min(at_most, number)), 0, -1) if number % divisor == 0)


def default_segment_steps(length: int, step_bytes: int) -> int:
    wanted = min(max(length * step_bytes // _SEGMENTS_A_ROLLOUT, _LEAST_SEGMENT_BYTES), _MOST_SEGMENT_BYTES)
    steps = max(1, min(length, wanted // max(step_bytes, 1)))
    even = largest_divisor(length, steps)
    return even if 2 * even >= steps else steps
