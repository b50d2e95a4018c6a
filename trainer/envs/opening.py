"""The environments of a run."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache

import jax

from trainer.cache_key import CacheKey
from trainer.envs.catalog import Factory, factory_named, from_factory, is_trusted, make_envs
from trainer.envs.checked import CheckedEnvs
from trainer.envs.gymnasium_envs import GymnasiumEnvs


@contextmanager
def open_envs(
    name: str, num_envs: int, mask_actions: bool = False, factory: Factory | None = None
) -> Iterator[CheckedEnvs]:
    """A thread gets the same object again for the same arguments, so what was compiled for it can be used again."""
    factory = factory or (factory_named(name) if ":" in name else None)
    context = threading.get_ident(), jax.dtypes.canonicalize_dtype(float)  # 64-bit mode changes the envs' dtypes
    with closing(_remembered(name, num_envs, mask_actions, CacheKey(factory), context)) as envs:
        yield envs


@lru_cache(maxsize=8)
def _remembered(name: str, num_envs: int, mask_actions: bool, factory_key: CacheKey, _context: object) -> CheckedEnvs:
    factory = factory_key.value
    envs = from_factory(factory, name, num_envs) if factory else make_envs(name, num_envs)
    if mask_actions and isinstance(envs, GymnasiumEnvs):
        envs.observe_the_mask_in_info()
    return CheckedEnvs(envs, num_envs, mask_actions=mask_actions, is_trusted=not factory and is_trusted(name))
