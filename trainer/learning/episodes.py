"""Sums over episodes, kept on the device."""

import jax
import jax.numpy as jnp

WINDOW = 100


def no_returns() -> jax.Array:
    """The `[WINDOW]` latest returns, oldest first, are NaN until that many episodes have ended."""
    return jnp.full(WINDOW, jnp.nan, jnp.float32)


def add_step(
    total: jax.Array, reward: jax.Array, ended: jax.Array, discount: jax.Array | float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """The sum that the next step starts from, and the sum with this step's reward."""
    total = discount * total + reward
    return jnp.where(ended, 0.0, total), total


def running_totals(
    start: jax.Array, reward: jax.Array, ended: jax.Array, discount: jax.Array | float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """`add_step` over `[T, N]` arrays."""
    return jax.lax.scan(lambda total, step: add_step(total, *step, discount), start, (reward, ended))


def latest_returns(earlier: jax.Array, totals: jax.Array, ended: jax.Array) -> jax.Array:
    """The window of returns after a rollout with these `[T, N]` running totals."""
    ended_so_far = jnp.cumsum(jnp.concatenate([jnp.ones(WINDOW, bool), ended.reshape(-1)]))
    last = jnp.searchsorted(ended_so_far, ended_so_far[-1] - jnp.arange(WINDOW)[::-1])
    return jnp.concatenate([earlier, totals.reshape(-1)])[last]
