"""From the columns of a reply to the user's pytree."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from store_server.protocol.message import WEIGHT_FIELD, Column
from trainer.client import leaves
from trainer.client.codecs.interface import Codec
from trainer.client.pytree import Structure, nested_dicts


@dataclass(frozen=True)
class Batch:
    """Rows of a dataset, along the first axis of every leaf, or along the first two if `length=` was given."""

    data: Any
    """The pytree that was written. In a known structure, fields that were not asked for are None."""
    rows: np.ndarray
    """The row ids, always NumPy int64, because JAX would cut them to 32 bits."""
    per_segment: Any = None
    """Any per-segment fields that `fields=` named: for each row, the value of its segment and env."""
    weights: np.ndarray | None = None
    """For a sample, the importance weights: always NumPy float32 `[size]`, of which the largest is 1."""


def decode_columns(columns: list[Column], codec: Codec) -> dict[str, Any]:
    return {one.field.name: leaves.wrap_keys(one.field, codec.decode(one.field, one.rows)) for one in columns}


def assemble(
    reply: list[Column],
    codec: Codec,
    structure: Structure | None,
    per_segment_structure: Structure | None,
    length: int | None = None,
) -> Batch:
    """A batch in the given structures. Without one that has a place for every field, it is nested dicts."""
    *columns, row_ids = reply
    rows = row_ids.row_ids().copy()
    weights = columns.pop().numbers(WEIGHT_FIELD).copy() if columns[-1].field == WEIGHT_FIELD else None
    return Batch(
        _tree([column for column in columns if not column.field.per_segment], codec, structure, length),
        rows.reshape(-1, length) if length else rows,
        _tree([column for column in columns if column.field.per_segment], codec, per_segment_structure, length),
        weights,
    )


def _tree(columns: list[Column], codec: Codec, structure: Structure | None, length: int | None) -> Any:
    if not columns:
        return None
    values = decode_columns(columns, codec)
    if length:
        values = {name: leaf.reshape(len(leaf) // length, length, *leaf.shape[1:]) for name, leaf in values.items()}
    if structure and values.keys() <= structure.names:
        return structure.fill(values)
    return nested_dicts({column.field.path: values[column.field.name] for column in columns})
