"""The shipped PPO as a worker that can be timed."""

import json
import os
import time
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import jax

from benchmarks.measure import seconds
from trainer import Retention, Store
from trainer.client.codecs import codec_for
from trainer.envs import make_envs
from trainer.ppo.algorithm import Ppo
from trainer.settings.ppo import PpoConfig


class Trainer:
    def __init__(self, storage: Any, url: str, settings: str = "{}") -> None:
        given: dict[str, Any] = json.loads(settings)
        config = self._config = PpoConfig.of(**given)
        self._resources = ExitStack()
        if storage == "store":
            store = self._resources.enter_context(Store(url))
            storage = store.dataset(f"ppo-{os.getpid()}", retention=Retention(iterations=2))
            self._resources.callback(storage.delete)
        self._ppo = Ppo(config, make_envs(config.env, config.num_envs), storage)
        self._state, self._iterations = self._ppo.init(), 0

    def _iterate(self) -> None:
        self._state, _ = jax.block_until_ready(self._ppo.iterate(self._state, self._iterations))
        self._iterations += 1

    def steps_a_second(self, iterations: int) -> float:
        """Of all agents together."""
        steps = iterations * self._config.rollout_rows * len(self._config.agents)
        return steps / sum(seconds(self._iterate) for _ in range(iterations))

    def work_until(self, deadline: float) -> list[float]:
        """The steps taken, at least one iteration's, and when the last ended."""
        steps = 0
        while not steps or time.time() < deadline:
            self._iterate()
            steps += self._config.rollout_rows
        return [steps, time.time()]

    def memory(self, iterations: int) -> dict[str, Any]:
        """JAX's figures for the device after some iterations, whether those ran out of its memory, and the plan."""
        ran_out = False
        try:
            self.steps_a_second(iterations)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            ran_out = True
        return (jax.local_devices()[0].memory_stats() or {}) | {"ran_out": ran_out} | asdict(self._ppo.planned)

    def platform(self) -> str:
        return jax.default_backend()

    def codec(self) -> str:
        return codec_for(jax.local_devices()[0]).name

    def close(self) -> None:
        self._resources.close()
