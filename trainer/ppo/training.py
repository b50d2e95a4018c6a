"""One run of PPO: its agents' values and its storage, with programs that it may share with earlier runs."""

from functools import lru_cache
from typing import Any, Literal

import jax
import numpy as np

from spillway import Dataset, Writer
from spillway.offload import Rollout
from trainer.cache_key import CacheKey
from trainer.envs.checked import CheckedEnvs
from trainer.learning.agent import NOTHING_OWN, Own, no_traffic
from trainer.learning.python_loop import leaves_the_loop
from trainer.learning.teams import team_of
from trainer.ppo import algorithm
from trainer.ppo.loss import Metrics, ppo_loss
from trainer.ppo.programs import Programs
from trainer.ppo.state import Boundary, Hyperparameters, State
from trainer.settings.ppo import SWEEPABLE, PpoConfig


class Ppo:
    compiling_iterations = 1

    def __init__(
        self,
        config: PpoConfig,
        envs: CheckedEnvs,
        storage: Dataset | Writer | Literal["store", "host", "device"],
        own: Own = NOTHING_OWN,
    ) -> None:
        """With "store", call `write_with` before `iterate`."""
        self.totals = no_traffic()
        network, loss = CacheKey(own.network), CacheKey(own.loss)
        self.programs, self.in_one_jit = _compiled(config.without_values(), envs, network, loss)
        self.acting, self.planned = self.programs.acting, self.programs.planned
        self._config, self._storage, self._loss_params = config, storage, own.loss_params
        self._is_one_jit = storage == "device" and _suits_one_jit(config, self.planned.micro_batch_size)

    def init(self) -> State:
        return self.programs.team.placed(self.programs.first_state(self._values_of_agents()))

    def write_with(self, writer: Writer) -> None:
        self._storage = writer

    def iterate(self, state: State, iteration: int) -> tuple[State, Metrics]:
        if self._is_one_jit:
            return self.in_one_jit(state)
        state, metrics, rollout = algorithm.iterate(self.programs, state, self._storage, iteration)
        self._count(rollout)
        return self.programs.team.kept_in_place(state), metrics

    def learn(self, state: State, rollout: Rollout, boundary: Boundary) -> tuple[State, Metrics]:
        """From a rollout that others collected."""
        state, metrics = algorithm.learn(self.programs, state, rollout, boundary)
        self._count(rollout)
        return state, metrics

    def _count(self, rollout: Rollout) -> None:
        for name in no_traffic():
            self.totals[name] += getattr(rollout, name)

    def _values_of_agents(self) -> tuple[np.ndarray, Hyperparameters]:
        config, agents = self._config, self._config.agents

        def column(name: str, default: float, dtype: type) -> Any:
            values = [agent.get(name, default) for agent in agents]
            return np.array(values if config.population else values[0], dtype)

        swept = {name: column(name, getattr(config, name), np.float32) for name in SWEEPABLE}
        loss_params = jax.tree.map(lambda leaf: leaf[column("variant", 0, int)], self._loss_params)
        return column("seed", config.seed, np.uint32), Hyperparameters(**swept, loss_params=loss_params)


def _suits_one_jit(config: PpoConfig, micro_batch_size: int) -> bool:
    # XLA fuses a loop of one step with the code around it, and it would then round differently from other storages.
    both_loops_repeat = config.num_steps > 1 and config.epochs * config.rollout_rows > micro_batch_size
    is_on_one_device = config.num_processes == config.devices == 1
    return is_on_one_device and both_loops_repeat and not config.pack and not leaves_the_loop(config)


@lru_cache(maxsize=8)
def _compiled(config: PpoConfig, envs: CheckedEnvs, network: CacheKey, loss: CacheKey) -> tuple[Programs, Any]:
    """Also a whole iteration as one program, for a rollout that stays on the device."""
    team = team_of(config.population, config.devices, config.num_processes)
    programs = Programs(config, envs, team, network.value, loss.value or ppo_loss)

    @jax.jit
    def iteration(state: State) -> tuple[State, Metrics]:
        return algorithm.iterate(programs, state, "device", 0)[:2]

    return programs, iteration
