"""Whether a rollout fits on the device, and in which pieces, from shapes alone."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax

from store_server.protocol.errors import require_int
from trainer.offload.collect import describe
from trainer.offload.footprint import Footprint, activation_bytes
from trainer.offload.rollout import as_argument
from trainer.offload.sizing import default_segment_steps, largest_divisor, tree_bytes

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


def plan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    keep: str | Sequence[str] = (),
    record_only: str | Sequence[str] = (),
    population: int | None = None,
    loss: Callable[[Any], Any] | None = None,
    minibatch_size: int | None = None,
    epochs: int = 4,
    sequence_steps: int = 1,
    segment_steps: int | None = None,
    micro_batch_size: int | None = None,
    device_memory: int | None = None,
) -> Plan:
    """What `offload.scan` with these arguments would need. Arrays may be `jax.ShapeDtypeStruct`; nothing is run.

    Args:
        f, init, xs, length, keep, record_only, population: As for `offload.scan`.
        loss: A function of one agent's minibatch, with its parameters bound by `jax.tree_util.Partial`. Without it,
            the plan leaves out the network's activations, its gradients and Adam's state.
        minibatch_size: One agent's rows in a gradient step. The default is a quarter of its rollout.
        epochs: Passes over the rollout.
        sequence_steps: Micro-batches hold whole sequences of this length.
        segment_steps, micro_batch_size: Sizes to plan with, in place of the recommended ones.
        device_memory: In bytes. The default is what JAX may use of its first device.
    """
    step, unit = as_argument(f), require_int("sequence_steps", sequence_steps, 1)
    outputs = describe(step, init, xs, length, keep, record_only, population)
    layout, agents = outputs.layout, outputs.layout.population or 1
    memory = _device_memory() if device_memory is None else require_int("device_memory", device_memory, 1)
    rows = layout.length * layout.num_envs
    minibatch_size = max(rows // 4, 1) if minibatch_size is None else require_int("minibatch_size", minibatch_size, 1)

    def minibatch(size: int) -> Any:
        read = (outputs.kept | outputs.away).items()
        return outputs.structure.fill({name: one.update(shape=(size, *one.shape[2:])) for name, one in read})

    def a_row(shapes: Any) -> int:
        return tree_bytes(shapes) // layout.num_envs

    learn = None if loss is None else as_argument(loss)
    footprint = Footprint(
        length=layout.length,
        num_envs=layout.num_envs,
        epochs=require_int("epochs", epochs, 1),
        agents=agents,
        row=a_row(outputs.shapes),
        kept_row=a_row(outputs.kept),
        away_row=a_row(outputs.away),
        activations_row=agents * activation_bytes(learn, minibatch(unit)) // unit if learn else 0,
        carry=tree_bytes((step, init, xs)),
        params=agents * tree_bytes(learn),
    )
    steps, size = _sizes(footprint, minibatch_size, unit, int(_USABLE_SHARE * memory), segment_steps, micro_batch_size)
    peaks: dict[StorageName, int] = {
        "device": footprint.on_device(size),
        "host": max(footprint.collecting(steps, False), footprint.learning(size, False)),
        "store": max(footprint.collecting(steps, True), footprint.learning(size, True)),
    }
    order: list[StorageName] = ["device", "store", "host"]
    fitting = [name for name in order if peaks[name] <= _USABLE_SHARE * memory]
    if "host" in fitting and rows * footprint.away_row > _USABLE_SHARE * _host_memory():
        fitting.remove("host")
    storage = fitting[0] if fitting else min(order[:2], key=peaks.__getitem__)
    return Plan(rows * footprint.row, memory, peaks, storage, bool(fitting), steps, size)


def _sizes(
    footprint: Footprint, minibatch_size: int, unit: int, room: int, steps: int | None, size: int | None
) -> tuple[int, int]:
    """The fastest sizes, halved while that helps them fit. They are the same for all storages, and so are results."""

    def halved_to_fit(value: int, whole: int, need: Callable[[int], int]) -> int:
        while need(value) > room and need(smaller := largest_divisor(whole, value // 2)) < 0.97 * need(value):
            value = smaller
        return value

    if steps is None:
        steps = default_segment_steps(footprint.length, footprint.num_envs * footprint.row)
        steps = halved_to_fit(steps, footprint.length, lambda steps: footprint.collecting(steps, True))
    if size is None:
        most = min(_MOST_MICRO_BATCH_BYTES // max(footprint.away_row, 1), _MOST_MICRO_BATCH_ROWS // footprint.agents)
        sequences = max(minibatch_size // unit, 1)
        start = largest_divisor(sequences, most // unit)
        size = unit * halved_to_fit(start, sequences, lambda count: footprint.learning(count * unit, True))
    return min(require_int("segment_steps", steps, 1), footprint.length), require_int("micro_batch_size", size, 1)


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _device_memory() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or _host_memory()
