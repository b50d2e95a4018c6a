"""Copies between the host and a JAX device. They go through pinned memory, which is many times faster on a GPU."""

from typing import Any

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding

from store_server.protocol.errors import InvalidInputError

Device = Any  # jax.Device, which type checkers cannot see


def resolve(device: Device | str) -> Device:
    """A device, or the first of a platform such as "gpu"."""
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str):
        raise InvalidInputError(f"device must be a jax.Device or a platform's name, not {device!r}")
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError as error:
        raise InvalidInputError(f"there is no device {device!r}: {error}") from None


def only_device(array: jax.Array) -> Device | None:
    """None if the array is spread over several."""
    devices = array.devices()
    return next(iter(devices)) if len(devices) == 1 else None


def pin(array: jax.Array) -> jax.Array:
    """Start a copy to the host that donating `array` cannot spoil. `np.asarray` of the result waits for it."""
    return jax.device_put(array, array.sharding.with_memory_kind("pinned_host"), may_alias=False)


def to_device(array: np.ndarray, device: Device) -> jax.Array:
    """On the CPU the result may share `array`'s memory, so the caller must not write to it again."""
    if device.platform == "cpu":
        return jax.device_put(array, device)
    return through_pinned(array, device)


def through_pinned(array: np.ndarray, device: Device) -> jax.Array:
    pinned = jax.device_put(array, SingleDeviceSharding(device, memory_kind="pinned_host"))
    return jax.device_put(pinned, SingleDeviceSharding(device, memory_kind="device"))


def require_representable(name: str, array: np.ndarray) -> None:
    """JAX has no long doubles and, unless 64-bit mode is on, cuts 64-bit integers to 32 bits without a word."""
    if array.dtype.name in ("float128", "complex256"):
        raise InvalidInputError(
            f"field {name!r} is {array.dtype}, which JAX lacks; read it without device=", field=name
        )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and dtype != array.dtype and (array.astype(dtype) != array).any():
        raise InvalidInputError(
            f"field {name!r} has {array.dtype} values that do not fit JAX's {dtype}; "
            "read it without device=, or turn on jax_enable_x64",
            field=name,
        )
