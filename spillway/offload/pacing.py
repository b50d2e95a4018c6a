"""Keeping Python from running ahead of the device. Each step that waits in the device's queue holds its rows."""

from typing import Any

import jax
import numpy as np

from spillway.client.devices import Placement, to_device
from spillway.client.leaves import is_sharding
from spillway.client.shardings import replicated


def marker(placement: Placement) -> jax.Array:
    """An array that is ready once the work dispatched so far is done, since a device runs programs in order."""
    on_each_device = replicated(placement) if is_sharding(placement) else placement
    return _negated(to_device(np.float32(0), on_each_device))


def wait_for(results: Any) -> None:
    """Afterwards, the rows that they were computed from take no memory."""
    jax.block_until_ready(results)
    device = jax.local_devices()[0]
    if device.platform == "cpu":  # where the rows are a NumPy array's memory
        # JAX lets go of that only at its next transfer, by when the next rows have taken new memory.
        to_device(np.empty(0, np.uint8), device)


@jax.jit
def _negated(value: jax.Array) -> jax.Array:
    return -value
