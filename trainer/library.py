"""Training as a function. JAX is imported only once it is called, and after any other processes have been met."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from spillway import InvalidInputError
from trainer.interrupts import remembering_interrupts
from trainer.registry import ALGORITHMS
from trainer.settings.loading import completed
from trainer.settings.ppo import PpoConfig
from trainer.settings.run import RunConfig

if TYPE_CHECKING:
    from trainer.runs.result import Result


def train(
    config: RunConfig,
    *,
    envs: Callable[[int], Any] | None = None,
    network: Any = None,
    loss: Callable[..., Any] | None = None,
    loss_params: Any = None,
    progress: bool = False,
) -> "Result":
    """Train one agent or many, and give their parameters and curves. There is a folder only if `config.out` is set.

    A later call compiles nothing if only the seeds, the settings that can be swept, or `loss_params` have changed.

    Args:
        config: From `PpoConfig.of`, which takes the command's flags as keywords.
        envs: A function of `num_envs`, like that of `--env module:factory`. `config.env` is then only a name.
        network: A Flax module from `obs` to `(logits, value)`, or to `((mean, log_std), value)` for continuous
            actions. With `config.recurrent`, it also takes one step's `memory`, and gives the next one last.
        loss: `(params, apply, batch, hyperparameters)` to a scalar, or to a scalar and a dict of metrics.
            `apply(params, batch.obs)` gives the distribution over actions and the values.
        loss_params: A pytree whose leaves have a first axis of variants. Each variant is trained with every seed and
            swept setting, and reaches the loss as `hyperparameters.loss_params`.
        progress: Say on stderr how it is going.
    """
    from trainer.learning.agent import Own
    from trainer.learning.loss_params import by_variant
    from trainer.runs.processes import joined

    if not isinstance(config, RunConfig):
        raise InvalidInputError(f"config must come from PpoConfig.of(...), not be a {type(config).__name__}")
    if not isinstance(config, PpoConfig) and any(part is not None for part in (network, loss, loss_params)):
        raise InvalidInputError("only PPO takes a network or a loss of your own")
    _require_kinds(envs, network, loss, loss_params)
    if isinstance(config, PpoConfig):
        loss_params, variants = by_variant(loss_params)
        if config.variants not in (1, variants):
            raise InvalidInputError(
                f"variants is {config.variants}, but it counts the sets of loss_params: {variants}. Leave it out; "
                "num_seeds or sweep trains more agents"
            )
        config = replace(config, variants=variants)
    config = completed(config)

    with remembering_interrupts(), joined(config) as team, ExitStack() as stack:
        from trainer.runs.run import Run  # importing the environments starts JAX, and then it is too late to join

        run = Run(config, team, Own(envs, network, loss, loss_params), stack, shows_progress=progress)
        return ALGORITHMS[config.command].load().train(run.config, run)


def _require_kinds(envs: Any, network: Any, loss: Any, loss_params: Any) -> None:
    if envs is not None and not callable(envs):
        raise InvalidInputError(f"envs must be a function of num_envs, not a {type(envs).__name__}")
    if network is not None and (isinstance(network, type) or not hasattr(network, "init")):
        raise InvalidInputError("network must be an instance of a flax.linen.Module; nnx.bridge.to_linen makes one")
    if loss_params is not None and loss is None:
        raise InvalidInputError("loss_params has no use without a loss that reads them")
