"""The training loop, with its records and checkpoints."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import jax
import numpy as np

from spillway import Writer
from trainer.interrupts import raise_swallowed_interrupt
from trainer.learning.agent import Algorithm, Player
from trainer.runs.curves import Curves
from trainer.runs.health import FaultCheck, finite_agents
from trainer.runs.metrics import MetricsLog, known_mean, known_means
from trainer.runs.picture import save_curve
from trainer.runs.progress import progress
from trainer.runs.result import Result
from trainer.runs.run import Run, device_name, require_the_same_loss_params, write_json
from trainer.runs.slow_convolutions import warn_of_slow_convolutions
from trainer.runs.summary import costs, summary_of

_MOST_RECORDS = 500


def train(run: Run, algorithm: Algorithm, player: Player, write_with: Callable[[Writer], None] | None = None) -> Result:
    """Run the iterations that are left. Before the first, `write_with` is given the run's writer, if it has one."""
    config, first, agents = run.config, run.first_iteration, run.config.agents
    record_every, resumed_step = math.ceil(config.iterations / _MOST_RECORDS), first * config.iteration_steps
    faults = FaultCheck(run.envs, len(agents), first * config.num_steps)
    warn_of_slow_convolutions(run, player)
    with ExitStack() as stack:
        bar = stack.enter_context(
            progress(first, config.iterations, config.iteration_steps, is_shown=run.shows_progress)
        )
        bar.say(f"Training on {device_name()}")
        bar.say(_about_compiling())
        state, clock = _first_state(run, algorithm)

        # These replace what an earlier process left, so they wait until a resume can no longer be refused.
        if write_with and run.dataset:
            write_with(run.writer())
        curves = Curves(agents, run.out, resumed_step)
        log = stack.enter_context(closing(MetricsLog(run.out, agents, resumed_step))) if run.out else None
        run.save_settings()

        saved_at = time.monotonic()
        for done in range(first + 1, config.iterations + 1):
            began = time.perf_counter()
            state, metrics = jax.block_until_ready(algorithm.iterate(state, done - 1))
            if done > first + 1 and done > algorithm.compiling_iterations:
                clock += (time.perf_counter() - began, config.iteration_steps * len(agents))
            raise_swallowed_interrupt()
            faults.after_playing(state.actor)

            is_last, step = done == config.iterations, done * config.iteration_steps
            if done % record_every == 0 or is_last or bar.prints(done):
                returns = known_means(state.returns, len(agents))
                losses = {name: known_means(values, len(agents)) for name, values in metrics.items()}
                curves.add(step, {"return": returns} | losses)
                if log:
                    log.write(done, step, returns, losses, costs(algorithm, clock))
                bar.show(done, known_mean(returns))
                if any(np.isnan(values).all() for values in losses.values()):
                    finite_agents(state.learner.policy, len(agents))

            is_due = is_last or time.monotonic() - saved_at >= config.checkpoint_seconds
            if run.checkpoints and run.team.all_gather(is_due).any():
                finite_agents(state.learner.policy, len(agents))  # or a ruined state would take a good one's place
                run.checkpoints.save(done, _checkpoint(run, algorithm, state, clock))
                saved_at = time.monotonic()

    summary = summary_of(run, algorithm, state, clock)
    if run.out:
        save_curve(run.out, config.env, agents)
        write_json(run.out / "summary.json", summary)
    return Result(agents, *curves.arrays(), summary, state.learner.policy, player, run.envs.obs_types)


def _about_compiling() -> str:
    folder = jax.config.values["jax_enable_compilation_cache"] and jax.config.values["jax_compilation_cache_dir"]
    return "Compiling the first iteration." + (f" What is kept in {folder} makes a repeat quicker." if folder else "")


def _checkpoint(run: Run, algorithm: Algorithm, state: Any, clock: np.ndarray) -> dict[str, Any]:
    if state.actor:
        state = state._replace(actor=state.actor._replace(env_state=run.envs.saved(state.actor.env_state)))
    totals = {name: np.float64(value) for name, value in algorithm.totals.items()}
    return {"state": state, "totals": totals, "clock": clock}


def _first_state(run: Run, algorithm: Algorithm) -> tuple[Any, np.ndarray]:
    """Also the seconds and the steps that have been timed."""
    state, clock = algorithm.init(), np.zeros(2)
    if not run.checkpoints or not run.first_iteration:
        return state, clock
    saved = run.checkpoints.restore(run.first_iteration, _checkpoint(run, algorithm, state, clock))
    if run.own.loss_params is not None:
        require_the_same_loss_params(*(one.learner.hyperparameters.loss_params for one in (saved["state"], state)))
    algorithm.totals.update({name: type(algorithm.totals[name])(value) for name, value in saved["totals"].items()})
    actor = state.actor  # envs whose state went with the process start new episodes
    if actor and run.envs.restorable:
        actor = saved["state"].actor
        actor = actor._replace(env_state=run.envs.restored(actor.env_state, state.actor.env_state))
    return run.team.placed(saved["state"]._replace(actor=actor)), np.array(saved["clock"])
