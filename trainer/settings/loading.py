"""A command's settings. Flags override the TOML file, which overrides a resumed run's, and all the preset's."""

import argparse
import os
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tyro

from spillway import InvalidInputError
from trainer.settings.checks import flag
from trainer.settings.cluster import own_settings
from trainer.settings.conversion import typed
from trainer.settings.run import RunConfig, over_preset
from trainer.settings.saved import settings_to_resume

_FREE_ON_RESUME = {
    *("total_steps", "checkpoint_seconds", "store_timeout", "retain", "segment_steps", "store", "pack", "devices"),
    "fast_convolutions",
}


def load(kind: Any, arguments: Sequence[str], program: str) -> Any:
    config = (_layered if issubclass(kind, RunConfig) else tyro.cli)(kind, args=arguments, prog=program)
    config.check()
    return config


def _layered(kind: type[RunConfig], *, args: Sequence[str], prog: str) -> RunConfig:
    early = _early_flags(args)
    given = _read_toml(kind, Path(early["config"])) if "config" in early else {}
    saved: dict[str, Any] = {}
    out, cluster = (early.get(name, given.get(name)) for name in ("out", "cluster"))
    own = own_settings(cluster, out) if cluster and hasattr(kind, "cluster") else {}
    if early.get("resume", given.get("resume")):
        out = own.get("out", out)
        saved = settings_to_resume(kind, out)
        if not saved and "env" not in early | given:  # with --env, one command serves a job's start and its restarts
            raise InvalidInputError(f"there is no run to resume in {out}")
    chosen: dict[str, Any] = {name: early[name] for name in ("env", "preset") if name in early}
    defaults = over_preset(kind, saved | given | typed(kind, chosen, "flag"))
    config = tyro.cli(kind, args=args, prog=prog, default=defaults)
    config = replace(config, **own)
    if "sweep" in early:  # of a repeated flag, tyro keeps only the last
        config = replace(config, sweep=tuple(early["sweep"]))  # type: ignore[call-arg]
    _require_unchanged(config, saved)
    return replace(config, config=None)


def completed[Config: RunConfig](config: Config) -> Config:
    """Checked settings from those that Python code made, whose values may be plain, as in a TOML file."""
    config = replace(config, **typed(type(config), vars(config), "config"))
    if config.config:
        raise InvalidInputError("only the command reads a TOML file; pass its values to PpoConfig.of instead")
    if cluster := getattr(config, "cluster", None):
        config = replace(config, **own_settings(cluster, None))
    if config.resume:
        saved = settings_to_resume(type(config), config.out)
        chosen_then: dict[str, Any] = {name: saved.get(name) for name, value in vars(config).items() if value is None}
        config = replace(config, **chosen_then)
        _require_unchanged(config, saved)
    config.check()
    return config


def _require_unchanged(config: RunConfig, saved: dict[str, Any]) -> None:
    for name in saved.keys() - _FREE_ON_RESUME:
        if getattr(config, name) != saved[name]:
            raise InvalidInputError(f"the run in {config.out} has {flag(name)} {saved[name]}, which cannot change")


def _early_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """Those that decide the defaults of the others. What is wrong with them is for the full parser to say."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--env", "--preset", "--config", "--out", "--cluster"):
        parser.add_argument(name, nargs="?")
    parser.add_argument("--sweep", nargs="*", action="extend")
    parser.add_argument("--resume", action="store_true", default=None)
    return {name: value for name, value in vars(parser.parse_known_args(arguments)[0]).items() if value is not None}


def _read_toml(kind: type[RunConfig], path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(Path(os.path.expanduser(path)).read_text("utf-8-sig"))
    except ValueError as error:
        raise InvalidInputError(f"{path} is not TOML in UTF-8: {error}") from None
    if not values:
        raise InvalidInputError(f"{path} has no settings")
    return typed(kind, values, path)
