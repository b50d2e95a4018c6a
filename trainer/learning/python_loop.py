"""Gradient steps as a loop in Python, for what a compiled loop cannot do, or does slowly."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from trainer.settings.run import RunConfig


def leaves_the_loop(config: RunConfig) -> bool:
    """On the CPU, XLA has quick kernels for a convolution's gradient only outside compiled loops.

    They round differently, and a seed must keep giving its parameters. So they have to be asked for.
    """
    return config.fast_convolutions and jax.default_backend() == "cpu"


def scan_in_python(step: Callable[..., Any], carry: Any, inputs: Iterable[Any], axis: int = 0) -> tuple[Any, Any]:
    """Like `lax.scan` of a compiled `step`. Its outputs are stacked along `axis`."""
    outputs = []
    for x in inputs:
        carry, y = jax.block_until_ready(step(carry, x))  # or dispatch would run ahead and fill the memory
        outputs.append(y)
    return carry, jax.tree.map(lambda *ys: np.stack(ys, axis), *outputs)


def unstacked(tree: Any, axis: int = 0) -> Iterator[Any]:
    return (_at(tree, index, axis) for index in range(jax.tree.leaves(tree)[0].shape[axis]))


@partial(jax.jit, static_argnums=2)
def _at(tree: Any, index: int, axis: int) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, axis, keepdims=False), tree)
