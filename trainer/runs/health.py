"""Noticing that a run can no longer learn, and saying why."""

import logging
from typing import Any

import jax
import numpy as np

from spillway import InvalidInputError, SpillwayError
from trainer.envs.checked import CheckedEnvs
from trainer.learning.variables import trained_part

log = logging.getLogger("spillway")


class FaultCheck:
    """In a population, one agent's fault must not end the others, so it is a warning until all have had one."""

    def __init__(self, envs: CheckedEnvs, agents: int, first_step: int) -> None:
        self._envs, self._agents, self._first_step = envs, agents, first_step
        self._reported: set[int] = set()

    def after_playing(self, actor: Any) -> None:
        faults = self._envs.faults(actor.env_state, self._first_step) if actor else {}
        for agent, fault in faults.items():
            if fault.is_fatal or len(faults) == self._agents:
                raise InvalidInputError(f"the environment's {fault.message}")
            if agent not in self._reported:
                self._reported.add(agent)
                log.warning("Agent %d cannot go on learning: the environment's %s.", agent, fault.message)


def finite_agents(policy: Any, agents: int) -> np.ndarray:
    """Which agents have finite parameters. It is an error if none has."""
    leaves = jax.tree.leaves(jax.device_get(trained_part(policy)))
    finite = np.all([np.isfinite(leaf).reshape(agents, -1).all(1) for leaf in leaves], axis=0)
    if not finite.any():
        raise SpillwayError("training diverged: the parameters are not finite; try a lower --learning-rate")
    return finite
