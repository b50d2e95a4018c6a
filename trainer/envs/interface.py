"""What an algorithm asks of a batch of environments."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp


class Step(NamedTuple):
    """What one step of `N` envs gives. An env whose episode ended has already been reset."""

    state: Any
    obs: Any
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    final_obs: Any
    """The observation before any reset."""

    @property
    def ended(self) -> jax.Array:
        return self.terminated | self.truncated


@dataclass(frozen=True)
class Actions:
    """One of `size` choices, or a vector of `size` numbers."""

    size: int
    continuous: bool = False


@runtime_checkable
class Envs(Protocol):
    """Both methods run under `jit` and `vmap`. Observations are any pytree of `[N, ...]` arrays."""

    actions: Actions

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """The state and the observations."""

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step: ...


def where_envs(chosen: jax.Array, these: Any, others: Any) -> Any:
    """`jnp.where` along the first axis of two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b), these, others)


def cleared(chosen: jax.Array, tree: Any) -> Any:
    return where_envs(chosen, jax.tree.map(jnp.zeros_like, tree), tree)
