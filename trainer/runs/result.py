"""What `train` gives."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spillway import InvalidInputError
from spillway.protocol import require_int
from trainer.learning.agent import Player
from trainer.runs.curves import table_of


@dataclass(frozen=True)
class Result:
    agents: list[dict[str, float]]
    """Each agent's `seed`, swept settings and `variant`. The last of these changes slowest, and the seed fastest."""
    steps: np.ndarray
    """`[records]`: the environment steps that each agent had taken."""
    curves: dict[str, np.ndarray] = field(repr=False)
    """`[agents, records]`: `return`, the mean of the last 100 episodes, and each of the loss's metrics."""
    summary: dict[str, Any] = field(repr=False)
    """As in `summary.json`."""
    _policy: Any = field(repr=False)
    _player: Player = field(repr=False)
    _obs_types: Any = field(repr=False)

    @property
    def params(self) -> Any:
        """The network's. With more than one agent, each leaf has a first axis of agents."""
        return getattr(self._policy, "params", self._policy)

    def table(self) -> dict[str, np.ndarray]:
        """Columns with a row for each record and agent, for `pandas.DataFrame`."""
        return table_of(self.agents, self.steps, self.curves)

    def act(self, obs: Any, *, agent: int = 0, key: jax.Array | None = None, memory: Any = None) -> tuple[Any, Any]:
        """An agent's actions and next memory, for observations `[N, ...]` as stored. Without a key, the likeliest."""
        require_int("agent", agent, 0, len(self.agents) - 1)
        policy = jax.tree.map(lambda leaf: leaf[agent], self._policy) if len(self.agents) > 1 else self._policy
        obs = _as_in_training(obs, self._obs_types)
        no_memory = self._player.no_memory(len(jax.tree.leaves(obs)[0]))
        if memory is None:
            memory = no_memory
        elif no_memory is None or np.shape(memory) != no_memory.shape:
            expected = "None, since the policy is not recurrent" if no_memory is None else no_memory.shape
            raise InvalidInputError(f"memory has shape {np.shape(memory)}; expected {expected}")
        return self._player.choose(policy, obs, memory, key)


def _as_in_training(given: Any, example: Any) -> Any:
    """In the example's dtypes, with any number of rows. Left alone, a network may flatten rows of another shape."""
    given = jax.tree.map(jnp.asarray, given, is_leaf=_is_list_of_numbers)

    def fits(leaf: jax.Array, like: Any) -> bool:
        loses_fractions = jnp.issubdtype(leaf.dtype, jnp.floating) and not jnp.issubdtype(like.dtype, jnp.floating)
        return leaf.ndim > 0 and leaf.shape[1:] == like.shape[1:] and not loses_fractions

    has_structure = jax.tree.structure(given) == jax.tree.structure(example)  # type: ignore[operator]
    if not has_structure or not jax.tree.all(jax.tree.map(fits, given, example)):
        found = jax.tree.map(lambda leaf: _described(leaf.dtype, *leaf.shape), given)
        expected = jax.tree.map(lambda like: _described(like.dtype, "N", *like.shape[1:]), example)
        raise InvalidInputError(f"obs is {found}; expected {expected}")
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), given, example)


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))


def _described(dtype: Any, *shape: int | str) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"
