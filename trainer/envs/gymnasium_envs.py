"""Gymnasium vector environments. They step on the host, called back from the same compiled loop as any others."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from spillway import InvalidInputError
from trainer.envs.action_spaces import actions_of, native_actions
from trainer.envs.final_observations import LossDetector, keep_final_observations
from trainer.envs.host_calls import from_host
from trainer.envs.interface import Step
from trainer.envs.masks import MASK

_NUMBER = jax.ShapeDtypeStruct((), np.int32)


class GymnasiumEnvs:
    """Each reset starts a vector env of its own, so that every agent of a population has one.

    The state is its number. Passing that from step to step also keeps the callbacks in order, which JAX's own
    ordering cannot do under `vmap`.
    """

    restorable = False

    def __init__(self, first: VectorEnv, make_another: Callable[[], VectorEnv]) -> None:
        mode = AutoresetMode(first.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if mode != AutoresetMode.SAME_STEP:
            raise InvalidInputError(
                f"the vector env resets in {mode.value} mode, which would put steps between episodes into the rollout; "
                "make it with autoreset_mode='SameStep'"
            )
        self._unused, self._make_another = [first], make_another
        self._started: list[VectorEnv] = []
        self._num_envs = first.num_envs
        self._action_space: Any = first.single_action_space
        self.actions = actions_of(self._action_space)
        self._obs_spaces = _leaf_spaces(first.single_observation_space)
        self._is_mask_in_info = False
        self._loss_detector = LossDetector(first)

    def observe_the_mask_in_info(self) -> None:
        """If there is one, as in Taxi, observations become a dict of `observation` and the mask."""
        is_observed = isinstance(self._obs_spaces, dict) and MASK in self._obs_spaces
        if not is_observed and MASK in (info := _by_key(self._unused[0].reset(seed=0)[1])):
            mask_space = spaces.MultiBinary(_flat_mask(info[MASK][0]).size)
            self._obs_spaces, self._is_mask_in_info = {"observation": self._obs_spaces, MASK: mask_space}, True

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        number, obs = from_host(self._start, (_NUMBER, self._obs_types()), jax.random.randint(key, (), 0, 2**30))
        return number, self._encoded(obs)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        reward, flags = (jax.ShapeDtypeStruct((self._num_envs,), dtype) for dtype in (np.float32, bool))
        types = _NUMBER, self._obs_types(), reward, flags, flags, self._obs_types()
        step = Step(*from_host(self._step, types, state, action))
        return step._replace(obs=self._encoded(step.obs), final_obs=self._encoded(step.final_obs))

    def close(self) -> None:
        while self._unused or self._started:
            (self._unused or self._started).pop().close()

    def _obs_types(self) -> Any:
        return jax.tree.map(
            lambda space: jax.ShapeDtypeStruct((self._num_envs, *space.shape), _dtype_of(space)), self._obs_spaces
        )

    def _encoded(self, obs: Any) -> Any:
        """A network could make little of a category's number."""

        def encode(space: Any, leaf: jax.Array) -> jax.Array:
            is_category = isinstance(space, spaces.Discrete)
            return jax.nn.one_hot(leaf - int(space.start), int(space.n), dtype=jnp.float32) if is_category else leaf

        return jax.tree.map(encode, self._obs_spaces, obs)

    def _copied(self, obs: Any, masks: Any) -> Any:
        """An env may fill the same arrays again at its next step."""
        observed = {"observation": obs, MASK: masks} if self._is_mask_in_info else obs
        return jax.tree.map(lambda space, leaf: np.array(leaf, space.dtype), self._obs_spaces, observed)

    def _masks(self, info: dict[str, Any]) -> Any:
        return np.stack([_flat_mask(mask) for mask in info[MASK]]) if self._is_mask_in_info else None

    def _start(self, seed: jax.Array) -> tuple[Any, ...]:
        self._started.append(envs := self._unused.pop() if self._unused else self._make_another())
        keep_final_observations(envs)
        obs, info = envs.reset(seed=int(seed))
        return np.int32(len(self._started) - 1), self._copied(obs, self._masks(_by_key(info)))

    def _step(self, number: jax.Array, chosen: jax.Array) -> tuple[Any, ...]:
        action, dtype = native_actions(self._action_space, np.asarray(chosen)), self._action_space.dtype
        obs, reward, *flags, info = self._started[int(number)].step(action if dtype is None else action.astype(dtype))
        terminated, truncated = (np.array(flag, bool).reshape(-1) for flag in flags)
        info = _by_key(info)
        masks = self._masks(info)
        obs, final_obs = self._copied(obs, masks), self._copied(obs, masks)
        for env in np.flatnonzero(terminated | truncated).tolist():
            if "final_obs" not in info:
                raise InvalidInputError("an episode ended, but the env's info has no 'final_obs', as SameStep requires")
            last_mask = _flat_mask(info["final_info"].get(MASK, masks)[env]) if self._is_mask_in_info else None
            last = self._copied(info["final_obs"][env], last_mask)
            pairs = list(zip(jax.tree.leaves(final_obs), jax.tree.leaves(last), strict=True))
            self._loss_detector.note_an_end(all(np.array_equal(leaf[env], value) for leaf, value in pairs))
            for leaf, value in pairs:
                leaf[env] = value
        return np.asarray(number), obs, np.array(reward, np.float32).reshape(-1), terminated, truncated, final_obs


def _dtype_of(space: spaces.Space) -> Any:
    return jax.dtypes.canonicalize_dtype(space.dtype)


def _by_key(info: dict[str, Any] | list[dict[str, Any]]) -> dict[str, Any]:
    """Gymnasium's DictInfoToList gives a dict for each env. This turns them back into one, with a value for each."""
    if not isinstance(info, list):
        return info
    by_key: dict[str, Any] = {key: [one.get(key) for one in info] for key in set().union(*info)}
    if "final_info" in by_key:
        by_key["final_info"] = _by_key([one.get("final_info", {}) for one in info])
    return by_key


def _flat_mask(mask: Any) -> np.ndarray:
    """Gymnasium's mask for MultiDiscrete is a tuple."""
    return np.concatenate([np.ravel(part) for part in (mask if isinstance(mask, tuple) else [mask])])


def _leaf_spaces(space: spaces.Space) -> Any:
    """The pytree that observations have, with a space for each leaf."""
    if isinstance(space, spaces.Dict):
        return {key: _leaf_spaces(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_leaf_spaces, space))
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete):
        raise InvalidInputError(f"the env has {type(space).__name__} observations; expected arrays of a fixed shape")
    return space
