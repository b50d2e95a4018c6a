"""JAX devices, and copies between them and the host."""

import re
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import jax
import jax.experimental
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from spillway.protocol.errors import InvalidInputError

Device = Any  # jax.Device, which type checkers cannot see
Placement = Any  # where rows go: a device, or a NamedSharding that splits their first axis
Result = TypeVar("Result")

# JAX 0.4.38 has it only in `jax.experimental`, and the latest releases only in `jax`.
_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


def resolve(device: Device | Sharding | str) -> Placement:
    """`device` may also be a platform such as "gpu", which stands for its first device."""
    if isinstance(device, NamedSharding) and any(device.spec[1:]):
        raise InvalidInputError(f"device= can split only the first axis, which is the rows, not as in {device.spec}")
    if isinstance(device, NamedSharding):
        return NamedSharding(device.mesh, PartitionSpec(*device.spec[:1]))
    if isinstance(device, Sharding) and len(device.device_set) == 1:
        return first_of(device)
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str):
        raise InvalidInputError(f"device must be a jax.Device, a NamedSharding or a platform's name, not {device!r}")
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError as error:
        raise InvalidInputError(f"there is no device {device!r}: {error}") from None


def first_of(placement: Placement | Sharding) -> Device:
    if not isinstance(placement, Sharding):
        return placement
    return min(placement.addressable_devices, key=attrgetter("id"))


def only_device(array: jax.Array) -> Device | None:
    """None if the array is spread over several."""
    devices = array.devices()
    return next(iter(devices)) if len(devices) == 1 else None


def is_on_cpu(array: jax.Array) -> bool:
    return all(device.platform == "cpu" for device in array.devices())


def is_held_exactly(dtype: str) -> bool:
    """JAX packs dtypes of less than a byte and may narrow 64-bit ones, so that their bytes are not those stored."""
    if dtype in ("float128", "complex256") or re.fullmatch(r"u?int[124]|float[46]_.*", dtype):
        return False
    return jax.dtypes.canonicalize_dtype(dtype) == np.dtype(dtype)


def with_this_threads_dtypes(work: Callable[..., Result]) -> Callable[..., Result]:
    """For another thread, which would not know of the caller's `with jax.enable_x64(...)`."""
    is_on = jax.config.jax_enable_x64

    def in_that_mode(*arguments: Any) -> Result:
        with _enable_x64(is_on):
            return work(*arguments)

    return in_that_mode


def pin(array: jax.Array) -> jax.Array:
    """Start a copy to the host that donating `array` cannot spoil. `np.asarray` of the result waits for it."""
    return jax.device_put(array, array.sharding.with_memory_kind("pinned_host"), may_alias=False)


def to_device(arrays: Any, device: Device) -> Any:
    """JAX stages this through pinned memory itself. On the CPU it may not copy, so never write to them again."""
    return jax.device_put(arrays, device)


@partial(jax.jit, static_argnums=2)
def rows_from(tree: Any, start: int, count: int) -> Any:
    """One dispatch for all leaves, and one compilation for all starts."""
    return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, count), tree)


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
