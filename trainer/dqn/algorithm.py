"""One DQN iteration: play a segment, and learn from transitions of the earlier ones while it is uploaded."""

import time
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from spillway import Dataset, InvalidInputError, Writer
from trainer.envs.checked import CheckedEnvs
from trainer.envs.masks import masked
from trainer.learning.agent import no_traffic, optimiser, settled
from trainer.learning.episodes import latest_returns, no_returns, running_totals
from trainer.learning.networks import Encoder, Mlp
from trainer.learning.python_loop import leaves_the_loop, scan_in_python, unstacked
from trainer.settings.dqn import DqnConfig

_LEAST_PRIORITY = 1e-3  # so that every transition can still be drawn


class Transition(NamedTuple):
    obs: Any
    action: Any
    reward: Any
    terminated: Any
    truncated: Any


class Actor(NamedTuple):
    env_state: Any
    obs: Any
    key: jax.Array
    score: jax.Array


class Learner(NamedTuple):
    policy: Any
    target: Any
    optimiser_state: Any
    updates: jax.Array


class State(NamedTuple):
    actor: Actor
    learner: Learner
    returns: jax.Array


class Minibatch(NamedTuple):
    obs: Any
    action: Any
    n_step_return: Any
    discount: Any
    next_obs: Any
    weight: Any


class QNetwork(nn.Module):
    num_actions: int
    config: DqnConfig

    @nn.compact
    def __call__(self, obs: Any) -> jax.Array:
        config = self.config
        return Mlp(config.hidden_sizes, config.activation, self.num_actions)(Encoder(config.network)(obs))


class QPlayer:
    def __init__(self, config: DqnConfig, envs: CheckedEnvs) -> None:
        if envs.actions.continuous or isinstance(envs.actions.size, tuple):
            kind = "continuous" if envs.actions.continuous else "MultiDiscrete"
            raise InvalidInputError(f"DQN needs discrete actions, and {config.env} has {kind} ones; try ppo")
        self._config, self._envs, self._network = config, envs, QNetwork(envs.actions.outputs, config)

    def new_policy(self, key: jax.Array) -> Any:
        return self._network.init(key, jax.tree.map(jnp.zeros_like, self._envs.obs_types))

    def no_memory(self, *shape: int) -> None:
        return None

    def values(self, policy: Any, obs: Any) -> Any:
        return self._network.apply(policy, obs)

    def choose(self, policy: Any, obs: Any, memory: None, key: jax.Array | None) -> tuple[jax.Array, None]:
        values = self.values(policy, obs)
        return (masked(values, obs) if self._config.mask_actions else values).argmax(1), None

    def explore(self, obs: Any, key: jax.Array) -> jax.Array:
        """Any allowed actions, all equally likely."""
        num_envs, size = self._config.num_envs, self._envs.actions.outputs
        if self._config.mask_actions:
            return jax.random.categorical(key, masked(jnp.zeros((num_envs, size)), obs))
        return jax.random.randint(key, (num_envs,), 0, size)


class Dqn:
    def __init__(self, config: DqnConfig, envs: CheckedEnvs) -> None:
        self.totals = no_traffic()
        self.compiling_iterations = config.idle_iterations + 1
        self._config, self._envs = config, envs
        self._player = QPlayer(config, envs)
        self._frames = envs.obs_types.shape[1] if config.frames_once else None
        updates = (config.iterations - config.idle_iterations) * config.updates
        self._optimiser = optimiser(config, config.learning_rate, config.max_grad_norm, updates)
        self._play = jax.jit(self._play_segment)
        self._gradient_step = jax.jit(self._update)
        self._learn = self._learn_in_python if leaves_the_loop(config) else jax.jit(self._learn_in_one_loop)

    def use_buffer(self, dataset: Dataset, writer: Writer) -> None:
        """Call it before `iterate`."""
        self._dataset, self._writer = dataset, writer
        self._stored_segments = dataset.info()["segments"]  # a resume may have left few

    def init(self) -> State:
        def first_state(seed_key: jax.Array) -> State:
            policy_key, reset_key, key = jax.random.split(seed_key, 3)
            policy = self._player.new_policy(policy_key)
            actor = Actor(*self._envs.reset(reset_key), key, jnp.zeros(self._config.num_envs))
            return State(actor, Learner(policy, policy, self._optimiser.init(policy), jnp.int32(0)), no_returns())

        return settled(first_state)(jax.random.key(self._config.seed))

    def iterate(self, state: State, iteration: int) -> tuple[State, dict[str, Any]]:
        config, totals, share = self._config, self.totals, iteration / self._config.iterations
        epsilon = np.interp(share, [0, config.exploration_fraction], [1, config.final_epsilon])
        state, segment = self._play(state, epsilon)
        metrics, rows = {"epsilon": epsilon}, None
        # Sampling comes before the upload, so that one seed always draws from the same rows.
        if self._stored_segments >= config.idle_iterations:
            jax.block_until_ready(segment)
            began = time.perf_counter()
            rows, batch = self._sample(iteration, float(np.interp(share, [0, 1], [config.importance_exponent, 1])))
            totals["fetch_wait_seconds"] += time.perf_counter() - began
        self._writer.add(segment, iteration=iteration)
        self._stored_segments += 1
        if rows is not None:
            learner, (metrics["loss"], errors) = jax.block_until_ready(self._learn(state.learner, batch))
            state = state._replace(learner=learner)
        began = time.perf_counter()
        self._writer.flush()
        if rows is not None and config.priority_exponent:
            self._dataset.update_priorities(rows, np.abs(np.nan_to_num(errors)).reshape(-1) + _LEAST_PRIORITY)
        totals["upload_wait_seconds"] += time.perf_counter() - began
        return state, metrics

    def _play_segment(self, state: State, epsilon: float) -> tuple[State, Transition]:
        def step(actor: Actor, _: None) -> tuple[Actor, Transition]:
            key, chance_key, action_key, step_key = jax.random.split(actor.key, 4)
            best, _ = self._player.choose(state.learner.policy, actor.obs, None, None)
            any_action = self._player.explore(actor.obs, action_key)
            action = jnp.where(jax.random.bernoulli(chance_key, epsilon, best.shape), any_action, best)
            result = self._envs.step(step_key, actor.env_state, action)
            stored = actor.obs[:, -1] if self._frames else actor.obs
            transition = Transition(stored, action, result.reward, result.terminated, result.truncated)
            return Actor(result.state, result.obs, key, actor.score), transition

        actor, segment = jax.lax.scan(step, state.actor, length=self._config.num_steps)
        ended = segment.terminated | segment.truncated
        score, totals = running_totals(actor.score, segment.reward, ended)
        return State(actor._replace(score=score), state.learner, latest_returns(state.returns, totals, ended)), segment

    def _sample(self, iteration: int, importance_exponent: float) -> tuple[np.ndarray, Minibatch]:
        """The transitions for all of an iteration's updates, and their rows."""
        config = self._config
        batch = self._dataset.transitions(
            config.updates * config.batch_size,
            n_step=config.return_steps,
            discount=config.discount,
            stack={"obs": self._frames} if self._frames else None,
            padding="zero",  # as in Atari's own stacks
            seed=config.seed << 32 | iteration,
            priority_exponent=config.priority_exponent,
            importance_exponent=importance_exponent,
            fields=("obs", "action"),
            device=jax.local_devices()[0],
        )
        returns = config.learned(batch.rewards) @ config.discount ** np.arange(config.return_steps, dtype=np.float32)
        self.totals["rows_fetched"] += 2 * len(batch.rows)
        data, next_obs = batch.data, batch.next_data.obs
        return batch.rows, Minibatch(data.obs, data.action, returns, batch.discounts, next_obs, batch.weights)

    def _learn_in_one_loop(self, learner: Learner, transitions: Minibatch) -> tuple[Learner, Any]:
        return jax.lax.scan(self._update, learner, self._by_update(transitions))

    def _learn_in_python(self, learner: Learner, transitions: Minibatch) -> tuple[Learner, Any]:
        return scan_in_python(self._gradient_step, learner, unstacked(self._by_update(transitions)))

    def _by_update(self, transitions: Minibatch) -> Minibatch:
        sizes = self._config.updates, self._config.batch_size
        return jax.tree.map(lambda leaf: leaf.reshape(*sizes, *leaf.shape[1:]), transitions)

    def _update(self, learner: Learner, batch: Minibatch) -> tuple[Learner, Any]:
        (loss, errors), gradients = jax.value_and_grad(self._loss, has_aux=True)(learner.policy, learner.target, batch)
        changes, optimiser_state = self._optimiser.update(gradients, learner.optimiser_state)
        policy, updates = optax.apply_updates(learner.policy, changes), learner.updates + 1
        target = optax.periodic_update(policy, learner.target, updates, self._config.target_period)
        return Learner(policy, target, optimiser_state, updates), (loss, errors)

    def _loss(self, policy: Any, target: Any, batch: Minibatch) -> tuple[jax.Array, jax.Array]:
        def value_of(params: Any, obs: Any, action: jax.Array) -> jax.Array:
            return jnp.take_along_axis(self._player.values(params, obs), action[:, None], axis=1)[:, 0]

        best, _ = self._player.choose(policy, batch.next_obs, None, None)
        td_target = batch.n_step_return + batch.discount * value_of(target, batch.next_obs, best)
        errors = value_of(policy, batch.obs, batch.action) - td_target
        weight = batch.weight / jnp.maximum(batch.weight.max(), 1e-30)  # the store scaled them over all updates
        return (weight * optax.huber_loss(errors)).mean(), errors
