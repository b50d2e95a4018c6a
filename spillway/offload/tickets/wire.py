"""The forms in which a field's rows cross between a compiled program and the host.

A program is compiled before any value has been seen. So it has a branch for each of a few packings and one for whole
rows, and the host tells it which to take.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spillway.client.survey import best_packing, gains
from spillway.protocol.packing import Packing, codes_for
from spillway.protocol.schema import Field

WHOLE = 0  # the first branch

_SPARES = 0, 3, 6, 9
_ROWS_A_MISFIT = 64


@dataclass(frozen=True)
class Fetched:
    """Rows on their way into a program, in the form that one branch takes."""

    branch: int
    rows: np.ndarray
    """Whole, or packed as words."""
    misfits: tuple[np.ndarray, np.ndarray] | None = None
    """Their positions and their bit patterns. Both are filled up with a position past the end, which is dropped."""

    def shuffled(self, order: np.ndarray) -> "Fetched":
        """`order` is a permutation."""
        rows = self.rows.take(order, axis=0)
        if self.misfits is None:
            return Fetched(self.branch, rows)
        positions, patterns = self.misfits
        moved_to = np.append(np.argsort(order), len(order)).astype(positions.dtype)
        return Fetched(self.branch, rows, (moved_to[positions], patterns))


def compiled_packings(field: Field) -> tuple[Packing, ...]:
    """Those of the branches after the first."""
    options = (Packing(field.dtype, field.shape, spare=spare) for spare in _SPARES)
    return tuple(packing for packing in options if codes_for(field.dtype) and gains(field, packing))


def branch_for(packing: Packing | None, compiled: tuple[Packing, ...]) -> int:
    return 1 + compiled.index(packing) if packing in compiled else WHOLE


def surveyed_packing(field: Field, rows: Any) -> Packing | None:
    """The best for these rows, with more spare words if the device can then do the packing."""
    best = best_packing(field, rows)
    if best is None or best.bits > 1:
        return best
    return next((packing for packing in compiled_packings(field) if packing.spare >= best.spare), best)


def misfit_room(rows: int) -> int:
    """How many misfits can cross beside this many packed rows. With more, all the rows cross whole."""
    return 1 + rows // _ROWS_A_MISFIT
