"""gymnax environments, which reset themselves and report the observation before the reset."""

from typing import Any

import jax
import jax.numpy as jnp

from spillway import InvalidInputError
from trainer.envs.action_spaces import actions_of, native_actions
from trainer.envs.interface import Step


class GymnaxEnvs:
    def __init__(self, env: Any, params: Any, num_envs: int) -> None:
        self._env, self._params, self._num_envs = env, params, num_envs
        self._space = env.action_space(params)
        self.actions = actions_of(self._space)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = jax.vmap(self._env.reset, (0, None))(jax.random.split(key, self._num_envs), self._params)
        return state, obs

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        step_all = jax.vmap(self._env.step, (0, 0, 0, None))
        keys = jax.random.split(key, self._num_envs)
        obs, state, reward, *flags, info = step_all(keys, state, native_actions(self._space, action), self._params)
        if len(flags) != 2 or "final_observation" not in info:
            raise InvalidInputError(
                "the env's step must give terminated, truncated and info['final_observation'], as gymnax 1.1's does. "
                "With only `done`, a time limit cannot be told from an end; leave out any LegacyStepAPIWrapper"
            )
        terminated, truncated = flags
        reward = reward.reshape(self._num_envs).astype(jnp.float32)
        return Step(state, obs, reward, terminated.astype(bool), truncated.astype(bool), info["final_observation"])
