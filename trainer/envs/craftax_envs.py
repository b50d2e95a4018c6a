"""Craftax. Its own auto-reset loses the final observation, so this resets the envs itself."""

import importlib
import sys
from contextlib import redirect_stdout
from typing import Any

import jax
import jax.numpy as jnp
from craftax.craftax_env import make_craftax_env_from_name

from trainer.envs.interface import Actions, Step, where_envs

_ENVS_A_NEW_WORLD = 16


class CraftaxEnvs:
    """Making a world costs far more than a step, so each step makes a few, and the envs that ended draw from them."""

    def __init__(self, name: str, num_envs: int) -> None:
        self._env = make_craftax_env_from_name(name, auto_reset=False)
        self._params, self._num_envs = self._env.default_params, num_envs
        self.actions = Actions(int(self._env.action_space(self._params).n))
        if "Pixels" in name:
            # Now, since Craftax would otherwise make them under `jit`, and try to save tracers to its cache.
            game = "craftax_classic" if "Classic" in name else "craftax"
            with redirect_stdout(sys.stderr):
                importlib.import_module(f"craftax.{game}.constants").load_all_textures()

    def _worlds(self, key: jax.Array, count: int) -> tuple[Any, Any]:
        obs, state = jax.vmap(self._env.reset, (0, None))(jax.random.split(key, count), self._params)
        return state, obs

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return self._worlds(key, self._num_envs)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        step_key, reset_key = jax.random.split(key)
        step_all = jax.vmap(self._env.step, (0, 0, 0, None))
        obs, state, reward, done, _ = step_all(jax.random.split(step_key, self._num_envs), state, action, self._params)
        count = max(1, self._num_envs // _ENVS_A_NEW_WORLD)
        world = (jnp.cumsum(done) - 1) % count
        fresh = jax.tree.map(lambda leaf: leaf[world], self._worlds(reset_key, count))
        next_state, next_obs = where_envs(done, fresh, (state, obs))
        # Craftax has one flag for both ends. The episode terminated if it would have ended with time to spare.
        is_over = jax.vmap(self._env.is_terminal, (0, None))
        terminated = is_over(state.replace(timestep=jnp.zeros_like(state.timestep)), self._params)
        truncated = state.timestep >= self._params.max_timesteps
        return Step(next_state, next_obs, reward.astype(jnp.float32), terminated, truncated, obs)
