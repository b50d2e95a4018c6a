"""Calling a simulator on the host from a compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback


def from_host(function: Callable[..., Any], types: Any, *arguments: Any) -> Any:
    """As `io_callback`, but the results are converted to `types`.

    `with jax.enable_x64(True)` does not reach the thread of a callback, where JAX would then cut 64-bit values. So they
    cross as pairs of uint32.
    """

    def call(*given: Any) -> Any:
        return jax.tree.map(_in_halves, types, function(*given))

    return jax.tree.map(_whole, types, io_callback(call, jax.tree.map(_type_in_halves, types), *arguments))


def _type_in_halves(wanted: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*wanted.shape, 2), np.uint32) if wanted.dtype.itemsize == 8 else wanted


def _in_halves(wanted: jax.ShapeDtypeStruct, values: Any) -> np.ndarray:
    array = np.asarray(values, wanted.dtype)
    return array[..., None].view(np.uint32) if wanted.dtype.itemsize == 8 else array


def _whole(wanted: jax.ShapeDtypeStruct, halves: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(halves, wanted.dtype) if wanted.dtype.itemsize == 8 else halves
