"""The shipped PPO as a worker that can be timed."""

import json
import os
import time
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import httpx
import jax

from benchmarks.measure import seconds
from spillway import Dataset, Retention, Store
from trainer.envs.opening import open_envs
from trainer.learning.agent import no_traffic
from trainer.ppo.planning import plan
from trainer.ppo.training import Ppo
from trainer.settings.ppo import PpoConfig


class Trainer:
    def __init__(self, storage: Any, url: str, settings: str = "{}") -> None:
        given: dict[str, Any] = json.loads(settings)
        config = self._config = PpoConfig.of(**given)
        self._resources = ExitStack()
        self._dataset: Dataset | None = None
        self._url = url
        if storage == "store":
            store = self._resources.enter_context(Store(url))
            storage = self._dataset = store.dataset(f"ppo-{os.getpid()}", retention=Retention(iterations=2))
            self._resources.callback(storage.delete)
        self._ppo = Ppo(config, self._resources.enter_context(open_envs(config.env, config.num_envs)), storage)
        self._state, self._iterations = self._ppo.init(), 0

    def _iterate(self) -> None:
        self._state, _ = jax.block_until_ready(self._ppo.iterate(self._state, self._iterations))
        self._iterations += 1

    def steps_a_second(self, iterations: int) -> float:
        """Of all agents together."""
        self._ppo.totals = no_traffic()  # for `idle_seconds`
        steps = iterations * self._config.rollout_rows * len(self._config.agents)
        return steps / sum(seconds(self._iterate) for _ in range(iterations))

    def idle_seconds(self) -> dict[str, float]:
        """For how long the device waited during the last `steps_a_second`, by what it waited for."""
        totals = self._ppo.totals
        return {"uploads": totals["upload_wait_seconds"], "minibatches": totals["fetch_wait_seconds"]}

    def work_until(self, deadline: float) -> list[float]:
        """The steps taken, at least one iteration's, and when the last ended."""
        steps = 0
        while not steps or time.time() < deadline:
            self._iterate()
            steps += self._config.rollout_rows
        return [steps, time.time()]

    def memory(self, iterations: int) -> dict[str, Any]:
        """JAX's figures for the device after some iterations, whether those ran out of its memory, and the plan."""
        # The run's own, since a reset of other envs would be another long compilation.
        packing = jax.device_get(self._state.actor.obs) if self._config.pack else None
        ran_out = False
        try:
            for _ in range(iterations):
                self._iterate()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            ran_out = True
        found = (jax.local_devices()[0].memory_stats() or {}) | {"ran_out": ran_out, "codec": self.codec()}
        return found | asdict(plan(self._config, self._ppo.acting, packing=packing))

    def compression_of_observations(self) -> float:
        assert self._dataset
        statistics = httpx.get(f"{self._url}/v1/datasets/{self._dataset.name}/statistics?fields=obs", trust_env=False)
        (obs,) = statistics.raise_for_status().json()["fields"]
        return obs["raw_bytes"] / obs["stored_bytes"]

    def platform(self) -> str:
        return jax.default_backend()

    def codec(self) -> str | None:
        """That of the rows stored so far, if there is a store."""
        if not self._dataset:
            return None
        return self._dataset.codec(jax.local_devices()[0])

    def close(self) -> None:
        self._resources.close()
