"""Minimum, maximum, mean and deviation, taken in pieces and put together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Moments:
    """Of finite values. Sums are taken after scaling to at most 1, so that huge values cannot overflow them."""

    count: int
    min: float
    max: float
    mean: float
    std: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        low, high = values.min().item(), values.max().item()
        scale = _scale(low, high)
        scaled = np.divide(values, scale, dtype=np.float64)
        return cls(values.size, low, high, float(scaled.mean()) * scale, float(scaled.std()) * scale)

    @classmethod
    def merged(cls, parts: "Sequence[Moments]") -> "Moments":
        low, high = min(part.min for part in parts), max(part.max for part in parts)
        scale, counts = _scale(low, high), [part.count for part in parts]
        means, stds = np.array([(part.mean, part.std) for part in parts]).T / scale
        mean = np.average(means, weights=counts)
        std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, weights=counts))
        return cls(sum(counts), low, high, float(mean) * scale, float(std) * scale)


def _scale(low: float, high: float) -> float:
    return float(max(abs(low), abs(high))) or 1.0
