"""Which leaves of a scan's outputs get tickets, and which are recorded beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from spillway.client.devices import is_held_exactly
from spillway.client.pytree import path_of
from spillway.offload.tickets.node import is_tickets
from spillway.protocol.errors import InvalidInputError, require_int
from spillway.protocol.schema import Field, field_name, select_names

Fields = str | Sequence[str] | Mapping[str, int]

_MOST_RECORDED_BYTES = 64  # of a row: rewards, flags and actions, but no second observation


@dataclass(frozen=True)
class Group:
    """Fields with the same leading axes, by their places among the leaves."""

    leading: tuple[int, ...]
    spilled: dict[int, Field]
    recorded: dict[int, Field]


def leading_axes_by_name(fields: Fields) -> dict[str, int]:
    names = [fields] if isinstance(fields, str) else fields
    if not isinstance(names, Mapping | list | tuple) or not names or not all(isinstance(one, str) for one in names):
        raise InvalidInputError(f"fields must be a name, some names, or a dict of names, not {fields!r}")
    axes = names if isinstance(names, Mapping) else dict.fromkeys(names, 1)
    return {name: require_int(f"the leading axes of field {name!r}", count) for name, count in axes.items()}


class Leaves:
    """Of `[steps, ...]` outputs, or their shapes. Those that are tickets already have no name."""

    def __init__(self, outputs: Any) -> None:
        with_paths, _ = jax.tree_util.tree_flatten_with_path(outputs, is_leaf=is_tickets)
        self._arrays = {
            place: (path_of(keys), leaf) for place, (keys, leaf) in enumerate(with_paths) if not is_tickets(leaf)
        }
        self.names = [field_name(path, False) for path, _ in self._arrays.values()]

    def immovable(self) -> list[str]:
        return [name for place, name in zip(self._arrays, self.names, strict=True) if not self._can_leave(place)]

    def has_any(self, wanted: Mapping[str, int]) -> bool:
        return any(f"{name}.".startswith(f"{one}.") for name in self.names for one in wanted)

    def groups(self, wanted: Mapping[str, int]) -> list[Group]:
        """In the order of `wanted`. PRNG keys and empty leaves stay as they are."""
        groups: dict[tuple[int, ...], Group] = {}
        left = {place: name for place, name in zip(self._arrays, self.names, strict=True) if self._can_leave(place)}
        for subtree, axes in wanted.items():
            chosen = select_names(self.names, [subtree])
            for place in [place for place, name in left.items() if name in chosen]:
                name, shape = left.pop(place), self._arrays[place][1].shape[1:]
                if len(shape) < axes:
                    raise InvalidInputError(
                        f"field {name!r} has shape {shape} at each step; expected {axes} leading axes", field=name
                    )
                group = groups.setdefault(shape[:axes], Group(shape[:axes], {}, {}))
                group.spilled[place] = self._field(place, axes)
        for place in left:
            shape = self._arrays[place][1].shape[1:]
            if beside := next((one for one in groups.values() if shape[: len(one.leading)] == one.leading), None):
                field = self._field(place, len(beside.leading))
                if field.row_bytes <= _MOST_RECORDED_BYTES:
                    beside.recorded[place] = field
        return list(groups.values())

    def _can_leave(self, place: int) -> bool:
        leaf = self._arrays[place][1]
        is_opaque = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
        return not is_opaque and leaf.size > 0 and is_held_exactly(leaf.dtype.name)

    def _field(self, place: int, leading_axes: int) -> Field:
        path, leaf = self._arrays[place]
        return Field.create(field_name(path, False), leaf.dtype.name, leaf.shape[1 + leading_axes :], path)
