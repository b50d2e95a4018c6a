"""The policy and value networks, and the distributions over actions."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.envs import Actions
from trainer.learning.networks import Encoder, Gru, Mlp
from trainer.settings.ppo import PpoConfig

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Categorical(NamedTuple):
    log_probs: jax.Array  # [N, choices]

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, self.log_probs)

    def mode(self) -> jax.Array:
        return self.log_probs.argmax(axis=1)

    def log_prob(self, action: jax.Array) -> jax.Array:
        return jnp.take_along_axis(self.log_probs, action[:, None], axis=1)[:, 0]

    def entropy(self) -> jax.Array:
        return -jnp.sum(jnp.exp(self.log_probs) * self.log_probs, axis=1)


class Gaussian(NamedTuple):
    mean: jax.Array  # [N, size]
    log_std: jax.Array  # [N, size]

    def sample(self, key: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        deviations = (action - self.mean) * jnp.exp(-self.log_std)
        return -jnp.sum(0.5 * deviations**2 + self.log_std + _LOG_SQRT_2PI, axis=1)

    def entropy(self) -> jax.Array:
        return jnp.sum(0.5 + self.log_std + _LOG_SQRT_2PI, axis=1)


class ActorCritic(nn.Module):
    """Observations `[N, ...]` to a distribution over `N` actions, values `[N]`, and the next memory if there is one."""

    actions: Actions
    config: PpoConfig

    @nn.compact
    def __call__(
        self, obs: Any, memory: jax.Array | None = None, ended: jax.Array | None = None
    ) -> tuple[Categorical | Gaussian, jax.Array, jax.Array | None]:
        config = self.config
        x = Encoder(config.network)(obs)
        if memory is not None:
            x, memory = Gru()(x, memory, jnp.zeros(len(x), bool) if ended is None else ended)
        outputs = Mlp(config.hidden_sizes, config.activation, self.actions.size, 0.01, name="policy")(x)
        value = Mlp(config.hidden_sizes, config.activation, 1, name="value")(x)[:, 0]
        if not self.actions.continuous:
            return Categorical(nn.log_softmax(outputs)), value, memory
        log_std = self.param("log_std", nn.initializers.zeros, (self.actions.size,))
        return Gaussian(outputs, jnp.broadcast_to(log_std, outputs.shape)), value, memory
