"""One PPO iteration, the same code for every storage."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from trainer import offload
from trainer.client.dataset import Dataset
from trainer.envs import Envs
from trainer.episodes import Episodes
from trainer.offload.sizing import largest_divisor, tree_bytes
from trainer.ppo import objective
from trainer.ppo.config import PpoConfig
from trainer.ppo.networks import ActorCritic

_MICRO_BATCH_BYTES = 2**29


class Transition(NamedTuple):
    obs: Any
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    final_value: jax.Array  # of the observation before the reset where `truncated`, and else 0


_KEPT = [name for name in Transition._fields if name != "obs"]


class Actor(NamedTuple):
    env_state: Any
    obs: Any
    key: jax.Array


class Learner(NamedTuple):
    params: Any
    optimiser_state: Any


class Targets(NamedTuple):
    advantage: jax.Array
    value: jax.Array


class State(NamedTuple):
    actor: Actor
    learner: Learner
    episodes: Episodes
    key: jax.Array


class Ppo:
    def __init__(self, config: PpoConfig, envs: Envs, storage: Dataset | Literal["host", "device"]) -> None:
        self.rows_fetched = 0
        self._config, self._envs, self._storage = config, envs, storage
        self._network = ActorCritic(envs.actions, tuple(config.hidden_sizes))

        obs_bytes = tree_bytes(jax.eval_shape(envs.reset, jax.random.key(0))[1]) // config.num_envs
        self._micro_batch_size = config.micro_batch_size or largest_divisor(
            config.minibatch_size, _MICRO_BATCH_BYTES // obs_bytes
        )
        updates = config.iterations * config.epochs * config.num_minibatches
        rate = optax.linear_schedule(config.learning_rate, 0.0, updates) if config.anneal else config.learning_rate
        self._optimiser = optax.chain(optax.clip_by_global_norm(config.max_grad_norm), optax.adam(rate, eps=1e-5))
        if (micro_batches := config.minibatch_size // self._micro_batch_size) > 1:
            self._optimiser = optax.MultiSteps(self._optimiser, micro_batches)

        self._jitted_prepare = jax.jit(self._prepare)
        self.iterate = jax.jit(self._iterate) if storage == "device" else self._iterate

    def init(self, key: jax.Array) -> State:
        def build(key: jax.Array) -> State:
            reset_key, network_key, actor_key, key = jax.random.split(key, 4)
            env_state, obs = self._envs.reset(reset_key)
            params = self._network.init(network_key, obs)
            learner = Learner(params, self._optimiser.init(params))
            return State(Actor(env_state, obs, actor_key), learner, Episodes.start(self._config.num_envs), key)

        # Placed and typed as later states will be, or the second iteration would compile again.
        state = jax.jit(build)(key)
        typed = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf, state)
        return jax.device_put(typed, jax.local_devices()[0])

    def _iterate(self, state: State) -> State:
        actor, rollout = offload.scan(
            Partial(self._act, state.learner.params),
            state.actor,
            length=self._config.num_steps,
            storage=self._storage,
            keep=_KEPT,
            segment_steps=self._config.segment_steps,
        )
        positions, targets, episodes, key = self._jitted_prepare(state, actor.obs, rollout.kept)
        learner, _ = rollout.scan(self._learn, state.learner, positions, targets)
        self.rows_fetched += rollout.rows_fetched
        return State(actor, learner, episodes, key)

    def _apply(self, params: Any, obs: Any) -> Any:
        return self._network.apply(params, obs)

    def _act(self, params: Any, actor: Actor, _: None) -> tuple[Actor, Transition]:
        key, action_key, step_key = jax.random.split(actor.key, 3)
        policy, value = self._apply(params, actor.obs)
        action = policy.sample(action_key)
        step = self._envs.step(step_key, actor.env_state, action)
        final_value = jax.lax.cond(  # most steps truncate nothing, and can skip this second pass
            step.truncated.any(),
            lambda: jnp.where(step.truncated, self._apply(params, step.final_obs)[1], 0.0),
            lambda: jnp.zeros_like(value),
        )
        transition = Transition(
            actor.obs, action, policy.log_prob(action), value, step.reward, step.terminated, step.truncated, final_value
        )
        return Actor(step.state, step.obs, key), transition

    def _prepare(self, state: State, last_obs: Any, kept: Transition) -> tuple[jax.Array, Targets, Episodes, jax.Array]:
        """The order of rows for all epochs, and their targets, as `[micro-batches, size]`."""
        config = self._config
        advantage = objective.generalised_advantages(
            reward=kept.reward,
            value=kept.value,
            terminated=kept.terminated,
            truncated=kept.truncated,
            final_value=kept.final_value,
            last_value=self._apply(state.learner.params, last_obs)[1],
            discount=config.discount,
            gae_lambda=config.gae_lambda,
        )
        key, shuffle_key = jax.random.split(state.key)
        shuffle = jax.vmap(lambda key: jax.random.permutation(key, config.rollout_rows))
        positions = shuffle(jax.random.split(shuffle_key, config.epochs)).reshape(-1, config.minibatch_size)
        # Standardised over whole minibatches, so that the micro-batch size changes nothing but rounding.
        targets = Targets(
            objective.standardised(advantage.reshape(-1)[positions]), (advantage + kept.value).reshape(-1)[positions]
        )
        positions, targets = jax.tree.map(lambda x: x.reshape(-1, self._micro_batch_size), (positions, targets))
        return positions, targets, state.episodes.after(kept.reward, kept.terminated | kept.truncated), key

    def _learn(self, learner: Learner, batch: tuple[Transition, Targets]) -> tuple[Learner, None]:
        gradients = jax.grad(self._loss)(learner.params, *batch)
        updates, optimiser_state = self._optimiser.update(gradients, learner.optimiser_state, learner.params)
        return Learner(optax.apply_updates(learner.params, updates), optimiser_state), None

    def _loss(self, params: Any, rows: Transition, targets: Targets) -> jax.Array:
        config = self._config
        policy, value = self._apply(params, rows.obs)
        return (
            objective.clipped_policy_loss(policy.log_prob(rows.action), rows.log_prob, targets.advantage, config.clip)
            + config.value_weight * objective.value_loss(value, targets.value)
            - config.entropy_weight * policy.entropy().mean()
        )
