"""Batches of environments behind the one interface that the algorithms use."""

from trainer.envs.catalog import make_envs
from trainer.envs.interface import Actions, Envs, Step

__all__ = ["Actions", "Envs", "Step", "make_envs"]
