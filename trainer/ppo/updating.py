"""One gradient step."""

from typing import Any

import flax.core
import jax
import jax.numpy as jnp
import optax

from spillway import InvalidInputError
from trainer.learning.agent import no_traffic, optimiser
from trainer.learning.moments import Mean
from trainer.learning.variables import trained_variables
from trainer.ppo.acting import Acting
from trainer.ppo.loss import Loss, Metrics
from trainer.ppo.state import Batch, Hyperparameters, Learner, Policy, Targets, Transition
from trainer.settings.ppo import SWEEPABLE, PpoConfig

_NAMES_OF_THE_RUN = {"agent", "variant", "seed", "iteration", "step", "return", "returns", *SWEEPABLE}
_NAMES_OF_THE_RUN |= {"steps_per_second", "peak_device_bytes", *no_traffic()}


class Updating:
    def __init__(self, config: PpoConfig, mean_of_all: Mean, micro_batch_size: int, acting: Acting, loss: Loss) -> None:
        self._config, self._mean_of_all, self._acting, self._loss = config, mean_of_all, acting, loss
        self._micro_batches = config.minibatch_size // micro_batch_size

    def new_learner(self, policy: Policy, hyperparameters: Hyperparameters) -> Learner:
        optimiser_state = self._optimiser(hyperparameters).init(trained_variables(policy.params))
        return Learner(policy, optimiser_state, policy.obs_moments, hyperparameters)

    def step(self, learner: Learner, minibatch: tuple[Transition, Targets]) -> tuple[Learner, Metrics]:
        policy, optimiser_state, obs_moments, hyperparameters = learner
        rows, targets = minibatch
        trained = trained_variables(policy.params)
        differentiated = jax.grad(self._loss_of, has_aux=True)
        gradients, metrics = self._mean_of_all(differentiated(trained, learner, rows, targets))
        updates, optimiser_state = self._optimiser(hyperparameters).update(gradients, optimiser_state)
        policy = policy._replace(params=flax.core.copy(policy.params, optax.apply_updates(trained, updates)))
        obs_moments = obs_moments and obs_moments.after(rows.obs, self._mean_of_all)
        return Learner(policy, optimiser_state, obs_moments, hyperparameters), metrics

    def _loss_of(self, trained: Any, learner: Learner, rows: Transition, targets: Targets) -> tuple[jax.Array, Metrics]:
        def apply(params: Any, obs: Any) -> Any:
            policy = learner.policy._replace(params=params)
            return self._acting.apply(policy, obs, targets.memory, rows.terminated | rows.truncated)[:2]

        stored = {name: value for name, value in rows._asdict().items() if name in Batch._fields}
        batch = Batch(**stored, advantage=targets.advantage, value_target=targets.value)
        params = flax.core.copy(learner.policy.params, trained)
        return _with_metrics(self._loss(params, apply, batch, learner.hyperparameters))

    def _optimiser(self, hyperparameters: Hyperparameters) -> Any:
        config = self._config
        updates = config.iterations * config.epochs * config.num_minibatches
        adam = optimiser(config, hyperparameters.learning_rate, hyperparameters.max_grad_norm, updates)
        return optax.MultiSteps(adam, self._micro_batches) if self._micro_batches > 1 else adam


def _with_metrics(result: Any) -> tuple[jax.Array, Metrics]:
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {"loss": result})
    if getattr(loss, "shape", None) != () or not isinstance(metrics, dict):
        given = jax.tree.map(lambda leaf: list(jnp.shape(leaf)), result)
        raise InvalidInputError(f"the loss gives shapes {given}; expected a scalar, or a scalar and a dict of metrics")
    return loss, {name: _mean_of_metric(name, values) for name, values in metrics.items()}


def _mean_of_metric(name: Any, values: Any) -> jax.Array:
    if not isinstance(name, str) or not name.isprintable():
        raise InvalidInputError(f"the loss has a metric named {name!r}; expected one line of text")
    if name in _NAMES_OF_THE_RUN:
        raise InvalidInputError(f"the loss has a metric named {name!r}, which a run's records use; rename it")
    if not isinstance(values, int | float) and not hasattr(values, "shape"):
        raise InvalidInputError(f"the loss's metric {name!r} is a {type(values).__name__}; expected numbers")
    return jnp.mean(values)
