"""The policy and value networks, and the distributions over actions."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.envs import Actions

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Categorical(NamedTuple):
    log_probs: jax.Array  # [N, choices]

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, self.log_probs)

    def log_prob(self, action: jax.Array) -> jax.Array:
        return jnp.take_along_axis(self.log_probs, action[:, None], axis=1)[:, 0]

    def entropy(self) -> jax.Array:
        return -jnp.sum(jnp.exp(self.log_probs) * self.log_probs, axis=1)


class Gaussian(NamedTuple):
    mean: jax.Array  # [N, size]
    log_std: jax.Array  # [N, size]

    def sample(self, key: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def log_prob(self, action: jax.Array) -> jax.Array:
        deviations = (action - self.mean) * jnp.exp(-self.log_std)
        return -jnp.sum(0.5 * deviations**2 + self.log_std + _LOG_SQRT_2PI, axis=1)

    def entropy(self) -> jax.Array:
        return jnp.sum(0.5 + self.log_std + _LOG_SQRT_2PI, axis=1)


class Mlp(nn.Module):
    hidden_sizes: tuple[int, ...]
    outputs: int
    output_scale: float

    @nn.compact
    def __call__(self, obs: Any) -> jax.Array:
        x = jnp.concatenate([leaf.reshape(len(leaf), -1).astype(jnp.float32) for leaf in jax.tree.leaves(obs)], axis=1)
        for size in self.hidden_sizes:
            x = nn.relu(nn.Dense(size, kernel_init=nn.initializers.orthogonal(math.sqrt(2)))(x))
        return nn.Dense(self.outputs, kernel_init=nn.initializers.orthogonal(self.output_scale))(x)


class ActorCritic(nn.Module):
    """Observations `[N, ...]` to a distribution over `N` actions, and values `[N]`."""

    actions: Actions
    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, obs: Any) -> tuple[Categorical | Gaussian, jax.Array]:
        outputs = Mlp(self.hidden_sizes, self.actions.size, 0.01, name="policy")(obs)
        value = Mlp(self.hidden_sizes, 1, 1.0, name="value")(obs)[:, 0]
        if not self.actions.continuous:
            return Categorical(nn.log_softmax(outputs)), value
        log_std = self.param("log_std", nn.initializers.zeros, (self.actions.size,))
        return Gaussian(outputs, jnp.broadcast_to(log_std, outputs.shape)), value
