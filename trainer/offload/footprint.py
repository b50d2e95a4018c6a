"""A model of device memory. docs/planning.md says what it has been checked against."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from trainer.offload.sizing import tree_bytes

_COPIES_OF_PARAMS = 6  # beside those in the carry: Adam's two moments before and after a step, a gradient, an update
_BYTES_A_POSITION = 24  # in each epoch: itself, its targets, and the sorting that shuffles it
# nvCOMP's scratch is about half a GB and 2 to 3 times its input to compress, and 3 to 7 times its output to decompress.
_ENCODE_SCRATCH = 2**29
_COPIES_OF_A_SEGMENT = {False: 2, True: 5}  # by whether it is compressed
_COPIES_OF_A_MICRO_BATCH = {False: 3, True: 8}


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
        return (
            self._throughout
            + self._stepping
            + _COPIES_OF_A_SEGMENT[compressed] * segment
            + _ENCODE_SCRATCH * compressed
        )

    def learning(self, micro_batch_size: int, compressed: bool) -> int:
        a_row = _COPIES_OF_A_MICRO_BATCH[compressed] * self.away_row + self.activations_row
        return self._throughout + micro_batch_size * a_row

    @property
    def _stepping(self) -> int:
        return self.carry + 2 * self.num_envs * self.row

    @property
    def _throughout(self) -> int:
        a_row = 2 * self.kept_row + self.agents * self.epochs * _BYTES_A_POSITION
        return 2 * self.carry + _COPIES_OF_PARAMS * self.params + self.length * self.num_envs * a_row


def activation_bytes(loss: Any, minibatch: Any) -> int:
    """What a gradient keeps. XLA fuses most else away, but each matrix product and convolution leaves its result."""

    def results(jaxpr: Any) -> Iterator[int]:
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                yield tree_bytes(equation.outvars[0].aval)
            elif equation.primitive.name == "conv_general_dilated":
                yield from (tree_bytes(variable.aval) for variable in (equation.invars[0], equation.outvars[0]))
            # A scan keeps what is between its products too, for every step.
            copies = 2 * equation.params["length"] if equation.primitive.name == "scan" else 1
            yield from (copies * size for inner in jaxprs_in_params(equation.params) for size in results(inner))

    sizes = list(results(jax.make_jaxpr(lambda loss, minibatch: loss(minibatch))(loss, minibatch).jaxpr))
    return sum(sizes) + min(sorted(sizes)[-2:], default=0)  # and one layer's gradient on the way back
