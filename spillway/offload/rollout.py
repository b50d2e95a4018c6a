"""Minibatches of a rollout, wherever it is."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from spillway.client.dataset import Dataset
from spillway.client.decoding import Decoded, Staged, decode_now
from spillway.client.devices import Device
from spillway.client.leaves import wrap_keys
from spillway.client.prefetch import in_runs, minibatches_a_piece, pieces_a_request, read_ahead, split
from spillway.client.pytree import Structure, flatten
from spillway.client.shardings import part_count, replicated, require_even
from spillway.offload import cautions, pacing
from spillway.offload.minibatches import Split, by_agent, fetch_order, pick, scan_group
from spillway.offload.placed import Placed, placed_in_dataset
from spillway.offload.sizing import largest_divisor
from spillway.offload.steps import Layout
from spillway.offload.waiting import IdleClock
from spillway.protocol.arithmetic import divided
from spillway.protocol.errors import InvalidInputError
from spillway.protocol.schema import PartialSchema, select_fields

Carry = TypeVar("Carry")
Group = tuple[int, int, Decoded]


def as_argument(f: Callable[..., Any]) -> Partial:
    """A function as a pytree: `jit` compiles once for the function, and traces whatever is bound to it."""
    return f if isinstance(f, Partial) else Partial(f)


@dataclass(frozen=True)
class Away:
    """The fields that are off the device, and the way to get them back."""

    finish: Callable[[], Placed]
    """Waits until they have all arrived."""
    names: list[str]
    device: Device
    """Where they are decoded, or one of the devices if the rollout is split."""
    upload_clock: IdleClock
    last_carry: Any = None


class Rollout:
    """The outputs of `offload.scan`. Position `t * num_envs + n` is step `t` of env `n`.

    With a population, `kept`, positions, carries and minibatches all have a leading axis of agents, and an
    agent's positions are among its own rows.
    """

    kept: Any
    """The outputs' pytree, with `[length, num_envs, ...]` arrays for the leaves named in `keep`, and else None."""

    rows_fetched: int
    """How many rows have been brought back to the device so far."""

    def __init__(
        self,
        layout: Layout,
        structure: Structure,
        on_device: dict[str, Any],
        kept_names: set[str],
        away: Away | None = None,
        split: Split = None,
    ) -> None:
        """`on_device` has `[length, envs of all agents, ...]` arrays, packed or not. Regrouping would copy them."""
        kept = {name: on_device[name] for name in kept_names}
        self.kept = structure.fill(_by_agent(kept, layout.population) if layout.population else kept)
        self.rows_fetched = 0
        self._layout = layout
        self._structure = structure
        self._on_device = structure.fill(on_device)
        self._away = away
        has_whole_agents = not split or not layout.population or layout.population % part_count(split) == 0
        self._split = split if has_whole_agents else split and replicated(split)
        self._fetch_clock = IdleClock()

    @classmethod
    def of_segments(
        cls, dataset: Dataset, records: list[dict[str, Any]], example: Any, *, keep: Sequence[str], fetch: Sequence[str]
    ) -> "Rollout":
        """Stored segments of one length, whoever wrote them, side by side along the env axis.

        Args:
            dataset: Where they are.
            records: Theirs, as `Dataset.segments` gives them.
            example: A pytree whose structure minibatches will have.
            keep: Fields that are read now, in time order, as `kept`.
            fetch: Fields or subtrees that are read with each minibatch.
        """
        schema = PartialSchema.from_json(dataset.remote.info()).schema()
        if len(lengths := {record["steps"] for record in records}) != 1 or not schema:
            raise InvalidInputError(f"expected stored segments of one length, not of {sorted(lengths)} steps")
        placed, device = placed_in_dataset(dataset.remote, schema, records, side_by_side=True), jax.local_devices()[0]
        layout = Layout(lengths.pop(), sum(record["envs"] for record in records), None)
        steps, envs = np.divmod(np.arange(layout.length * layout.num_envs), layout.num_envs)
        in_order = decode_now(placed.fetch(steps, envs, list(keep)), None) if keep else {}
        kept = {name: rows.reshape(layout.length, layout.num_envs, *rows.shape[1:]) for name, rows in in_order.items()}
        names = [field.name for field in select_fields(schema.fields, fetch)] if fetch else []
        away = Away(lambda: placed, names, device, IdleClock())
        return cls(layout, flatten(example)[1], jax.device_put(kept, device), set(kept), away)

    @property
    def upload_wait_seconds(self) -> float:
        """For how long the device has had nothing to do because segments were still on their way out."""
        return self._away.upload_clock.seconds if self._away else 0.0

    @property
    def fetch_wait_seconds(self) -> float:
        """For how long it has had nothing to do because a minibatch had not arrived."""
        return self._fetch_clock.seconds

    def scan(
        self, f: Callable[[Carry, Any], tuple[Carry, Any]], init: Carry, positions: Any, xs: Any = None
    ) -> tuple[Carry, Any]:
        """Like `jax.lax.scan` over minibatches, which are fetched ahead and arrive several to a compiled call.

        Args:
            f: `(carry, minibatch) -> (carry, y)`, or `(carry, (minibatch, x))` if there is `xs`. A minibatch is
                the rollout's pytree with `[size, ...]` leaves. `f` is compiled as in `offload.scan`.
            init: The first carry.
            positions: Integers `[minibatches, size]`. Pass all epochs at once, so that reading runs ahead across them.
            xs: Scanned beside the minibatches, such as `advantages.reshape(-1)[positions]`.
        """
        positions = self._checked(positions)
        leading = positions.shape[:-1]
        for x in jax.tree.leaves(xs):
            if jnp.shape(x)[: len(leading)] != leading:
                raise InvalidInputError(f"xs has a leaf of shape {jnp.shape(x)}; expected it to start with {leading}")
        step, carry, outputs = as_argument(f), init, []
        if not isinstance(positions, jax.core.Tracer):
            cautions.note_function(step, "rollout.scan")
        with closing(self._groups(positions, lambda: carry)) as groups:
            for start, count, group in groups:
                before, fetched = carry, self._structure.fill(group.values)
                carry, ys = scan_group(step, carry, self._on_device, fetched, positions, xs, start, count, self._split)
                outputs.append(ys)
                group.check()  # only now, so that the device has work while this waits for its answer
                del group, fetched
                if start:
                    pacing.wait_for((before, outputs[-2]))
        return carry, outputs[0] if len(outputs) == 1 else _concatenate(outputs, len(leading) - 1)

    def minibatches(self, positions: Any) -> Generator[Any, None, None]:
        """Yield the minibatch for each row of `positions`, `[minibatches, size]`, for a loop in Python."""
        positions = self._checked(positions)

        def each() -> Generator[Any, None, None]:
            latest = None  # stands in for the caller's results, which are not at hand
            with closing(self._groups(positions, lambda: latest)) as groups:
                for start, count, group in groups:
                    group.check()
                    fetched = self._structure.fill(group.values)
                    for index in range(count):
                        yield pick(self._on_device, fetched, positions, start, index, count, self._split)
                    del group, fetched
                    if self._away and start + count < positions.shape[-2]:
                        before, latest = latest, pacing.marker(self._split or self._away.device)
                        pacing.wait_for(before)

        return each()

    def _checked(self, positions: Any) -> jax.Array:
        layout = self._layout
        is_traced = isinstance(positions, jax.core.Tracer)
        if is_traced and self._away:
            raise InvalidInputError("this rollout is off the device, so read it from Python, not under jit or scan")
        given = positions if is_traced else np.asarray(positions)
        agents = () if layout.population is None else (layout.population,)
        if (
            given.ndim != len(agents) + 2
            or given.shape[:-2] != agents
            or given.dtype.kind not in "iu"
            or not given.size
        ):
            expected = ", ".join(map(str, (*agents, "minibatches", "size")))
            raise InvalidInputError(f"positions must be integers [{expected}], not {given.dtype} {given.shape}")
        if not is_traced and not 0 <= given.min() <= given.max() < layout.length * layout.num_envs:
            raise InvalidInputError(
                f"positions run from {given.min()} to {given.max()}; expected 0 to "
                f"{layout.length * layout.num_envs - 1}, for {layout.length} steps of {layout.num_envs} envs"
            )
        if not self._split or is_traced:
            return jnp.asarray(positions)
        if not agents:
            require_even("the size of a minibatch", given.shape[-1], self._split)
        return jax.device_put(given, self._split if agents else replicated(self._split))

    def _groups(self, positions: jax.Array, latest: Callable[[], Any]) -> Generator[Group, None, None]:
        """For each group of minibatches: the index of its first, how many it has, and its rows from storage.

        `latest` gives the result that the device is working on.
        """
        away, layout, total = self._away, self._layout, positions.shape[-2]
        if away:
            with away.upload_clock.blocked(after=(away.last_carry, positions)):
                placed = away.finish()
        if not away or not away.names:
            yield 0, total, Decoded({})
            return
        size = positions.size // total  # over all agents
        fields = [placed.fields[name] for name in away.names]
        is_cpu = away.device.platform == "cpu"
        at_most = minibatches_a_piece(size, fields, away.device, leave_packed=True, shares_cores=is_cpu)
        count = largest_divisor(total, at_most)
        a_request = pieces_a_request(count * size, fields, placed.compression_ratio)
        on_host = fetch_order(np.asarray(positions), count, self._split)
        first_envs = layout.num_envs * np.arange(layout.population or 1)[:, None]
        placement = self._split or away.device

        def fetch(groups: range) -> list[Staged]:
            steps, envs = divided(on_host[groups.start : groups.stop].astype(np.int64), layout.num_envs)
            columns = placed.fetch(steps.reshape(-1), (first_envs + envs).reshape(-1), away.names)
            return [Staged(group, placement, leave_packed=True) for group in split(columns, on_host[0].size)]

        def decode(staged: Staged) -> Decoded:
            group = staged.decode()
            return Decoded({one.name: wrap_keys(one, group.values[one.name]) for one in fields}, group.checks)

        if len(on_host) == 1:  # there is nothing to read ahead, and starting threads would only add to the wait
            self.rows_fetched += on_host.size
            with self._fetch_clock.blocked(after=latest()):
                only_group = [decode(*fetch(range(1)))]
            yield 0, count, only_group.pop()  # so that the caller alone keeps it on the device
            return
        requests = in_runs(range(len(on_host)), a_request, doubling=not is_cpu)
        with closing(read_ahead(requests, fetch, decode, device=placement)) as fetched:
            for start in range(0, total, count):
                self.rows_fetched += on_host[0].size
                yield start, count, self._awaited(fetched, latest())

    def _awaited(self, fetched: Iterator[Any], latest: Any) -> Any:
        with self._fetch_clock.blocked(after=latest):
            return next(fetched)


@partial(jax.jit, static_argnums=1)
def _by_agent(tree: Any, population: int) -> Any:
    return jax.tree.map(lambda whole: by_agent(whole, population), tree)


@partial(jax.jit, static_argnums=1)
def _concatenate(trees: list[Any], axis: int) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *trees)
