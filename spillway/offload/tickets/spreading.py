"""Running a function of rows once for each device, and once for all the agents of a `vmap`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.sharding import PartitionSpec

from spillway.client.shardings import KNOWS_MESHES

OfRows = Callable[[list[jax.Array], jax.Array], jax.Array]


def manual_axes() -> tuple[str, ...]:
    """Those of the `shard_map` that is being traced."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes) if KNOWS_MESHES else ()


def shard_number() -> jax.Array:
    return jnp.uint32(jax.lax.axis_index(axes) if (axes := manual_axes()) else 0)


def spread(function: OfRows, arrays: list[jax.Array], number: Any, leading_axes: int) -> jax.Array:
    """Call `function` with `[count, width, ...]` arrays and a number, for a result of `[count, width, ...]`.

    The arrays and the result given here have `leading_axes` axes in place of `width`. There the function sees one
    device's part of them, with the agents of any `vmap` side by side.
    """

    def flattened(arrays: list[jax.Array], number: jax.Array) -> jax.Array:
        count, *leading = arrays[0].shape[: 1 + leading_axes]
        flat = [array.reshape(count, math.prod(leading), *array.shape[1 + leading_axes :]) for array in arrays]
        result = _for_all_agents(function)(flat, number)
        return _varying_like(arrays[0], result.reshape(count, *leading, *result.shape[2:]))

    return _on_each_device(flattened, arrays, jnp.uint32(number), leading_axes)


def _for_all_agents(function: OfRows) -> OfRows:
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def side_by_side(agents: int, is_batched: Any, arrays: list[jax.Array], number: jax.Array) -> tuple[Any, bool]:
        def merged(array: jax.Array, batched: bool) -> jax.Array:
            array = array if batched else jnp.broadcast_to(array, (agents, *array.shape))
            return jax.lax.collapse(array.swapaxes(0, 1), 1, 3)

        arrays, number = list(map(merged, arrays, is_batched[0])), number[0] if is_batched[1] else number
        result = _on_each_device(wrapped, arrays, number, 1)  # only now does it show if the agents are split
        count, width, *row = result.shape
        return result.reshape(count, agents, width // agents, *row).swapaxes(0, 1), True

    return wrapped


def _varying_like(source: jax.Array, result: jax.Array) -> jax.Array:
    """`shard_map` takes a callback's result to be the same on all devices, and would then not add up gradients."""
    return jnp.where(jnp.zeros_like(source, bool, ()), result, result) if manual_axes() else result


def _on_each_device(function: OfRows, arrays: list[jax.Array], number: jax.Array, leading_axes: int) -> jax.Array:
    if not KNOWS_MESHES:
        return function(arrays, number)
    sharding = jax.typeof(arrays[0]).sharding
    mesh = sharding.mesh if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_abstract_mesh()
    free_axes = [axis for axis in mesh.axis_names if _is_free(mesh, axis)]
    if not free_axes:
        return function(arrays, number)
    if mesh.explicit_axes:
        spec = PartitionSpec(*sharding.spec[: 1 + leading_axes])
        arrays = [jax.reshard(array, sharding.update(spec=spec)) for array in arrays]
    else:
        spec = _automatic_spec(mesh, free_axes, arrays[0].shape[: 1 + leading_axes])
    specs: dict[str, Any] = {"in_specs": (spec, PartitionSpec()), "out_specs": spec}
    return jax.shard_map(function, mesh=mesh, axis_names=set(free_axes), check_vma=False, **specs)(arrays, number)


def _is_free(mesh: Any, axis: str) -> bool:
    """A `vmap` takes the explicit axis that its agents are split over. Only the refusal of a `shard_map` shows that."""
    if axis not in mesh.explicit_axes:
        return axis not in mesh.manual_axes
    try:
        jax.eval_shape(jax.shard_map(lambda: (), mesh=mesh, axis_names={axis}, in_specs=(), out_specs=()))
    except ValueError:
        return False
    return True


def _automatic_spec(mesh: Any, axes: list[str], shape: tuple[int, ...]) -> PartitionSpec:
    """Only XLA will know how the rows are split. Usually it is the last leading axis: the envs, or a minibatch."""
    while axes and (len(shape) == 1 or shape[-1] % math.prod(mesh.shape[axis] for axis in axes)):
        axes = axes[:-1]
    return PartitionSpec(*[None] * (len(shape) - 1), tuple(axes) or None)
