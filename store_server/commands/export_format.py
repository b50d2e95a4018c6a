"""An export's Zarr group, which docs/commands.md describes. Each field's rows lie end to end, segment by segment."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, JsonValue

from spillway.protocol.schema import Field, Schema
from store_server.storage import zarr_metadata

KEY = "spillway_export"
UNFINISHED = "spillway-export-unfinished"  # a file that is there from before the first chunk until after the last
_UNSET = -1
_OPTIONAL = ("writer", "first_step", "iteration", "policy_version")
_NUMBERS = ("id", "steps", "envs", "incarnation", *_OPTIONAL)

# What is kept of a segment's record. Each part is an array of the group, called `segment_<part>`.
RECORD = np.dtype([*((part, "<i8") for part in _NUMBERS), ("created", "<f8"), ("digest", "u1", (16,))])
RECORD_ARRAYS = {f"segment_{part}": part for part in RECORD.names or ()}
_TAKEN_NAMES = {*RECORD_ARRAYS, "segment_start", "row", "segment_env", UNFINISHED}


class Manifest(BaseModel):
    """The group's attribute `spillway_export`."""

    format: int  # the arrays are always plain, but from 2 on the fields may name a packing, which the digests rest on
    name: str
    uid: str
    fields: list[dict[str, JsonValue]]
    max_steps: int
    max_envs: int
    arrays: dict[str, str]
    writers: list[str]
    roles: dict[str, list[str]] = {}

    def dataset_schema(self) -> Schema:
        return Schema(tuple(map(Field.from_json, self.fields)), self.max_steps, self.max_envs)


def array_names(fields: Sequence[Field]) -> dict[str, str]:
    """As in the store's own tree, where no name ends with an underscore."""
    return {
        field: name + "_" * (name.lower() in _TAKEN_NAMES) for field, name in zarr_metadata.array_names(fields).items()
    }


def pack(records: Iterable[dict[str, Any]]) -> tuple[np.ndarray, list[str]]:
    """Records as one small array, and the writers that it numbers, since not every Zarr reader takes strings."""
    writers: dict[str, int] = {}

    def packed(record: dict[str, Any]) -> tuple[Any, ...]:
        if record["writer"] is not None:
            record = record | {"writer": writers.setdefault(record["writer"], len(writers))}
        numbers = (_UNSET if record[part] is None else record[part] for part in _NUMBERS)
        return *numbers, record["created"], list(bytes.fromhex(record["digest"]))

    return np.fromiter(map(packed, records), RECORD), list(writers)


def origin(record: np.void, writers: list[str]) -> dict[str, Any]:
    """The query that appends a segment with this record."""
    query = {part: record[part].item() for part in ("incarnation", *_OPTIONAL) if record[part] != _UNSET}
    return query | ({"writer": writers[query["writer"]]} if "writer" in query else {})


def row_bounds(records: np.ndarray, per_segment: bool) -> np.ndarray:
    """Where each segment's rows start in a field's array, and then where the last one's end."""
    rows = records["envs"] if per_segment else records["envs"] * records["steps"]
    return np.concatenate([[0], rows.cumsum()])
