"""`spillway-train ppo` and `plan`."""

from dataclasses import replace

import jax

from spillway import SpillwayError, offload
from trainer.envs.opening import open_envs
from trainer.ppo import planning
from trainer.ppo.acting import Acting
from trainer.ppo.training import Ppo
from trainer.runs import loop
from trainer.runs.packing import first_observations
from trainer.runs.reports import advice
from trainer.runs.result import Result
from trainer.runs.run import Run
from trainer.settings.ppo import PlanConfig, PpoConfig

player = Acting


def train(config: PpoConfig, run: Run) -> Result:
    ppo = Ppo(config, run.envs, config.storage, run.own)
    if len(set(run.team.all_gather(ppo.planned.micro_batch_size).tolist())) > 1:
        raise SpillwayError("the processes' devices differ in memory; give them all one --micro-batch-size")
    run.keep_sizes(segment_steps=ppo.planned.segment_steps, micro_batch_size=ppo.planned.micro_batch_size)
    try:
        return loop.train(run, ppo, ppo.acting, ppo.write_with)
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either, by where it allocates
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
    packing = first_observations(config, run.own.envs) if config.pack else None
    with_free_sizes = replace(config, segment_steps=None, micro_batch_size=None)
    used, best = (planning.plan(one, ppo.acting, packing=packing) for one in (config, with_free_sizes))
    raise SpillwayError(advice(config, used, best))


def plan(config: PlanConfig) -> tuple[offload.Plan, offload.Plan]:
    """The plan for these settings, and the one with `--pack`."""
    with open_envs(config.env, config.num_envs, config.mask_actions) as envs:
        acting = Acting(config, envs)
        packed = planning.plan(config, acting, config.device_bytes, first_observations(config))
        return packed if config.pack else planning.plan(config, acting, config.device_bytes), packed
