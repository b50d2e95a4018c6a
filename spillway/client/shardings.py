"""Arrays whose rows are split over several devices. Each device's part is encoded and decoded by itself."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from spillway.protocol.errors import InvalidInputError

KNOWS_MESHES = hasattr(jax, "reshard")  # an older JAX works with one device


def part_count(sharding: NamedSharding) -> int:
    """Into how many parts it splits a first axis."""
    axes = (*sharding.spec, None)[0] or ()
    return math.prod(sharding.mesh.shape[axis] for axis in ((axes,) if isinstance(axes, str) else axes))


def replicated(sharding: NamedSharding) -> NamedSharding:
    return NamedSharding(sharding.mesh, PartitionSpec())


def require_even(what: str, count: int, sharding: NamedSharding) -> None:
    if count % (parts := part_count(sharding)):
        raise InvalidInputError(f"{what} is {count}; expected a multiple of {parts}, to split it over the devices")


def split_of_envs(arrays: Sequence[Any]) -> NamedSharding | None:
    """The sharding for a first axis that `[steps, envs, ...]` arrays have for their envs. None without a mesh."""
    shardings = [array.sharding for array in arrays if not isinstance(array, jax.core.Tracer)]
    on_meshes = [one for one in shardings if isinstance(one, NamedSharding) and one.mesh.size > 1]
    splits = [NamedSharding(one.mesh, PartitionSpec((*one.spec, None, None)[1])) for one in on_meshes]
    return max(splits, key=part_count, default=None)


def shards_of_rows(array: jax.Array, leading_axes: int) -> list[tuple[np.ndarray, jax.Array]]:
    """Each device's part, with the flat positions of its rows. There are none if rows themselves are split."""
    rows_are_whole = array.sharding.shard_shape(array.shape)[leading_axes:] == array.shape[leading_axes:]
    if not rows_are_whole or not array.is_fully_addressable:
        return []
    leading = array.shape[:leading_axes]
    positions = np.arange(math.prod(leading)).reshape(leading)
    shards = (shard for shard in array.addressable_shards if shard.replica_id == 0)
    return [(positions[shard.index[:leading_axes]].ravel(), shard.data) for shard in shards]


def joined(parts: Sequence[Any], sharding: NamedSharding, axis: int = 0) -> Any:
    """Pytrees, one on each device, as one of arrays whose `axis` is split as `sharding` splits a first axis."""
    whole = NamedSharding(sharding.mesh, PartitionSpec(*[None] * axis, *sharding.spec))

    def join(*arrays: jax.Array) -> jax.Array:
        shape = list(arrays[0].shape)
        shape[axis] *= part_count(sharding)
        return jax.make_array_from_single_device_arrays(tuple(shape), whole, list(arrays))

    return jax.tree.map(join, *parts)


def looked_up(table: jax.Array, index: jax.Array) -> jax.Array:
    """`table[index]`. On an explicit mesh, JAX must be told that the result is split as the index is."""
    if KNOWS_MESHES and (sharding := jax.typeof(index).sharding).mesh.explicit_axes:
        return table.at[index].get(out_sharding=sharding)
    return table[index]


def one_device_at_a_time() -> AbstractContextManager[Any]:
    """Under the caller's `jax.set_mesh`, JAX would refuse to compute on a single device's arrays."""
    if not KNOWS_MESHES:
        return nullcontext()
    return jax.set_mesh(Mesh(np.empty((), object), ()))  # JAX before 0.10 does not take None for no mesh
