"""Settings from a file or from Python, whose values are plain and whose names may be misspelt."""

import difflib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_type_hints

import numpy as np
import pydantic

from spillway import InvalidInputError


def typed(kind: type[Any], values: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Plain values as the types that the fields of `kind`, a dataclass of settings, have."""
    hints = get_type_hints(kind)
    types = {field.name: hints[field.name] for field in fields(kind)}
    converted = {}
    for key, value in values.items():
        if (name := key.replace("-", "_")) not in types:
            near = " or ".join(difflib.get_close_matches(name.lower(), types, 2))
            advice = f"did you mean {near}?" if near else "the settings are the flags of --help, outside any [table]"
            raise InvalidInputError(f"{source}: there is no setting {key!r}; {advice}")
        if name in converted:
            raise InvalidInputError(f"{source}: {name} is set twice")
        if name == "sweep" and isinstance(value, Mapping):
            value = [f"{axis}={','.join(map(str, np.ravel(points)))}" for axis, points in value.items()]
        if isinstance(value, bool) and types[name] is not bool:  # pydantic would take it for 0 or 1
            raise InvalidInputError(f"{source}: {key} = {value!r}: expected a number or a name")
        try:
            converted[name] = pydantic.TypeAdapter(types[name]).validate_python(value)
        except pydantic.ValidationError as error:
            raise InvalidInputError(f"{source}: {key} = {value!r}: {error.errors()[0]['msg']}") from None
    return converted
