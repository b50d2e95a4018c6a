"""What an algorithm asks of a batch of environments."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from spillway import InvalidInputError
from spillway.protocol import require_int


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
    """One of `size` choices, or a vector of `size` numbers. A tuple of sizes is MultiDiscrete: one choice from each."""

    size: int | tuple[int, ...]
    continuous: bool = False

    def __post_init__(self) -> None:
        sizes = tuple(require_int("the size of an action", size, 1) for size in np.ravel(self.size).tolist())
        if not sizes:
            raise InvalidInputError("MultiDiscrete actions need at least one size")
        # Plain integers, since a list or an array could not be part of a network's settings.
        object.__setattr__(self, "size", sizes if np.ndim(self.size) else sizes[0])
        if self.continuous and isinstance(self.size, tuple):
            raise InvalidInputError(f"continuous actions have one size, the length of their vector, not {self.size}")

    @property
    def outputs(self) -> int:
        """How many logits or means a network must give."""
        return int(np.sum(self.size))


@runtime_checkable
class Envs(Protocol):
    """Both methods run under `jit` and `vmap`. Observations are any pytree of `[N, ...]` arrays.

    Two more members are optional. `close()` is called at the end of a run, after which another run may call `reset`.
    `restorable = False` says that the true state is outside JAX, so that no checkpoint or second device can hold it.
    """

    actions: Actions

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """The state and the observations."""

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step: ...


def where_envs(chosen: jax.Array, these: Any, others: Any) -> Any:
    """`jnp.where` along the first axis of two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b), these, others)


def cleared(chosen: jax.Array, tree: Any) -> Any:
    return where_envs(chosen, jax.tree.map(jnp.zeros_like, tree), tree)
