"""The order in which an iteration's epochs visit the rows."""

import jax
import jax.numpy as jnp

from trainer.learning.moments import Mean
from trainer.ppo.state import Boundary, Targets
from trainer.settings.ppo import PpoConfig


def shuffle(
    config: PpoConfig,
    mean_of_all: Mean,
    micro_batch_size: int,
    key: jax.Array,
    advantages: jax.Array,
    values: jax.Array,
    boundary: Boundary,
) -> tuple[jax.Array, Targets, jax.Array]:
    """The positions for all epochs and their targets, as `[micro-batches, size]`, and the next key.

    What is shuffled is sequences, which are single steps for a policy without memory.
    """
    key, shuffle_key = jax.random.split(key)
    length, num_envs = config.sequence_length, config.rollout_envs
    permute = jax.vmap(lambda key: jax.random.permutation(key, config.rollout_rows // length))
    order = permute(jax.random.split(shuffle_key, config.epochs)).reshape(-1, micro_batch_size // length)
    sequence, env = jnp.divmod(order, num_envs)
    steps = sequence[..., None] * length + jnp.arange(length)[None, None]
    positions = (steps * num_envs + env[..., None]).reshape(len(order), -1)
    # Standardised over whole minibatches, so that the micro-batch size changes nothing but rounding.
    by_minibatch = advantages.reshape(-1)[positions].reshape(-1, config.minibatch_size)
    targets = Targets(
        standardised(by_minibatch, mean_of_all).reshape(positions.shape),
        (advantages + values).reshape(-1)[positions],
        boundary.memories[env, sequence] if config.recurrent else None,
    )
    return positions, targets, key


def standardised(values: jax.Array, mean_of_all: Mean) -> jax.Array:
    """Zero mean and unit variance along the last axis, and over all processes."""
    centred = values - mean_of_all(values.mean(-1, keepdims=True))
    return centred / (jnp.sqrt(mean_of_all(jnp.square(centred).mean(-1, keepdims=True))) + 1e-8)
