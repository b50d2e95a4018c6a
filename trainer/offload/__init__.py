"""`scan` stands in for `jax.lax.scan` where the stacked outputs would not fit on the device."""

from trainer.offload.collect import scan
from trainer.offload.rollout import Rollout

__all__ = ["Rollout", "scan"]
