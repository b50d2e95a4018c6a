"""The settings that a run keeps in its folder."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from spillway import InvalidInputError
from trainer.settings.conversion import typed

SETTINGS_FILE = "settings.json"


class Saved(NamedTuple):
    command: str
    config: dict[str, Any]
    own: list[str]
    """The arguments that Python code gave to `train`, which no file can hold."""


def read_saved(out: Path) -> Saved:
    """What the folder of a run says about it."""
    path = Path(os.path.expanduser(out), SETTINGS_FILE)
    try:
        saved = json.loads(path.read_bytes())
        return Saved(saved["command"], saved["config"], saved.get("own", []))
    except (FileNotFoundError, NotADirectoryError):
        raise InvalidInputError(f"{out} is not the --out folder of a run: it has no {SETTINGS_FILE}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidInputError(f"{path} is damaged: {error!r}") from None


def settings_to_resume(kind: type[Any], out: str | Path | None) -> dict[str, Any]:
    """Empty if the run has not begun."""
    if not out:
        raise InvalidInputError("--resume needs --out, the folder of the run")
    if not Path(os.path.expanduser(out), SETTINGS_FILE).exists():
        return {}
    saved = read_saved(Path(out))
    if saved.command != kind.command:
        raise InvalidInputError(f"{out} holds a run of `spillway-train {saved.command}`, not of `{kind.command}`")
    return {"mask_actions": False} | typed(kind, saved.config, out)  # the first release did not record it
