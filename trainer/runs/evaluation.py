"""Scoring a checkpoint on fresh episodes."""

import os
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spillway import InvalidInputError
from trainer.envs import Envs
from trainer.envs.interface import cleared
from trainer.envs.opening import open_envs
from trainer.learning.agent import NOTHING_OWN, Player
from trainer.learning.teams import Team
from trainer.registry import ALGORITHMS
from trainer.runs.checkpoints import Checkpoints
from trainer.runs.metrics import known_mean
from trainer.runs.run import require_the_same_parts
from trainer.settings.conversion import typed
from trainer.settings.evaluation import EvalConfig
from trainer.settings.saved import read_saved


def evaluate(options: EvalConfig) -> dict[str, Any]:
    out = Path(os.path.expanduser(options.run))
    command, saved, _ = read_saved(out)
    require_the_same_parts(out, NOTHING_OWN)
    kind = ALGORITHMS[command].config
    config = replace(kind(**typed(kind, saved, out)), num_envs=options.episodes)
    with ExitStack() as stack:
        checkpoints = stack.enter_context(closing(Checkpoints(out, Team(), read_only=True)))
        if not (iterations := checkpoints.latest()):
            raise InvalidInputError(f"the run in {out} has no checkpoint yet")
        envs = stack.enter_context(open_envs(config.env, options.episodes, config.mask_actions))
        player = ALGORITHMS[command].load().player(config, envs)
        count, key = len(config.agents), jax.random.key(options.seed)
        keys = jax.random.split(key, count) if count > 1 else key
        example = jax.eval_shape(jax.vmap(player.new_policy) if count > 1 else player.new_policy, keys)
        policies = checkpoints.restore(iterations, {"state": {"learner": {"policy": example}}})["state"]["learner"]
        play = jax.jit(partial(_play, player, envs, options))
        results = [
            play(jax.tree.map(lambda leaf, agent=agent: leaf[agent] if count > 1 else leaf, policies["policy"]), key)
            for agent in range(count)
        ]
        scores, finished = map(np.array, zip(*results, strict=True))
    agents = [
        agent | {"mean_return": known_mean(one), "std": known_mean(one.std()), "unfinished": int((~done).sum())}
        for agent, one, done in zip(config.agents, scores, finished, strict=True)
    ]
    steps = iterations * replace(config, num_envs=saved["num_envs"]).iteration_steps
    return {"env": config.env, "steps": steps, "mean_return": known_mean(scores), "agents": agents}


def _play(player: Player, envs: Envs, options: EvalConfig, policy: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each env's first episode. Taking the first episodes to end would favour short ones."""

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, score, finished, env_state, obs, memory = carry
        action_key, step_key = jax.random.split(jax.random.fold_in(play_key, count))
        action, memory = player.choose(policy, obs, memory, None if options.greedy else action_key)
        result = envs.step(step_key, env_state, action)
        score += jnp.where(finished, 0.0, result.reward)
        return count + 1, score, finished | result.ended, result.state, result.obs, cleared(result.ended, memory)

    reset_key, play_key = jax.random.split(key)
    nothing = jnp.zeros(options.episodes)
    start = 0, nothing, nothing.astype(bool), *envs.reset(reset_key), player.no_memory(options.episodes)
    return jax.lax.while_loop(lambda carry: (carry[0] < options.max_steps) & ~carry[2].all(), step, start)[1:3]
