"""One agent's policy playing in its envs."""

from typing import Any

import jax
import jax.numpy as jnp

from spillway import InvalidInputError
from trainer.envs.checked import CheckedEnvs
from trainer.envs.interface import cleared
from trainer.envs.masks import masked
from trainer.learning.episodes import add_step
from trainer.learning.moments import Moments
from trainer.ppo.distributions import Distribution
from trainer.ppo.networks import ActorCritic, UsersNetwork, distribution
from trainer.ppo.state import Actor, Boundary, Policy, Transition
from trainer.settings.ppo import PpoConfig

Carry = tuple[Policy, jax.Array, Actor]  # the discount is in it because agents may differ in it


class Acting:
    def __init__(self, config: PpoConfig, envs: CheckedEnvs, network: Any = None) -> None:
        if not envs.has_final_obs:
            raise InvalidInputError("PPO needs the env's final_obs, to bootstrap from where an episode is truncated")
        self._config, self._envs = config, envs
        self._network = ActorCritic(envs.actions, config) if network is None else UsersNetwork(network, envs.actions)

    def new_policy(self, key: jax.Array) -> Policy:
        obs = jax.tree.map(jnp.zeros_like, self._envs.obs_types)
        moments = Moments.start(obs) if self._config.normalize_obs else None
        return Policy(self._network.init(key, obs, self.no_memory(self._config.num_envs)), moments)

    def new_actor(self, key: jax.Array) -> Actor:
        config, (reset_key, key) = self._config, jax.random.split(key)
        zeros, sequences = jnp.zeros(config.num_envs), config.num_steps // config.sequence_length
        memories = self.no_memory(config.num_envs), self.no_memory(config.num_envs, sequences)
        return Actor(*self._envs.reset(reset_key), key, jnp.int32(0), zeros, zeros, *memories)

    def no_memory(self, *shape: int) -> jax.Array | None:
        return jnp.zeros((*shape, self._config.memory_size)) if self._config.recurrent else None

    def apply(
        self, policy: Policy, obs: Any, memory: Any = None, ended: jax.Array | None = None
    ) -> tuple[Distribution, jax.Array, Any]:
        """The distribution over actions, the values and the next memory."""
        seen = policy.obs_moments.standardised(obs) if policy.obs_moments else obs
        network: Any = self._network
        outputs, value, memory = network.apply(policy.params, seen, memory, ended)
        outputs = masked(outputs, obs) if self._config.mask_actions else outputs
        return distribution(outputs, self._envs.actions), value, memory

    def choose(self, policy: Policy, obs: Any, memory: Any, key: jax.Array | None) -> tuple[jax.Array, Any]:
        pi, _, memory = self.apply(policy, obs, memory)
        return pi.mode() if key is None else pi.sample(key), memory

    def step(self, carry: Carry, _: None) -> tuple[Carry, Transition]:
        config, (policy, discount, actor) = self._config, carry
        key, action_key, step_key = jax.random.split(actor.key, 3)
        pi, value, memory = self.apply(policy, actor.obs, actor.memory)
        action = pi.sample(action_key)
        step = self._envs.step(step_key, actor.env_state, action)
        final_value = jax.lax.cond(  # most steps truncate nothing, and can skip this second pass
            step.truncated.any(),
            lambda: jnp.where(step.truncated, self.apply(policy, step.final_obs, memory)[1], 0.0),
            lambda: jnp.zeros_like(value),
        )
        transition = Transition(
            actor.obs,
            action,
            pi.log_prob(action),
            value,
            step.reward,
            step.terminated,
            step.truncated,
            final_value,
            cleared(~step.ended, step.final_obs) if config.store_final_obs else None,
        )
        actor = Actor(
            step.state,
            step.obs,
            key,
            # Only sequences need the count. Without it, rollouts of any length share one compiled program.
            (actor.step + 1) % config.num_steps if config.recurrent else actor.step,
            add_step(actor.score, step.reward, step.ended)[0],
            add_step(actor.discounted_score, config.learned(step.reward), step.ended, discount)[0],
            cleared(step.ended, memory),
            self._noting_a_sequences_start(actor),
        )
        return (policy, discount, actor), transition

    def _noting_a_sequences_start(self, actor: Actor) -> Any:
        if not self._config.recurrent:
            return None
        sequence, within = jnp.divmod(actor.step, self._config.sequence_length)
        return actor.memories.at[:, sequence].set(jnp.where(within == 0, actor.memory, actor.memories[:, sequence]))

    def boundary(self, policy: Policy, before: Actor, after: Actor) -> Boundary:
        last_value = self.apply(policy, after.obs, after.memory)[1]
        return Boundary(before.score, before.discounted_score, after.memories, last_value)
