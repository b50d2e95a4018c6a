"""Running means and variances, for normalising observations and rewards."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Mean = Callable[[Any], Any]  # over the processes that train together

_MOST_DEVIATIONS = 10.0


class Moments(NamedTuple):
    """Of a pytree of `[rows, ...]` arrays, along their first axis."""

    batches: jax.Array
    mean: Any
    variance: Any

    @classmethod
    def start(cls, batch: Any) -> "Moments":
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:], jnp.float32), batch)
        return cls(jnp.zeros((), jnp.int32), zeros, jax.tree.map(jnp.ones_like, zeros))

    def after(self, batch: Any, mean_of_all: Mean) -> "Moments":
        """All batches weigh the same."""
        share = 1 / (self.batches + 1)
        batch = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), batch)
        mean = mean_of_all(jax.tree.map(lambda leaf: leaf.mean(0), batch))
        variance = mean_of_all(jax.tree.map(lambda leaf, centre: jnp.square(leaf - centre[None]).mean(0), batch, mean))

        def pooled(old: jax.Array, new: jax.Array, old_mean: jax.Array, new_mean: jax.Array) -> jax.Array:
            return old + share * (new - old) + share * (1 - share) * jnp.square(new_mean - old_mean)

        return Moments(
            self.batches + 1,
            jax.tree.map(lambda old, new: old + share * (new - old), self.mean, mean),
            jax.tree.map(pooled, self.variance, variance, self.mean, mean),
        )

    def standardised(self, batch: Any) -> Any:
        """Integer leaves, such as pixels, stay as they are."""

        def standardise(leaf: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
            is_real = jnp.issubdtype(leaf.dtype, jnp.floating)
            return _scaled(leaf - jax.lax.broadcast_to_rank(mean, leaf.ndim), variance) if is_real else leaf

        return jax.tree.map(standardise, batch, self.mean, self.variance)

    def scaled(self, batch: Any) -> Any:
        return jax.tree.map(_scaled, batch, self.variance)


def _scaled(values: jax.Array, variance: jax.Array) -> jax.Array:
    scale = jax.lax.broadcast_to_rank(jax.lax.rsqrt(variance + 1e-8), values.ndim)
    return jnp.clip(values * scale, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
