"""The returns of the latest episodes, kept on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

WINDOW = 100


class Episodes(NamedTuple):
    running: jax.Array  # [N] return so far of each env's episode
    latest: jax.Array  # [WINDOW] finished returns, oldest first, NaN until there are enough

    @classmethod
    def start(cls, num_envs: int) -> "Episodes":
        return cls(jnp.zeros(num_envs, jnp.float32), jnp.full(WINDOW, jnp.nan, jnp.float32))

    def after(self, reward: jax.Array, ended: jax.Array) -> "Episodes":
        """Take in a rollout's rewards and episode ends, `[T, N]` each."""

        def step(running: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            total = running + inputs[0]
            return jnp.where(inputs[1], 0.0, total), total

        running, totals = jax.lax.scan(step, self.running, (reward, ended))
        ended_so_far = jnp.cumsum(jnp.concatenate([jnp.ones(WINDOW, bool), ended.reshape(-1)]))
        last = jnp.searchsorted(ended_so_far, ended_so_far[-1] - jnp.arange(WINDOW)[::-1])
        return Episodes(running, jnp.concatenate([self.latest, totals.reshape(-1)])[last])
