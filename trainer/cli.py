"""The `spillway-train` command. JAX takes seconds to load, so it waits until the flags have been checked."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tyro

from spillway import SpillwayError
from trainer import library
from trainer.compilation_cache import use_a_compilation_cache
from trainer.interrupts import remembering_interrupts
from trainer.registry import ALGORITHMS
from trainer.runs import reports
from trainer.settings.evaluation import EvalConfig
from trainer.settings.loading import load
from trainer.settings.ppo import ActorConfig, PlanConfig
from trainer.settings.rendering import RenderConfig
from trainer.settings.run import RunConfig

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def _train(config: RunConfig) -> str:
    name = config.dataset or config.new_name()
    out = Path(os.path.expanduser(config.out or Path("runs", name)))
    if config.retention and not config.resume:
        config = replace(config, dataset=name)
    return reports.summary(library.train(replace(config, out=out), progress=True).summary, out)


def _plan(config: PlanConfig) -> str:
    from trainer.runs.ppo import plan

    planned, packed = plan(config)
    if config.json:
        return json.dumps(asdict(planned) | {"with_pack": asdict(packed) if packed.packed_bytes else None}, indent=2)
    return reports.plan(config, planned, packed)


def _eval(config: EvalConfig) -> str:
    from trainer.runs.evaluation import evaluate

    result = evaluate(config)
    return json.dumps(result, indent=2) if config.json else reports.evaluation(result)


def _render(config: RenderConfig) -> str:
    from trainer.runs.rendering import render

    return render(config)


def _actor(config: ActorConfig) -> str:
    from trainer.actors.actor import act

    return f"The learner has finished. This actor uploaded {act(config)} segments."


_COMMANDS: dict[str, tuple[Any, Callable[[Any], str]]] = {
    **{name: (algorithm.config, _train) for name, algorithm in ALGORITHMS.items()},
    "plan": (PlanConfig, _plan),
    "eval": (EvalConfig, _eval),
    "render": (RenderConfig, _render),
    "actor": (ActorConfig, _actor),
}


def _collect_cycles_seldom() -> None:
    """Importing and tracing make millions of objects. Searching them for cycles would slow the start and the end."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def _report_unless_abandoned(unraisable: "sys.UnraisableHookArgs") -> None:
    """Orbax closes its event loop when one read of a checkpoint fails. Each other read would print a traceback."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def main() -> None:
    sys.unraisablehook = _report_unless_abandoned
    # JAX would take three quarters of the GPU at once, and leave no room for a second trainer.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    use_a_compilation_cache()
    _collect_cycles_seldom()
    name, *arguments = sys.argv[1:] or ["--help"]
    if name not in _COMMANDS:  # this prints the help, or the mistake, and exits
        kinds = {name: kind for name, (kind, _) in _COMMANDS.items()}
        tyro.extras.subcommand_cli_from_dict(kinds, prog="spillway-train", args=[name])
    kind, command = _COMMANDS[name]
    try:
        with remembering_interrupts():
            print(command(load(kind, arguments, f"spillway-train {name}")))
    except (SpillwayError, OSError) as error:
        sys.exit(f"spillway-train: {error}")
    except KeyboardInterrupt:
        print("spillway-train: interrupted", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
