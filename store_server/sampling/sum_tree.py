"""Weights that can be changed and drawn from in logarithmic time, a batch at once."""

import numpy as np

_FAN_OUT = 16
_MOST_AT_THE_TOP = 512  # nodes; one running sum over their children is quicker than a few more levels


class SumTree:
    """A parent is always summed afresh from its children, so no rounding error builds up."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        while size > _MOST_AT_THE_TOP or not self._levels:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))
        self.weights = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, leaves: np.ndarray, weights: np.ndarray) -> None:
        """This is quickest if `leaves` are in order."""
        self.weights[leaves] = weights
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            leaves = leaves // _FAN_OUT
            leaves = np.concatenate([leaves[:1], leaves[1:][leaves[1:] != leaves[:-1]]])
            parents.reshape(-1)[leaves] = children.take(leaves, axis=0).sum(axis=1)

    def find(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The leaf at each fraction of the total, which never has weight 0, and how far into its weight that is."""
        bounds = np.concatenate([[0], np.cumsum(self._levels[-1])])
        below_total = np.nextafter(bounds[-1], 0)
        targets = np.minimum(fractions * bounds[-1], below_total)
        nodes = np.searchsorted(bounds, targets, side="right") - 1
        targets -= bounds[nodes]
        sums, each = np.zeros((len(fractions), _FAN_OUT + 1)), np.arange(len(fractions))
        for level in reversed(self._levels[:-1]):
            np.cumsum(level.take(nodes, axis=0), axis=1, out=sums[:, 1:])
            below_totals = np.nextafter(sums[:, -1], 0)
            targets = np.minimum(targets, below_totals)  # rounding can carry one past the end
            children = (sums > targets[:, None]).argmax(axis=1) - 1
            targets -= sums[each, children]
            nodes = nodes * _FAN_OUT + children
        return nodes, targets
