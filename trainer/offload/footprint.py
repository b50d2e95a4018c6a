"""A model of device memory. Its factors come from the peaks that docs/performance.md lists."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from trainer.offload.sizing import tree_bytes

_COPIES_OF_PARAMS = 8  # Adam's two moments and a gradient, before and after a step
_BYTES_A_POSITION = 24  # in each epoch: itself, its targets, and the sorting that shuffles it
_ENCODE_SCRATCH = 2**29


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes. A row is one position of every agent."""

    length: int
    num_envs: int
    epochs: int
    agents: int
    row: int
    kept_row: int
    away_row: int
    activations_row: int
    carry: int
    params: int

    def on_device(self, micro_batch_size: int) -> int:
        working = max(self._stepping, micro_batch_size * (self.away_row + self.activations_row))
        return self._throughout + self.length * self.num_envs * self.away_row + working

    def collecting(self, segment_steps: int, compressed: bool) -> int:
        segment = segment_steps * self.num_envs * self.row
        return self._throughout + self._stepping + (5 * segment + _ENCODE_SCRATCH if compressed else 2 * segment)

    def learning(self, micro_batch_size: int, compressed: bool) -> int:
        return self._throughout + micro_batch_size * (self.away_row * (8 if compressed else 3) + self.activations_row)

    @property
    def _stepping(self) -> int:
        return self.carry + 2 * self.num_envs * self.row

    @property
    def _throughout(self) -> int:
        a_row = 2 * self.kept_row + self.agents * self.epochs * _BYTES_A_POSITION
        return 2 * self.carry + _COPIES_OF_PARAMS * self.params + self.length * self.num_envs * a_row


def activation_bytes(loss: Any, minibatch: Any) -> int:
    """What a gradient keeps: XLA fuses all else away, but each matrix product and convolution leaves its result."""

    def in_jaxpr(jaxpr: Any) -> int:
        total = 0
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                total += 2 * tree_bytes(equation.outvars[0].aval)
            elif equation.primitive.name == "conv_general_dilated":
                total += tree_bytes((equation.invars[0].aval, equation.outvars[0].aval))
            total += equation.params.get("length", 1) * sum(map(in_jaxpr, jaxprs_in_params(equation.params)))
        return total

    return in_jaxpr(jax.make_jaxpr(lambda loss, minibatch: loss(minibatch))(loss, minibatch).jaxpr)
