"""One PPO iteration: the same code for every storage, policy and number of agents or processes."""

from typing import Any

from spillway import offload
from trainer.ppo.loss import Metrics
from trainer.ppo.programs import Programs
from trainer.ppo.state import KEPT, Boundary, Policy, State


def iterate(ppo: Programs, state: State, storage: Any, iteration: int) -> tuple[State, Metrics, offload.Rollout]:
    state, rollout, boundary = collect(ppo, state, storage, iteration)
    state, metrics = learn(ppo, state, rollout, boundary)
    return state, metrics, rollout


def collect(ppo: Programs, state: State, storage: Any, iteration: int) -> tuple[State, offload.Rollout, Boundary]:
    """Play for `num_steps`. The observations go to the storage, and the small fields stay as `rollout.kept`."""
    policy, discount = state.learner.policy, state.learner.hyperparameters.discount
    (_, _, actor), rollout = offload.scan(
        ppo.acting.step, (policy, discount, state.actor), storage=storage, keep=KEPT, iteration=iteration, **ppo.sizes
    )
    return state._replace(actor=actor), rollout, ppo.boundary(policy, state.actor, actor)


def learn(ppo: Programs, state: State, rollout: offload.Rollout, boundary: Boundary) -> tuple[State, Metrics]:
    learner, kept = state.learner, rollout.kept

    # Advantages, by GAE.
    advantages, statistics = ppo.advantages(state.statistics, learner.hyperparameters, kept, boundary)

    # Shuffle: the positions of the rows of every minibatch, for all epochs.
    positions, targets, key = ppo.shuffle(state.key, advantages, kept.value, boundary)

    # Update: a gradient step on each minibatch, while the next ones are fetched.
    learner, metrics = ppo.update(rollout, learner, positions, targets)

    learner = learner._replace(policy=Policy(learner.policy.params, learner.next_obs_moments))
    return State(state.actor, learner, statistics.return_moments, statistics.returns, key), metrics
