"""Offloading from inside the caller's own `jit`."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

import jax

from spillway.client.dataset import Dataset
from spillway.client.survey import Pack, candidates
from spillway.offload import cautions
from spillway.offload.rollout import as_argument
from spillway.offload.steps import length_of
from spillway.offload.tickets import on_device
from spillway.offload.tickets.callbacks import finish_programs_at_exit
from spillway.offload.tickets.chunks import Chunks
from spillway.offload.tickets.failures import Failures
from spillway.offload.tickets.ledger import Ledger
from spillway.offload.tickets.node import Tickets, changed_by_arithmetic, is_tickets, tickets_in
from spillway.offload.tickets.outputs import Fields, Group, Leaves, leading_axes_by_name
from spillway.offload.tickets.shelves import DatasetShelf, HostShelf
from spillway.protocol.errors import InvalidInputError, require_int
from spillway.protocol.retention import Retention
from spillway.protocol.schema import Field

Carry = TypeVar("Carry")


class Spill:
    """Keeps some fields of a script's rollouts off the device, and leaves a ticket in the place of each row.

    It works under `jit`, `scan`, `vmap` and `shard_map`, and from plain Python. An error in a compiled program comes
    as the text of one of JAX's. Inside `with spill:` it comes as itself.

    Args:
        storage: A dataset, "host" for host memory, or "device" to keep the rows where they are.
        fields: The fields or subtrees of a step's output that get tickets. Each is `[num_envs, ...]`, unless a dict
            gives its number of leading axes, such as `{"obs": 2}` for `[num_agents, num_envs, ...]`.
        pack: Pack those of them that gain from it, or only those named, into a few bits a value. No value changes.
        rollouts: How many of the latest rollouts are kept. A dataset that already has a retention goes by that.
        segment_steps: The most steps that are on the device at a time.
    """

    def __init__(
        self,
        storage: Dataset | Literal["host", "device"],
        fields: Fields = "obs",
        pack: Pack = False,
        *,
        rollouts: int = 2,
        segment_steps: int | None = None,
    ) -> None:
        if not isinstance(storage, Dataset) and storage not in ("host", "device"):
            raise InvalidInputError(f"storage must be a dataset, 'host' or 'device', not {storage!r}")
        self._wanted, self._pack = leading_axes_by_name(fields), pack
        segment_steps = None if segment_steps is None else require_int("segment_steps", segment_steps, 1)
        rollouts, self._failures = require_int("rollouts", rollouts, 1), Failures()
        self._to_pack: set[Field] = set()
        self._chunks: Chunks | None = None
        if storage != "device":
            shelf = DatasetShelf(storage, Retention(iterations=rollouts)) if storage != "host" else HostShelf(rollouts)
            self._chunks = Chunks(Ledger(shelf, self._failures), self._to_pack, segment_steps)
            finish_programs_at_exit()
        self._has_met_its_fields = False
        self._compiled_scan = jax.jit(self._scan, static_argnums=(3, 4, 5))
        self._compiled_fetch = jax.jit(self._fetch)

    def scan(
        self,
        f: Callable[[Carry, Any], tuple[Carry, Any]],
        init: Carry,
        xs: Any = None,
        length: int | None = None,
        reverse: bool = False,
        unroll: int | bool = 1,
    ) -> tuple[Carry, Any]:
        """`jax.lax.scan`, where tickets in `xs` reach `f` as their rows, and `fields` come out as tickets."""
        length = int(length) if isinstance(length, float) and length.is_integer() else length  # as `lax.scan` allows
        step = as_argument(f)
        result = self._run(self._compiled_scan, step, init, xs, length_of(xs, length, time_axis=0), reverse, unroll)
        if not _is_traced(result):
            cautions.note_function(step, "spill.scan")
        return result

    def fetch(self, tree: Any) -> Any:
        """The pytree with rows in the place of its tickets. They are all on the device at once."""
        rows = iter(self._run(self._compiled_fetch, tickets_in(tree)))
        return jax.tree.map(lambda node: next(rows) if is_tickets(node) else node, tree, is_leaf=is_tickets)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Waits for running programs, and then until their segments are stored."""
        if error is not None:
            self._raise_cause(error)
            return
        self._run(jax.effects_barrier)
        if self._chunks:
            self._chunks.ledger.flush()

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            result = function(*arguments)
            return result if _is_traced(result) else jax.block_until_ready(result)
        except Exception as error:
            self._raise_cause(error)
            raise

    def _raise_cause(self, error: BaseException) -> None:
        if cause := self._failures.behind(error):
            raise cause from None

    def _scan(self, f: Any, init: Any, xs: Any, length: int, reverse: bool, unroll: int | bool) -> tuple[Any, Any]:
        def step(carry: Any, x: Any) -> tuple[Any, Any]:
            return f(carry, on_device.unpacked(x))

        def first_outputs(init: Any, xs: Any) -> Any:
            first = jax.tree.map(lambda x: x[:1], xs)
            return jax.lax.scan(step, init, self._chunks.redeemed(first) if self._chunks else first, 1)[1]

        self._require_redeemable(xs, leading_axes=1)
        groups = self._groups_in(Leaves(jax.eval_shape(first_outputs, init, xs)))
        xs = _flipped(xs) if reverse else xs
        if self._chunks:
            carry, ys = self._chunks.scan(step, init, xs, length, unroll, groups)
        else:
            spilled = {place: field for group in groups for place, field in group.spilled.items()}
            to_pack = {place: field for place, field in spilled.items() if field in self._to_pack}
            carry, ys = on_device.scan_on_device(step, init, xs, length, unroll, to_pack, self._failures)
        return carry, _flipped(ys) if reverse else ys

    def _fetch(self, tickets: list[Tickets]) -> list[jax.Array]:
        self._require_redeemable(tickets, leading_axes=0)
        one_step = jax.tree.map(lambda words: words[None], tickets)
        return [rows[0] for rows in on_device.unpacked(self._chunks.redeemed(one_step) if self._chunks else one_step)]

    def _require_redeemable(self, tree: Any, leading_axes: int) -> None:
        for tickets in tickets_in(tree):
            tickets.require_whole(leading_axes)
            if not self._chunks and not tickets.field.packing:
                raise changed_by_arithmetic(tickets.field.name)

    def _groups_in(self, leaves: Leaves) -> list[Group]:
        """A scan may have none of the fields, as an update has, but not before some scan has had them."""
        if self._has_met_its_fields and not leaves.has_any(self._wanted):
            return []
        groups = leaves.groups(self._wanted)
        spilled = [field for group in groups for field in group.spilled.values()]
        self._to_pack.update(candidates(spilled, self._pack, ignored=leaves.immovable()))
        self._has_met_its_fields = True
        return groups


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _flipped(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[::-1], tree)
