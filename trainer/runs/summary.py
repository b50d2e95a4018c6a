"""What a run says of itself at its end."""

import hashlib
from typing import Any

import jax
import numpy as np

from trainer.learning.agent import Algorithm
from trainer.learning.variables import trained_part
from trainer.runs.health import finite_agents
from trainer.runs.metrics import known_mean, known_means
from trainer.runs.packing import packing_gain
from trainer.runs.run import Run


def costs(algorithm: Algorithm, clock: np.ndarray) -> dict[str, Any]:
    seconds, steps = clock.tolist()
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return {"steps_per_second": steps / seconds if steps else None, "peak_device_bytes": peak} | algorithm.totals


def summary_of(run: Run, algorithm: Algorithm, state: Any, clock: np.ndarray) -> dict[str, Any]:
    config, policy = run.config, jax.device_get(trained_part(state.learner.policy))
    finite = finite_agents(policy, len(config.agents))
    returns = np.where(finite, known_means(state.returns, len(finite)), np.nan)
    info = run.dataset.info() if run.dataset else {}
    gain = packing_gain(_latest_observations(run, state))
    return {
        "final_return": known_mean(returns),
        "final_returns": [known_mean(one) for one in returns],
        "agents": [agent | {"diverged": not good} for agent, good in zip(config.agents, finite.tolist(), strict=True)],
        "steps": config.iterations * config.iteration_steps,
        "params_sha256": hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(policy))).hexdigest(),
        "dataset": info.get("name"),
        "zarr_path": info.get("zarr_path"),
        "compression_ratio": info.get("compression_ratio"),
        "codec": run.dataset.codec(jax.local_devices()[0]) if run.dataset else None,
        "packed": any("packing" in field for field in info["fields"]) if info else config.pack and gain is not None,
        "packing_gain": gain,
        **costs(algorithm, clock),
        "config": config.recorded(),
    }


def _latest_observations(run: Run, state: Any) -> Any:
    if state.actor is None:  # other processes did the acting
        assert run.dataset
        latest = run.dataset.segments()[-1:]
        return [run.dataset.gather(one["first_row"] + np.arange(one["envs"]), fields="obs").data for one in latest]
    obs = jax.device_get(state.actor.obs)
    return jax.tree.map(np.concatenate, obs) if len(run.config.agents) > 1 else obs
