"""Craftax's symbolic game behind the trainer's interface for environments."""

from typing import Any

import jax
import jax.numpy as jnp

from trainer.envs import Actions, Step

_ENVS_A_NEW_WORLD = 16


class CraftaxEnvs:
    """Making a world costs far more than a step, so each step makes a few, and the envs that ended draw from them."""

    def __init__(self, num_envs: int) -> None:
        from craftax.craftax_env import make_craftax_env_from_name

        self._env = make_craftax_env_from_name("Craftax-Symbolic-v1", auto_reset=False)
        self._params, self._num_envs = self._env.default_params, num_envs
        self.actions = Actions(int(self._env.action_space(self._params).n), continuous=False)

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

        def restarted(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(done.reshape(-1, *[1] * (old.ndim - 1)), new[world], old)

        next_state, next_obs = jax.tree.map(restarted, self._worlds(reset_key, count), (state, obs))
        truncated = state.timestep >= self._params.max_timesteps
        return Step(next_state, next_obs, reward.astype(jnp.float32), done & ~truncated, truncated, obs)
