"""The values that a user's loss is given: a pytree whose leaves have a first axis of variants."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spillway import InvalidInputError


def by_variant(loss_params: Any) -> tuple[Any, int]:
    """The pytree with NumPy leaves, and the length of their first axis."""
    arrays = jax.tree.map_with_path(_as_numbers, loss_params)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(arrays)} or {(1,)}
    if len(lengths) > 1 or lengths & {(), (0,)}:
        shapes = jax.tree.map(lambda leaf: list(leaf.shape), arrays)
        raise InvalidInputError(f"loss_params has shapes {shapes}; expected arrays with one first axis of variants")
    return arrays, lengths.pop()[0]


def _as_numbers(path: Any, leaf: Any) -> np.ndarray:
    name = f"loss_params{jax.tree_util.keystr(path)}"
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise InvalidInputError(f"{name} holds PRNG keys; pass jax.random.key_data of them, and wrap that in the loss")
    values = np.asarray(leaf)
    if not jnp.issubdtype(values.dtype, jnp.number) and values.dtype != bool:
        raise InvalidInputError(f"{name} has dtype {values.dtype}; expected numbers")
    _require_in_range(name, values)
    return values


def _require_in_range(name: str, values: np.ndarray) -> None:
    """Outside 64-bit mode, JAX narrows an array without a word: integers wrap round, and floats become infinite."""
    with np.errstate(over="ignore"):
        narrowed = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    is_integer = jnp.issubdtype(values.dtype, jnp.integer)
    is_lost = narrowed != values if is_integer else np.isinf(narrowed) != np.isinf(values)
    if is_lost.any():
        raise InvalidInputError(f"{name} holds {values[is_lost][0]}, which does not fit JAX's {narrowed.dtype}")
