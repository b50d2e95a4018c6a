"""Scanning a few steps at a time, and moving each segment away while the next is computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp

from store_server.protocol.errors import InvalidInputError, require_int
from store_server.protocol.schema import field_name, select_names
from trainer.client import devices, pytree
from trainer.client.dataset import Dataset
from trainer.client.writer import Writer
from trainer.offload.rollout import Away, Layout, Rollout, as_argument
from trainer.offload.sizing import default_segment_steps, tree_bytes
from trainer.offload.storages import HostStorage, Storage, StoreStorage
from trainer.offload.waiting import IdleClock

Carry = TypeVar("Carry")


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    *,
    storage: Dataset | Writer | Literal["host", "device"],
    keep: str | Sequence[str] = (),
    record_only: str | Sequence[str] = (),
    segment_steps: int | None = None,
    iteration: int | None = None,
    population: int | None = None,
) -> tuple[Carry, Rollout]:
    """Like `jax.lax.scan`, but the stacked outputs go to `storage`, and a `Rollout` stands for them.

    Call it from Python, not under `jit` or `vmap`, unless `storage` is "device".

    Args:
        f: `(carry, x) -> (carry, y)`, where every leaf of `y` is `[num_envs, ...]`. It is compiled once for each
            function object, so define it outside the training loop and put what changes in the carry, or bind it
            with `jax.tree_util.Partial`.
        init: The first carry.
        xs: Scanned along its leading axis.
        length: The number of steps, if there is no `xs`.
        storage: A dataset or a writer of one, "host" for host memory, or "device" to keep everything where it is.
        keep: Fields or subtrees of `y` that also stay on the device, as `rollout.kept`.
        record_only: Fields or subtrees that go into the dataset, and are None in minibatches.
        segment_steps: How many steps are on the device at a time. The default is at most 256 MiB of them.
        iteration: Recorded with the segments. The default counts on from the dataset's last.
        population: Run this many agents under `vmap`. `init` and `xs` then have a leading axis of agents.
    """
    if not isinstance(storage, Dataset | Writer) and storage not in ("host", "device"):
        raise InvalidInputError(f"storage must be a dataset, a writer, 'host' or 'device', not {storage!r}")
    step = as_argument(f)
    if storage != "device" and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((step, init, xs))):
        raise InvalidInputError("offload.scan leaves the device, so call it from Python, not under jit, vmap or scan")
    outputs = describe(step, init, xs, length, keep, record_only, population)
    layout, population = outputs.layout, outputs.layout.population
    if segment_steps is None:
        segment_steps = default_segment_steps(layout.length, tree_bytes(outputs.shapes))
    segment_steps = require_int("segment_steps", segment_steps, 1)

    if storage == "device":
        carry, whole = _scan_steps(step, init, xs, 0, layout.length, population)
        on_device = {name: leaf for name, leaf in named(whole)[0].items() if name in outputs.kept | outputs.away}
        return carry, Rollout(layout, outputs.structure, on_device, set(outputs.kept))

    sink: Storage = (
        StoreStorage(storage, iteration)
        if isinstance(storage, Dataset | Writer)
        else HostStorage(set(outputs.away), layout.length)
    )
    carry, kept, clock = init, [], IdleClock()
    for start in range(0, layout.length, segment_steps):
        carry, segment = _scan_steps(step, carry, xs, start, min(segment_steps, layout.length - start), population)
        with clock.blocked(after=segment):
            sink.add(segment)
        kept.append({name: leaf for name, leaf in named(segment)[0].items() if name in outputs.kept})
        device = devices.only_device(jax.tree.leaves(segment)[0])
        del segment  # or it would still be on the device beside the next
    away = Away(sink, outputs.away, device, clock, carry)
    return carry, Rollout(layout, outputs.structure, _join(kept), set(outputs.kept), away)


@dataclass(frozen=True)
class Outputs:
    """The shapes of one step's outputs by field name, as `[1, envs of all agents, ...]`."""

    layout: Layout
    structure: pytree.Structure
    shapes: dict[str, jax.ShapeDtypeStruct]
    kept: dict[str, jax.ShapeDtypeStruct]
    away: dict[str, jax.ShapeDtypeStruct]


def describe(
    step: Any,
    init: Any,
    xs: Any,
    length: int | None,
    keep: str | Sequence[str],
    record_only: str | Sequence[str],
    population: int | None,
) -> Outputs:
    population = None if population is None else require_int("population", population, 1)
    length = _length(xs, length, time_axis=int(population is not None))
    shapes, structure = named(_scan_steps.eval_shape(step, init, xs, 0, 1, population)[1])
    kept, unread = (select_names(list(shapes), [one] if isinstance(one, str) else one) for one in (keep, record_only))
    return Outputs(
        Layout(length, _width(shapes) // (population or 1), population),
        structure,
        shapes,
        {name: shape for name, shape in shapes.items() if name in kept},
        {name: shape for name, shape in shapes.items() if name not in kept | unread},
    )


@partial(jax.jit, static_argnums=(4, 5))
def _scan_steps(f: Any, carry: Any, xs: Any, start: int, steps: int, population: int | None) -> tuple[Any, Any]:
    """The outputs are `[steps, envs, ...]`, with the agents of a population side by side along the env axis."""

    def one_agent(carry: Any, xs: Any) -> tuple[Any, Any]:
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, steps), xs)
        carry, ys = jax.lax.scan(f, carry, part, steps)
        _width(named(ys)[0])
        return carry, ys

    if population is None:
        return one_agent(carry, xs)
    carry, ys = jax.vmap(one_agent, out_axes=(0, 1), axis_size=population)(carry, xs)
    return carry, jax.tree.map(lambda y: jax.lax.collapse(y, 1, 3), ys)


@jax.jit
def _join(segments: list[dict[str, jax.Array]]) -> dict[str, jax.Array]:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *segments)


def named(tree: Any) -> tuple[dict[str, Any], pytree.Structure]:
    leaves, structure = pytree.flatten(tree)
    by_name = {}
    for path, leaf in leaves:
        if (name := field_name(path, False)) in by_name:
            raise InvalidInputError(f"two fields are named {name!r}; rename one", field=name)
        by_name[name] = leaf
    return by_name, structure


def _length(xs: Any, length: int | None, time_axis: int) -> int:
    lengths = {jnp.shape(x)[time_axis : time_axis + 1] for x in jax.tree.leaves(xs)}
    if length is not None:
        lengths.add((require_int("length", length, 1),))
    if len(lengths) != 1 or lengths == {()}:
        raise InvalidInputError(f"length and the time axes of xs must give one number of steps, not {sorted(lengths)}")
    return require_int("length", lengths.pop()[0], 1)


def _width(stacked: dict[str, Any]) -> int:
    """The number of envs, which all leaves must share."""
    if not stacked:
        raise InvalidInputError("f gives no outputs; expected a pytree of [num_envs, ...] arrays")
    widths = [leaf.shape[1:2] for leaf in stacked.values()]
    usual = max(widths, key=lambda width: (bool(width), widths.count(width)))
    for (name, leaf), width in zip(stacked.items(), widths, strict=True):
        if not width or width != usual:
            raise InvalidInputError(
                f"field {name!r} has shape {leaf.shape[1:]} at each step; expected [{usual[0] if usual else 'num_envs'}"
                ", ...], with a row for each env",
                field=name,
            )
    return usual[0]
