"""Batches of environments behind the one interface that the algorithms use."""

from trainer.deferring import deferring

with deferring("seaborn"):  # gymnax needs it only to draw Pong, and it takes over a second to load
    from trainer.envs.catalog import make_envs
    from trainer.envs.interface import Actions, Envs, Step

__all__ = ["Actions", "Envs", "Step", "make_envs"]
