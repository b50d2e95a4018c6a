"""From the command line to the command that it names."""

import sys
from dataclasses import field, fields, is_dataclass, make_dataclass
from functools import partial
from importlib import import_module
from typing import Annotated, Any

import tyro

from store_server.commands.messages import errors_as_messages
from store_server.commands.options import Episodes, Export, Import, Info, Ls, Rm, Verify
from store_server.commands.variables import from_environment, variable_for
from store_server.settings import Serve

# With DisallowNone, a script's `--iteration None` is an error, and not a choice of every iteration.
_STYLE = (tyro.conf.FlagCreatePairsOff, tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
_REMOTE_COMMANDS = {Ls: "ls", Info: "info", Episodes: "episodes", Rm: "rm", Export: "export", Import: "import_"}


def dispatch() -> None:
    commands = {module.rstrip("_"): options for options, module in _REMOTE_COMMANDS.items()}
    flags = {word[2:].partition("=")[0].replace("-", "_") for word in sys.argv[1:] if word.startswith("--")}
    with errors_as_messages():
        command = tyro.extras.subcommand_cli_from_dict(
            {"serve": _showing_variables(Serve), **commands, "verify": Verify}, prog="spillway-store", config=_STYLE
        )
        if isinstance(command, Serve):
            from store_server.serve import serve

            with from_environment(command, flags) as command:
                serve(command)
        elif isinstance(command, Verify):
            from store_server.commands.verify import verify

            with from_environment(command, flags | {"drop_damaged", "rebuild_catalog"}) as command:
                sys.exit(0 if verify(command) else 1)
        else:
            import_module(f"store_server.commands.{_REMOTE_COMMANDS[type(command)]}").run(command)


def _showing_variables(options: Any) -> type:
    """A subclass whose help names each option's variable."""
    described: list[Any] = []
    for option in fields(options):
        if is_dataclass(option.type):
            group = _showing_variables(option.type)
            described.append((option.name, group, field(default_factory=group)))
        else:
            hint = partial("(default: {1}; variable: {0})".format, variable_for(option.name))
            described.append((option.name, Annotated[option.type, tyro.conf.arg(help_behavior_hint=hint)], option))
    return make_dataclass(
        options.__name__, described, bases=(options,), namespace={"__doc__": options.__doc__}, frozen=True
    )
