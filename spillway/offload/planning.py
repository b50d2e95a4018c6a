"""Whether a rollout fits on the device, and in which pieces."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax

from spillway.client.survey import Pack, assumed_packing, candidates, packed_field, survey
from spillway.offload import cautions
from spillway.offload.footprint import Footprint, activation_bytes
from spillway.offload.rollout import as_argument
from spillway.offload.sizing import accelerator_memory, default_segment_steps, largest_divisor, tree_bytes
from spillway.offload.steps import Outputs, describe, named, scan_steps
from spillway.protocol.errors import require_int
from spillway.protocol.packing import Packing

StorageName = Literal["device", "host", "store"]

_USABLE_SHARE = 0.8  # the rest is for the estimate's error, and for fragmentation
_MOST_MICRO_BATCH_BYTES = 2**29
_MOST_MICRO_BATCH_ROWS = 2**20  # well within what a store sends in one reply


@dataclass(frozen=True)
class Plan:
    rollout_bytes: int
    """One rollout, uncompressed."""
    device_memory: int
    peak_bytes: dict[StorageName, int]
    """The device memory that each storage is expected to need, with the sizes below."""
    storage: StorageName
    """The recommended one."""
    fits: bool
    """Whether even that leaves room to spare."""
    segment_steps: int
    micro_batch_size: int
    packed_bytes: int | None = None
    """One rollout with its fields packed, if `pack` found any that gain."""


def plan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    keep: str | Sequence[str] = (),
    record_only: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    pack: bool | str | Sequence[str] | Mapping[str, Any] = False,
    population: int | None = None,
    loss: Callable[[Any], Any] | None = None,
    minibatch_size: int | None = None,
    epochs: int = 4,
    sequence_steps: int = 1,
    segment_steps: int | None = None,
    micro_batch_size: int | None = None,
    device_memory: int | None = None,
) -> Plan:
    """What `offload.scan` with these arguments would need. Arrays may be `jax.ShapeDtypeStruct`.

    Args:
        f, init, xs, length, keep, record_only, drop, population: As for `offload.scan`.
        pack: As for `offload.scan`. Packing depends on values, so one step is run, which is all that a plan ever runs.
            From shapes alone, values are taken to be 0 and 1, unless this is a dict of real `[rows, ...]` by field.
        loss: A function of one agent's minibatch, with its parameters bound by `jax.tree_util.Partial`. Without it,
            the plan leaves out the network's activations, its gradients and Adam's state.
        minibatch_size: One agent's rows in a gradient step. The default is a quarter of its rollout.
        epochs: Passes over the rollout.
        sequence_steps: Micro-batches hold whole sequences of this length.
        segment_steps, micro_batch_size: Sizes to plan with, in place of the recommended ones.
        device_memory: In bytes. The default is what JAX may use of its first device.
    """
    step, unit = as_argument(f), require_int("sequence_steps", sequence_steps, 1)
    outputs = describe(step, init, xs, length, population, keep, record_only, drop)
    layout, agents = outputs.layout, outputs.layout.population or 1
    accelerator = accelerator_memory() if device_memory is None else require_int("device_memory", device_memory, 1)
    memory = accelerator or _host_memory()
    rows = layout.length * layout.num_envs
    minibatch_size = max(rows // 4, 1) if minibatch_size is None else require_int("minibatch_size", minibatch_size, 1)

    def minibatch(size: int) -> Any:
        read = (outputs.kept | outputs.away).items()
        return outputs.structure.fill(
            {name: jax.ShapeDtypeStruct((size, *one.shape[2:]), one.dtype) for name, one in read}
        )

    learn = None if loss is None else as_argument(loss)
    plain = Footprint(
        layout=layout,
        device_memory=memory,
        is_cpu=accelerator is None,
        epochs=require_int("epochs", epochs, 1),
        fields=outputs.fields,
        kept=set(outputs.kept),
        away=set(outputs.away),
        activations_row=agents * activation_bytes(learn, minibatch(unit)) // unit if learn else 0,
        carry=tree_bytes((step, init, xs)),
        params=agents * tree_bytes(learn),
    )
    will_pack = isinstance(pack, Mapping) or bool(pack and candidates(outputs.fields, pack))
    fastest_steps = default_segment_steps(layout.length, layout.width, plain.row // agents, accelerator, pack=will_pack)
    # Fitted as if nothing were packed, so that packing never changes a micro-batch, and with it a result.
    room = int(_USABLE_SHARE * memory)
    steps, size = _sizes(plain, minibatch_size, unit, room, fastest_steps, segment_steps, micro_batch_size)
    packings = _packings(step, init, xs, outputs, pack)
    footprint = replace(plain, fields=[packed_field(field, packings.get(field.name)) for field in plain.fields])
    peaks: dict[StorageName, int] = {
        "device": footprint.on_device(steps, size),
        "host": max(footprint.collecting(steps, False), footprint.learning(size, False)),
        "store": max(footprint.collecting(steps, True), footprint.learning(size, True)),
    }
    order: list[StorageName] = ["device", "store", "host"]
    fitting = [name for name in order if peaks[name] <= _USABLE_SHARE * memory]
    if "host" in fitting and rows * footprint.stored_away_row > _USABLE_SHARE * _host_memory():
        fitting.remove("host")
    storage = fitting[0] if fitting else min(order[:2], key=peaks.__getitem__)
    packed_bytes = rows * footprint.stored_row if packings else None
    return Plan(rows * footprint.row, memory, peaks, storage, bool(fitting), steps, size, packed_bytes)


def _packings(step: Any, init: Any, xs: Any, outputs: Outputs, pack: Pack | Mapping[str, Any]) -> dict[str, Packing]:
    if isinstance(pack, Mapping):
        rows = named(dict(pack))[0]
        asked = candidates(candidates(outputs.fields, list(pack)), True)
        return survey([(field, rows[field.name]) for field in asked], True)
    asked = candidates(outputs.fields, pack)
    if not asked:
        return {}
    if not any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in jax.tree.leaves((step, init, xs))):
        first = named(scan_steps(step, init, xs, 0, 1, outputs.layout.population, outputs.dropped)[1])[0]
        return survey([(field, first[field.name]) for field in asked], pack)
    assumed = {field.name: packing for field in asked if (packing := assumed_packing(field))}
    if assumed and pack is True:
        cautions.once(f"offload.plan was given shapes and no values, so it takes {list(assumed)} to be mostly 0 and 1.")
    return assumed


def _sizes(
    footprint: Footprint,
    minibatch_size: int,
    unit: int,
    room: int,
    fastest_steps: int,
    steps: int | None,
    size: int | None,
) -> tuple[int, int]:
    """The fastest sizes, halved while that helps them fit. They are the same for all storages, and so are results."""

    def halved_to_fit(value: int, whole: int, need: Callable[[int], int]) -> int:
        while need(value) > room and need(smaller := largest_divisor(whole, value // 2)) < 0.97 * need(value):
            value = smaller
        return value

    layout = footprint.layout
    if steps is None:
        steps = halved_to_fit(fastest_steps, layout.length, lambda steps: footprint.collecting(steps, True))
    if size is None:
        most = min(_MOST_MICRO_BATCH_BYTES // max(footprint.away_row, 1), _MOST_MICRO_BATCH_ROWS // footprint.agents)
        sequences = max(minibatch_size // unit, 1)
        start = largest_divisor(sequences, most // unit)
        size = unit * halved_to_fit(start, sequences, lambda count: footprint.learning(count * unit, True))
    return min(require_int("segment_steps", steps, 1), layout.length), require_int("micro_batch_size", size, 1)


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
