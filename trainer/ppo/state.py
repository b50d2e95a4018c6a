"""What PPO carries from step to step and stores. `T` is steps and `N` envs. Parts that are turned off are None."""

from typing import Any, NamedTuple

import jax

from trainer.learning.moments import Moments


class Transition(NamedTuple):
    obs: Any
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    final_value: jax.Array  # of the observation before the reset where `truncated`, and else 0
    final_obs: Any  # that observation where the episode ended, and else zeros


KEPT = [name for name in Transition._fields if name not in ("obs", "final_obs")]


class Hyperparameters(NamedTuple):
    """What can differ between the agents of a population, and between runs, without compiling again."""

    learning_rate: jax.Array
    max_grad_norm: jax.Array
    discount: jax.Array
    gae_lambda: jax.Array
    clip: jax.Array
    entropy_weight: jax.Array
    value_weight: jax.Array
    loss_params: Any  # the user's own, for their own loss


class Policy(NamedTuple):
    params: Any
    obs_moments: Moments | None  # fixed for an iteration, so that stored observations look as they did when acting


class Boundary(NamedTuple):
    """What an update needs to know of each env beyond the rollout's rows."""

    score: jax.Array  # [N] the episode's return before the first step
    discounted_score: jax.Array  # [N] the same for the sum that rewards are normalised by
    memories: Any  # [N, sequences, size] the recurrent state at the start of each sequence
    last_value: jax.Array  # [N] of the observation after the last step


class Actor(NamedTuple):
    env_state: Any
    obs: Any
    key: jax.Array
    step: jax.Array  # within the rollout, if the policy is recurrent
    score: jax.Array
    discounted_score: jax.Array
    memory: Any
    memories: Any


class Targets(NamedTuple):
    """What was worked out for some rows after the rollout."""

    advantage: jax.Array
    value: jax.Array
    memory: Any  # at the start of each sequence


class Batch(NamedTuple):
    """The `[B]` rows that a loss is given. `log_prob` and `value` are those of the policy that acted."""

    obs: Any
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    advantage: jax.Array  # standardised over the minibatch
    value_target: jax.Array


class Learner(NamedTuple):
    policy: Policy
    optimiser_state: Any
    next_obs_moments: Moments | None
    hyperparameters: Hyperparameters


class Statistics(NamedTuple):
    returns: jax.Array
    return_moments: Moments | None


class State(NamedTuple):
    actor: Any  # an Actor, unless other processes do the acting
    learner: Any  # a Learner
    return_moments: Moments | None
    returns: jax.Array  # of the latest episodes
    key: jax.Array

    @property
    def statistics(self) -> Statistics:
        return Statistics(self.returns, self.return_moments)
