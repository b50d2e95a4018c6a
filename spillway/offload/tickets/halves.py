"""64-bit values cross between a compiled program and the host as pairs of uint32.

JAX would cut them to 32 bits under `with jax.enable_x64(True)`, since that does not reach the thread of a callback.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import bitcast_convert_type

_HALVES = {"int64": (2,), "uint64": (2,), "float64": (2,), "complex128": (2, 2)}  # the axes that a value becomes


def has_64_bits(value: Any) -> bool:
    return jnp.result_type(value).name in _HALVES


def shape_of(whole: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if not has_64_bits(whole):
        return whole
    return jax.ShapeDtypeStruct((*whole.shape, *_HALVES[whole.dtype.name]), jnp.uint32)


def split(array: Any) -> Any:
    if not has_64_bits(array):
        return array
    parts = jnp.stack([array.real, array.imag], axis=-1) if jnp.iscomplexobj(array) else array
    return bitcast_convert_type(parts, jnp.uint32)


def joined(halves: jax.Array, whole: jax.ShapeDtypeStruct) -> jax.Array:
    if not has_64_bits(whole):
        return halves
    if whole.dtype != np.complex128:
        return bitcast_convert_type(halves, whole.dtype)
    parts = bitcast_convert_type(halves, jnp.float64)
    return jax.lax.complex(parts[..., 0], parts[..., 1])


def calling(
    function: Callable[..., Sequence[Any]], arrays: Sequence[Any], results: Sequence[jax.ShapeDtypeStruct]
) -> Callable[..., Sequence[Any]]:
    """For the host: it takes and gives halves, and `function` takes values like `arrays` and gives `results`."""
    arguments = [jax.ShapeDtypeStruct(jnp.shape(array), jnp.result_type(array)) for array in arrays]
    results_in_halves = [shape_of(result) for result in results]

    def call(*halves: np.ndarray) -> Sequence[Any]:
        return list(map(_seen_as, function(*map(_seen_as, halves, arguments)), results_in_halves))

    return call


def _seen_as(values: Any, wanted: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.ravel(values).view(wanted.dtype).reshape(wanted.shape)
