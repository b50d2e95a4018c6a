"""Scanning a few steps at a time, and moving each segment away while the next is computed."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp

from spillway.client import devices
from spillway.client.dataset import Dataset
from spillway.client.packed_array import is_packed
from spillway.client.shardings import split_of_envs
from spillway.client.stream import Stream
from spillway.client.survey import candidates
from spillway.client.writer import Writer
from spillway.offload import cautions
from spillway.offload.device_storage import DeviceStorage, scan_under_jit
from spillway.offload.packings import Packings
from spillway.offload.rollout import Away, Rollout, as_argument
from spillway.offload.sizing import accelerator_memory, default_segment_steps, tree_bytes
from spillway.offload.steps import Outputs, describe, named, scan_steps
from spillway.offload.storages import HostStorage, Storage, StoreStorage
from spillway.offload.waiting import IdleClock
from spillway.protocol.errors import InvalidInputError, require_int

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
    drop: str | Sequence[str] = (),
    pack: bool | str | Sequence[str] = False,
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
            One thread's calls with a dataset are recorded as one trajectory. To start anew, pass a new writer.
        keep: Fields or subtrees of `y` that also stay on the device, as `rollout.kept`.
        record_only: Fields or subtrees that go into the dataset, and are None in minibatches.
        drop: Fields or subtrees that go nowhere, and are None everywhere.
        pack: Pack the fields that gain from it, or only those named, into a few bits a value. No value changes.
        segment_steps: How many steps are on the device at a time. The default is the one that `plan` gives.
        iteration: Recorded with the segments. The default counts on from the dataset's last.
        population: Run this many agents under `vmap`. `init` and `xs` then have a leading axis of agents.
    """
    if not isinstance(storage, Dataset | Writer) and storage not in ("host", "device"):
        raise InvalidInputError(f"storage must be a dataset, a writer, 'host' or 'device', not {storage!r}")
    step = as_argument(f)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((step, init, xs)))
    if storage != "device" and is_traced:
        raise InvalidInputError("offload.scan leaves the device, so call it from Python, not under jit, vmap or scan")
    outputs = describe(step, init, xs, length, population, keep, record_only, drop, is_concrete=not is_traced)
    layout, kept_names = outputs.layout, set(outputs.kept)
    asked = candidates(outputs.fields, pack) if pack else []
    if segment_steps is None:
        row_bytes, memory = tree_bytes(outputs.shapes) // layout.width, accelerator_memory()
        segment_steps = default_segment_steps(layout.length, layout.width, row_bytes, memory, pack=bool(asked))
    segment_steps = require_int("segment_steps", segment_steps, 1)
    if not is_traced:
        cautions.note_function(step, "offload.scan")
    packings = Packings(step, [field for field in asked if field.name in outputs.away], pack)

    if storage == "device":
        if not packings.asked:
            carry, whole = scan_steps(step, init, xs, 0, layout.length, layout.population, outputs.dropped)
            on_device = {name: leaf for name, leaf in named(whole)[0].items() if name in outputs.kept | outputs.away}
        elif is_traced or isinstance(jnp.zeros(()), jax.core.Tracer):
            carry, on_device = scan_under_jit(step, init, xs, outputs, packings)
        else:
            in_place = DeviceStorage(outputs, packings)
            carry = _in_segments(step, init, xs, outputs, segment_steps, in_place.add)
            on_device = in_place.finish()
        stored = [one.rows if is_packed(one) else one for one in on_device.values()]
        return carry, Rollout(layout, outputs.structure, on_device, kept_names, split=split_of_envs(stored))

    sink: Storage = (
        StoreStorage(_stream_of(storage), iteration, pack, layout.length * layout.width)
        if isinstance(storage, Dataset | Writer)
        else HostStorage(set(outputs.away), layout.length, packings)
    )
    cautions.note_kept(outputs, sink.place)
    kept, clock, places = [], IdleClock(), []

    def send_away(segment: Any) -> None:
        with clock.blocked(after=segment):
            sink.add(segment)
        kept.append({name: leaf for name, leaf in named(segment)[0].items() if name in kept_names})
        leaves = jax.tree.leaves(segment)
        places.append((devices.first_of(leaves[0].sharding), split_of_envs(leaves)))

    carry = _in_segments(step, init, xs, outputs, segment_steps, send_away)
    (device, split), all_kept = places[-1], kept[0] if len(kept) == 1 else _join(kept)
    away = Away(sink.finish, list(outputs.away), device, clock, carry)
    return carry, Rollout(layout, outputs.structure, all_kept, kept_names, away, split)


def _stream_of(storage: Dataset | Writer) -> Stream:
    return storage.stream if isinstance(storage, Writer) else storage.session.rollout_stream(storage.remote)


def _in_segments(
    step: Any, carry: Any, xs: Any, outputs: Outputs, segment_steps: int, take: Callable[[Any], None]
) -> Any:
    """Hand each segment to `take`, and give the last carry."""
    layout = outputs.layout
    for start in range(0, layout.length, segment_steps):
        steps = min(segment_steps, layout.length - start)
        carry, segment = scan_steps(step, carry, xs, start, steps, layout.population, outputs.dropped)
        take(segment)
        del segment  # or it would still be on the device beside the next
    return carry


@jax.jit
def _join(segments: list[dict[str, jax.Array]]) -> dict[str, jax.Array]:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *segments)
