"""Batches of environments behind the interface that the algorithms use."""

import difflib
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import gymnax
import jax
import jax.numpy as jnp
from gymnax.environments import spaces

from store_server.protocol.errors import InvalidInputError


class Step(NamedTuple):
    """What one step of `N` envs gives. An env whose episode ended has already been reset."""

    state: Any
    obs: Any
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    final_obs: Any
    """The observation before any reset."""


@dataclass(frozen=True)
class Actions:
    """One of `size` choices, or a vector of `size` numbers."""

    size: int
    continuous: bool


class Envs(Protocol):
    actions: Actions

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """The state and the observations."""

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step: ...


class GymnaxEnvs:
    def __init__(self, env: Any, params: Any, num_envs: int) -> None:
        self._env, self._params, self._num_envs = env, params, num_envs
        self._space = env.action_space(params)
        if isinstance(self._space, spaces.Discrete):
            self.actions = Actions(int(self._space.n), continuous=False)
        elif isinstance(self._space, spaces.Box):
            self.actions = Actions(jnp.zeros(self._space.shape).size, continuous=True)
        else:
            raise InvalidInputError(f"{env.name} has {type(self._space).__name__} actions; expected Discrete or Box")

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = jax.vmap(self._env.reset, (0, None))(jax.random.split(key, self._num_envs), self._params)
        return state, obs

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        if self.actions.continuous:
            action = jnp.clip(action.reshape(-1, *self._space.shape), self._space.low, self._space.high)
        step_all = jax.vmap(self._env.step, (0, 0, 0, None))
        obs, state, reward, terminated, truncated, info = step_all(
            jax.random.split(key, self._num_envs), state, action, self._params
        )
        reward = reward.reshape(self._num_envs).astype(jnp.float32)
        return Step(state, obs, reward, terminated.astype(bool), truncated.astype(bool), info["final_observation"])


def make_envs(name: str, num_envs: int) -> Envs:
    if name not in gymnax.registered_envs:
        near = difflib.get_close_matches(name, gymnax.registered_envs, cutoff=0.4) or gymnax.registered_envs
        raise InvalidInputError(f"--env {name!r} is not a gymnax environment; did you mean {', '.join(near)}?")
    env, params = gymnax.make(name)
    return GymnaxEnvs(env, params, num_envs)
