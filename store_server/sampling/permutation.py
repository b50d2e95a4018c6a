"""Seeded draws, and a seeded shuffle whose slices cost their own length, however many rows there are.

The order for a seed is part of the API, so it uses no library's generator. docs/rest.md defines it.
"""

import math

import numpy as np

from spillway.protocol.arithmetic import divided

_ROUNDS = 12
_SMALLEST_SIDE = 4  # a smaller square has too few round functions to shuffle evenly
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(values: np.ndarray) -> np.ndarray:
    """One step of SplitMix64 from each state, in arithmetic modulo 2**64."""
    values = values + _GOLDEN
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _key(seed: int, epoch: int) -> np.ndarray:
    return _mix(_mix(np.array([seed], np.uint64)) ^ np.uint64(epoch))


def fractions(count: int, seed: int, index: int) -> np.ndarray:
    """Independent and uniform in [0, 1): the SplitMix64 stream from this seed's and index's key."""
    return (_mix(_key(seed, index) + np.arange(count, dtype=np.uint64) * _GOLDEN) >> np.uint64(11)) * 2.0**-53


def shuffled(count: int, seed: int, epoch: int, start: int, stop: int, step: int = 1) -> np.ndarray:
    """Entries `start:stop:step` of a permutation of `range(count)`.

    A Feistel network permutes a square of at least `count` cells. A result past `count` goes through it again.
    """
    side = max(math.isqrt(count - 1) + 1, _SMALLEST_SIDE)
    round_keys = _mix(_key(seed, epoch) + np.arange(_ROUNDS, dtype=np.uint64))
    shifts = (_mix(round_keys[:, None] + np.arange(side, dtype=np.uint64)) % np.uint64(side)).astype(np.int64)
    wrapped = np.arange(2 * side) % side  # a look-up is quicker than a division

    def permute(values: np.ndarray) -> np.ndarray:
        left, right = divided(values, side)
        for shift in shifts:
            left, right = right, wrapped.take(left + shift.take(right))
        return left * side + right

    positions = permute(np.arange(start, stop, step))
    outside = np.flatnonzero(positions >= count)
    while len(outside):
        positions[outside] = permute(positions[outside])
        outside = outside[positions[outside] >= count]
    return positions
