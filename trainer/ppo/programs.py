"""One agent's code for each step of PPO, compiled for a team. It holds no seed, hyperparameter or storage."""

from contextlib import closing
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from spillway.offload import Rollout
from trainer.envs.checked import CheckedEnvs
from trainer.learning.agent import settled
from trainer.learning.episodes import no_returns
from trainer.learning.moments import Moments
from trainer.learning.python_loop import leaves_the_loop, scan_in_python, unstacked
from trainer.learning.teams import Team
from trainer.ppo.acting import Acting
from trainer.ppo.advantages import estimate_advantages
from trainer.ppo.loss import Loss, Metrics
from trainer.ppo.planning import plan, recorded_only
from trainer.ppo.shuffling import shuffle
from trainer.ppo.state import Hyperparameters, Learner, State, Targets
from trainer.ppo.updating import Updating
from trainer.settings.ppo import PpoConfig


class Programs:
    def __init__(self, config: PpoConfig, envs: CheckedEnvs, team: Team, network: Any, loss: Loss) -> None:
        self._config, self.team = config, team
        self.acting = Acting(config, envs, network)
        self.planned = plan(config, self.acting)
        self.sizes: dict[str, Any] = {
            "length": config.num_steps,
            "segment_steps": self.planned.segment_steps,
            "population": config.population,
            "record_only": recorded_only(config),
            "pack": config.pack,
        }
        self.boundary = team.compile_locally(self.acting.boundary)
        self.advantages = team.compile(partial(estimate_advantages, config, team.mean))
        self.shuffle = team.compile(partial(shuffle, config, team.mean, self.planned.micro_batch_size))
        self.updating = Updating(config, team.mean, self.planned.micro_batch_size, self.acting, loss)
        self._gradient_step = team.compile(self.updating.step)
        # Not `vmap`: on the CPU, the batched QR of orthogonal weights can wait for ever on its own thread pool.
        self.first_state = settled(partial(jax.lax.map, self._first_state) if config.population else self._first_state)

    def update(
        self, rollout: Rollout, learner: Learner, positions: jax.Array, targets: Targets
    ) -> tuple[Learner, Metrics]:
        if self.team.size == 1 and not leaves_the_loop(self._config):  # `rollout.scan` cannot span processes
            return rollout.scan(self.updating.step, learner, positions, targets)
        axis = 1 if self._config.population else 0
        with closing(rollout.minibatches(positions)) as rows:
            minibatches = zip(rows, unstacked(targets, axis), strict=True)
            return scan_in_python(self._gradient_step, learner, minibatches, axis)

    def _first_state(self, values: tuple[jax.Array, Hyperparameters]) -> State:
        config, (seed, hyperparameters) = self._config, values
        # All processes share the policy's key. Each has its own for acting and for shuffling.
        policy_key, key = jax.random.split(jax.random.key(seed))
        actor_key, shuffle_key = jax.random.split(jax.random.fold_in(key, self.team.rank))
        actor = self.acting.new_actor(actor_key) if config.has_actor else None
        learner = self.updating.new_learner(self.acting.new_policy(policy_key), hyperparameters)
        return_moments = Moments.start(jnp.zeros(1)) if config.normalize_rewards else None
        return State(actor, learner, return_moments, no_returns(), shuffle_key)
