"""`scan` stands in for `jax.lax.scan` where the stacked outputs would not fit on the device. `plan` says if they do."""

from trainer.offload.collect import scan
from trainer.offload.planning import Plan, plan
from trainer.offload.rollout import Rollout

__all__ = ["Plan", "Rollout", "plan", "scan"]
