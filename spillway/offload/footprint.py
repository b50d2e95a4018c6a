"""A model of device memory. docs/planning.md says what it has been checked against."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from spillway.client.codecs import limits
from spillway.client.prefetch import rows_a_piece
from spillway.offload.sizing import tree_bytes
from spillway.offload.steps import Layout
from spillway.protocol.schema import Field

_COPIES_OF_PARAMS = 6  # beside those in the carry: Adam's two moments before and after a step, a gradient, an update
_BYTES_A_POSITION = 24  # in each epoch: itself, its targets, and the sorting that shuffles it
_SEGMENTS_ALIVE = 2  # one is computed while the one before leaves
_GROUPS_ALIVE = 3  # of minibatches: the device works on one, the next is dispatched, and a third is decoded
_PACKING_SCRATCH = 2  # times the packed rows


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes. A row is one position of every agent."""

    layout: Layout
    device_memory: int
    is_cpu: bool
    epochs: int
    fields: list[Field]
    kept: set[str]
    away: set[str]
    activations_row: int
    carry: int
    params: int

    @property
    def agents(self) -> int:
        return self.layout.population or 1

    @property
    def row(self) -> int:
        return self._bytes(self.fields)

    @property
    def stored_row(self) -> int:
        return self._stored_bytes(self.fields)

    @property
    def away_row(self) -> int:
        return self._bytes(self._away_fields)

    @property
    def stored_away_row(self) -> int:
        return self._stored_bytes(self._away_fields)

    def on_device(self, segment_steps: int, micro_batch_size: int) -> int:
        is_packed = self.stored_away_row < self.away_row
        collecting = self._stepping + (self._segments(segment_steps) if is_packed else 0)
        rollout = self.layout.length * self.layout.num_envs * self.stored_away_row
        return self._throughout + rollout + max(collecting, micro_batch_size * (self.away_row + self.activations_row))

    def collecting(self, segment_steps: int, compressed: bool) -> int:
        rows = segment_steps * self.layout.width
        by_nvcomp = [field for field in self.fields if compressed and field.wide and not field.packing]
        frames = rows * sum(field.row_bytes for field in by_nvcomp)  # each row's has room for the whole row
        scratch = max((_scratch("Compress", rows, field) for field in by_nvcomp), default=0)
        encoding = segment_steps * self.layout.num_envs * self.row + frames + scratch
        return self._throughout + max(self._stepping + self._segments(segment_steps), encoding)

    def learning(self, micro_batch_size: int, compressed: bool) -> int:
        size = micro_batch_size * self.agents
        by_nvcomp = [field for field in self._away_fields if compressed and limits.has_long_rows(field)]
        nvcomp_room = self.device_memory if by_nvcomp else None
        at_most = rows_a_piece(self._away_fields, nvcomp_room, leave_packed=True, shares_cores=self.is_cpu)
        rows = size * max(1, min(at_most, self.epochs * self.layout.length * self.layout.width) // size)
        groups = _GROUPS_ALIVE * rows * self.stored_away_row // self.agents
        scratch = max((_scratch("Decompress", rows, field) for field in by_nvcomp), default=0)
        # A minibatch is copied out of its group, unless it is the whole group as it is.
        is_copied = rows > size or self.stored_away_row < self.away_row
        working = micro_batch_size * (is_copied * self.away_row + self.activations_row)
        return self._throughout + groups + max(scratch, working)

    def _segments(self, steps: int) -> int:
        rows, packed = steps * self.layout.num_envs, [field for field in self.fields if field.packing]
        alive = min(_SEGMENTS_ALIVE, -(-self.layout.length // steps))
        return rows * (alive * self.row + (1 + _PACKING_SCRATCH) * self._stored_bytes(packed))

    @property
    def _stepping(self) -> int:
        return self.carry + 2 * self.layout.num_envs * self.row

    @property
    def _throughout(self) -> int:
        kept_row = self._bytes([field for field in self.fields if field.name in self.kept])
        a_row = 2 * kept_row + self.agents * self.epochs * _BYTES_A_POSITION
        return 2 * self.carry + _COPIES_OF_PARAMS * self.params + self.layout.length * self.layout.num_envs * a_row

    @property
    def _away_fields(self) -> list[Field]:
        return [field for field in self.fields if field.name in self.away]

    def _bytes(self, fields: list[Field]) -> int:
        return self.agents * sum(field.row_bytes for field in fields)

    def _stored_bytes(self, fields: list[Field]) -> int:
        return self.agents * sum(field.stored_row_bytes for field in fields)


def _scratch(direction: str, rows: int, field: Field) -> int:
    """For the largest call that the codec makes of these rows."""
    row_bytes = field.stored_row_bytes
    if not limits.suits_nvcomp(rows, row_bytes):
        return 0
    rows = -(-rows // -(-rows * row_bytes // limits.SLICE_BYTES))
    return min(limits.expected_scratch(direction, rows, row_bytes), limits.MOST_SCRATCH_BYTES)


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
            yield from (copies * size for inner in _inner_programs(equation) for size in results(inner))

    sizes = list(results(jax.make_jaxpr(lambda loss, minibatch: loss(minibatch))(loss, minibatch).jaxpr))
    return sum(sizes) + min(sorted(sizes)[-2:], default=0)  # and one layer's gradient on the way back


def _inner_programs(equation: Any) -> list[Any]:
    """The bodies of a scan, a branch or a call. JAX's own function for this has no one home in all its releases."""
    values = [one for value in equation.params.values() for one in (value if isinstance(value, tuple) else [value])]
    return [program for value in values if hasattr(program := getattr(value, "jaxpr", value), "eqns")]
