"""From the name of an environment to a batch of them."""

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import gymnax
import jax

from spillway import InvalidInputError
from trainer.envs.gymnasium_envs import GymnasiumEnvs
from trainer.envs.gymnax_envs import GymnaxEnvs
from trainer.envs.interface import Envs

Factory = Callable[[int], Any]

_GYMNASIUM, _ATARI = "Gymnasium/", "ALE/"
_CRAFTAX = [f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")]


def make_envs(name: str, num_envs: int) -> Envs:
    """`num_envs` of a gymnax, Craftax, Atari or Gymnasium environment, or of a user's `module:factory`."""
    if ":" in name:
        return from_factory(factory_named(name), name, num_envs)
    if name in gymnax.registered_envs:
        env, params = gymnax.make(name)
        return GymnaxEnvs(env, params, num_envs)
    if name in _CRAFTAX:
        _require_installed(name, "craftax", "--no-deps craftax imageio")  # without pygame, which has no wheel
        from trainer.envs.craftax_envs import CraftaxEnvs

        return CraftaxEnvs(name, num_envs)
    if name.startswith(_ATARI):
        _require_installed(name, "ale_py", "'.[atari]'")
    if importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # which registers its games
    if name.removeprefix(_GYMNASIUM) in _gymnasium_names():
        make = partial(_vector_env, name.removeprefix(_GYMNASIUM), num_envs)
        return GymnasiumEnvs(make(), make)
    near = _near(name, [*gymnax.registered_envs, *_CRAFTAX, *_gymnasium_names()])
    advice = f"did you mean {', '.join(near)}?" if near else "expected the likes of CartPole-v1 or module:factory"
    raise InvalidInputError(f"--env {name!r} is not an environment; {advice}")


def is_trusted(name: str) -> bool:
    """Whether it is one of the JAX environments that are known to give finite values."""
    return name in gymnax.registered_envs or name in _CRAFTAX


def _gymnasium_names() -> list[str]:
    """Without Atari's old names, which would get none of the usual preprocessing."""
    specs = gymnasium.registry.items()
    return [name for name, spec in specs if name.startswith(_ATARI) or "ale_py" not in str(spec.entry_point)]


def _near(name: str, known: list[str]) -> list[str]:
    wanted, by_lower_case = name.removeprefix(_GYMNASIUM).lower(), {one.lower(): one for one in known}
    containing = [one for one in by_lower_case if wanted and (wanted in one or wanted.startswith(_stem(one)))]
    close = difflib.get_close_matches(wanted, by_lower_case, cutoff=0.5)
    return [by_lower_case[one] for one in dict.fromkeys(containing + close)][:4]


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition("-")[0] or name


def _require_installed(name: str, module: str, pip_arguments: str) -> None:
    if not importlib.util.find_spec(module):
        raise InvalidInputError(f"--env {name} needs an extra: run `pip install {pip_arguments}` in Spillway's folder")


def _vector_env(name: str, num_envs: int) -> gymnasium.vector.VectorEnv:
    same_step: dict[str, Any] = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    if name.startswith(_ATARI):  # the trainer clips rewards itself, so that it can report the game's score
        return gymnasium.make_vec(name, num_envs, "vector_entry_point", reward_clipping=False, **same_step)
    try:
        return gymnasium.make_vec(name, num_envs, "sync", same_step)
    except (gymnasium.error.Error, ImportError) as error:
        raise InvalidInputError(f"--env {name}: {error}") from None


def from_factory(factory: Factory, name: str, num_envs: int) -> Envs:
    make = partial(factory, num_envs)
    match made := make():
        case gymnasium.vector.VectorEnv():
            envs: Envs = GymnasiumEnvs(made, make)
        case (env, params) if _has(env, "action_space", "reset", "step"):
            envs = GymnaxEnvs(env, params, num_envs)
        case _ if _has(made, "actions", "reset", "step"):
            envs = made
        case _:
            raise InvalidInputError(
                f"{name} gave {type(made).__name__}; expected a trainer.envs.Envs, a Gymnasium vector env, "
                "or gymnax's pair of env and params"
            )
    for leaf in jax.tree.leaves(jax.eval_shape(envs.reset, jax.random.key(0))[1]):
        if leaf.shape[:1] != (num_envs,):
            raise InvalidInputError(f"{name} has observations of shape {leaf.shape}; expected [{num_envs}, ...]")
    return envs


def _has(env: Any, *members: str) -> bool:
    """Not `isinstance`: a wrapper has a class of its own, and passes members on through `__getattr__`."""
    return all(hasattr(env, member) for member in members)


def factory_named(name: str) -> Factory:
    module, _, function = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), function)) or module.endswith(".py"):
        raise InvalidInputError(f"--env {name!r} must look like my_package.my_module:make_envs")
    if str(Path.cwd()) not in sys.path:  # an installed command does not have it
        sys.path.append(str(Path.cwd()))
    try:
        factory = getattr(importlib.import_module(module), function, None)
    except ModuleNotFoundError as error:
        raise InvalidInputError(f"--env {name}: {error}") from None
    if not callable(factory):
        raise InvalidInputError(f"--env {name}: module {module!r} has no function {function!r}")
    return factory
