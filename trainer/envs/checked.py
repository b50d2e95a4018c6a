"""The boundary between any environment and the algorithms, which can then rely on dtypes and shapes."""

import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spillway import InvalidInputError
from trainer.envs.faults import Fault, Watch, Watcher
from trainer.envs.interface import Actions, Envs, Step
from trainer.envs.masks import MASK, mask_in

log = logging.getLogger("spillway")


class _Watched(NamedTuple):
    state: Any
    watch: Watch


class CheckedEnvs:
    """Steps have bool flags and float32 rewards of shape `[N]`, and the state and observations keep their types."""

    def __init__(self, envs: Envs, num_envs: int, *, mask_actions: bool = False, is_trusted: bool = False) -> None:
        """Trusted envs are not watched for values that are not finite, which would cost small tasks some speed."""
        if not isinstance(envs.actions, Actions):
            raise InvalidInputError(f"the env's actions are {envs.actions!r}; expected a trainer.envs.Actions")
        self.actions, self.restorable = envs.actions, getattr(envs, "restorable", True)
        self._envs, self._num_envs = envs, num_envs
        key = jax.random.key(0)
        first = jax.eval_shape(envs.reset, key)
        if is_trusted:  # their steps change no dtype, so this trace can have the types of later ones, which reuse it
            first = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=False), first)
        step = jax.eval_shape(lambda state: _as_step(envs.step(key, state, self._any_action())), first[0])
        self._state_types = _common_types("state", first[0], step.state)
        self.obs_types = _common_types("obs", first[1], step.obs)
        self.has_final_obs = step.final_obs is not None
        if self.has_final_obs:
            _common_types("final_obs", step.obs, step.final_obs, other="obs")
        example = jax.eval_shape(self._normalised, step)
        self._check_mask(mask_actions)
        self._watcher = None if is_trusted else Watcher(self.actions, mask_actions, example)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state, obs = self._envs.reset(key)
        state, obs = _cast(state, self._state_types), _cast(obs, self.obs_types)
        return _Watched(state, self._watcher.after_reset(obs)) if self._watcher else state, obs

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        step = self._normalised(_as_step(self._envs.step(key, self.saved(state), action)))
        if not self._watcher:
            return step
        return step._replace(state=_Watched(step.state, self._watcher.after_step(state.watch, action, step)))

    def close(self) -> None:
        if hasattr(self._envs, "close"):
            self._envs.close()

    def faults(self, state: Any, first_step: int) -> dict[int, Fault]:
        """Each agent's first since `reset`, which was at `first_step`."""
        return self._watcher.first_faults(state.watch, first_step) if self._watcher else {}

    def saved(self, state: Any) -> Any:
        """The part of a state that belongs in a checkpoint."""
        return state.state if self._watcher else state

    def restored(self, saved: Any, after_reset: Any) -> Any:
        return after_reset._replace(state=saved) if self._watcher else saved

    def _any_action(self) -> jax.Array:
        size = self.actions.size
        if self.actions.continuous:
            return jnp.zeros((self._num_envs, size))
        return jnp.zeros((self._num_envs, *jnp.shape(jnp.asarray(size))), int)

    def _normalised(self, step: Step) -> Step:
        return Step(
            _cast(step.state, self._state_types),
            _cast(step.obs, self.obs_types),
            self._one_for_each_env("reward", step.reward).astype(jnp.float32),
            self._one_for_each_env("terminated", step.terminated).astype(bool),
            self._one_for_each_env("truncated", step.truncated).astype(bool),
            _cast(step.final_obs, self.obs_types) if self.has_final_obs else None,
        )

    def _one_for_each_env(self, name: str, values: Any) -> jax.Array:
        if not hasattr(values, "shape") or values.shape not in ((), (self._num_envs,), (self._num_envs, 1)):
            raise InvalidInputError(f"the env's {name} is {_described(values)}; expected [{self._num_envs}] values")
        return jnp.broadcast_to(values.reshape(-1), self._num_envs)

    def _check_mask(self, mask_actions: bool) -> None:
        mask = jax.eval_shape(mask_in, self.obs_types)
        if not mask_actions:
            if mask is not None:
                log.warning("The observations have an %s, which is not applied without --mask-actions.", MASK)
        elif self.actions.continuous:
            raise InvalidInputError("--mask-actions needs discrete actions, and the env's are continuous")
        elif mask is None:
            raise InvalidInputError(f"--mask-actions needs an {MASK!r} in the observations, or in Gymnasium's info")
        elif mask.shape[1] != self.actions.outputs:
            raise InvalidInputError(
                f"the env's {MASK} has {mask.shape[1]} values; expected {self.actions.outputs}, one for each action"
            )


def _as_step(result: Any) -> Step:
    if not isinstance(result, tuple) or len(result) != len(Step._fields):
        raise InvalidInputError(f"the env's step gave no trainer.envs.Step; expected {', '.join(Step._fields)}")
    state, obs, *numbers, final_obs = result
    reward, terminated, truncated = (jnp.asarray(one) if isinstance(one, int | float) else one for one in numbers)
    return Step(state, obs, reward, terminated, truncated, final_obs)


def _common_types(name: str, first: Any, second: Any, other: str = "what reset gave") -> Any:
    """Shapes and dtypes that hold the values of both trees."""
    if jax.tree.map(jnp.shape, first) != jax.tree.map(jnp.shape, second):
        raise InvalidInputError(f"the env's {name} is {_described(second)}, but {other} is {_described(first)}")

    def common(one: Any, another: Any) -> jax.ShapeDtypeStruct:
        dtype = one.dtype if one.dtype == another.dtype else jnp.result_type(one, another)
        return jax.ShapeDtypeStruct(one.shape, dtype)

    return jax.tree.map(common, first, second)


def _cast(tree: Any, types: Any) -> Any:
    return jax.tree.map(lambda leaf, wanted: jnp.asarray(leaf, wanted.dtype), tree, types)


def _described(tree: Any) -> str:
    return str(jax.tree.map(lambda leaf: list(jnp.shape(leaf)), tree))
