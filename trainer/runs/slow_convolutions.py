"""Telling a user who could train much faster with `--fast-convolutions`."""

import logging
from functools import lru_cache
from typing import Any

import jax

from trainer.envs.checked import CheckedEnvs
from trainer.runs.run import Run

log = logging.getLogger("spillway")


def warn_of_slow_convolutions(run: Run, player: Any) -> None:
    config = run.config
    # Several processes take their gradient steps one by one anyway.
    if config.fast_convolutions or jax.default_backend() != "cpu" or run.team.size > 1:
        return
    is_built_in = run.own.network is None
    has_convolutions = config.network == "cnn" if is_built_in else _convolves(player, run.envs, config.num_envs)
    if has_convolutions:
        log.warning("--fast-convolutions would train this network several times faster. Results change by rounding.")


@lru_cache(maxsize=8)
def _convolves(player: Any, envs: CheckedEnvs, num_envs: int) -> bool:
    def act(key: jax.Array, obs: Any) -> Any:
        return player.choose(player.new_policy(key), obs, player.no_memory(num_envs), None)

    return "conv_general_dilated" in str(jax.make_jaxpr(act)(jax.random.key(0), envs.obs_types))
