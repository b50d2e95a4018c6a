"""Action masks. A mask is a part of the observation, so it is stored and fetched with it."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.envs.interface import Actions

MASK = "action_mask"
_NEVER = -1e30  # with minus infinity, the entropy and its gradient would be NaN


def mask_in(obs: Any) -> jax.Array | None:
    """`[N, outputs]`, which is true where an action is allowed. None if the observations have no mask."""
    mask = obs.get(MASK) if isinstance(obs, Mapping) else getattr(obs, MASK, None)
    if mask is None:
        return None
    return jnp.concatenate([part.reshape(len(part), -1) != 0 for part in jax.tree.leaves(mask)], axis=1)


def masked(logits: jax.Array, obs: Any) -> jax.Array:
    allowed = mask_in(obs)
    assert allowed is not None
    return jnp.where(allowed, logits, _NEVER)


def without_minus_infinity(logits: jax.Array) -> jax.Array:
    """For a network that rules out actions itself. They stay likelier than masked ones, so a mask has the last word."""
    return jnp.maximum(logits, _NEVER / 2)


def by_choice(outputs: jax.Array, actions: Actions) -> list[jax.Array]:
    """`[N, outputs]` as one array for each of the choices that make up an action."""
    return jnp.split(outputs, np.cumsum(actions.size)[:-1], axis=1)
