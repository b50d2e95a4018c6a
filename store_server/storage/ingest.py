"""From an uploaded segment to the bytes of its shards, with every frame test-decoded on the way."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from store_server.protocol.errors import InvalidInputError
from store_server.protocol.frames import Frames, as_bytes, check_frames, compress_chunk, compress_rows, decompress_rows
from store_server.protocol.message import Buffer, Column
from store_server.protocol.schema import Field, Schema
from store_server.storage import shard
from store_server.storage.zarr_metadata import fill_value

_PIECE_BYTES = 2**20  # part of the format: digests are taken over pieces of this size
_PIECES_A_TASK = 4
_CORES = os.cpu_count() or 1
_checkers = ThreadPoolExecutor(_CORES, thread_name_prefix="spillway-check")


@dataclass(frozen=True)
class Upload:
    steps: int
    envs: int
    columns: list[Column]

    def __post_init__(self) -> None:
        for column in self.columns:
            name, expected = column.field.name, column.field.row_count(self.steps, self.envs)
            if len(column.rows) != expected:
                raise InvalidInputError(
                    f"field {name!r} has {len(column.rows)} rows; "
                    f"expected {expected}, for {self.steps} steps of {self.envs} envs",
                    field=name,
                )

    @property
    def fields(self) -> tuple[Field, ...]:
        return tuple(column.field for column in self.columns)

    @property
    def raw_bytes(self) -> int:
        return sum(len(column.rows) * column.field.row_bytes for column in self.columns)


def check_and_digest(upload: Upload) -> str:
    """Decode every frame, since a bad one is undefined behaviour on a reader's GPU, and hash the values."""
    digest = xxhash.xxh3_128()
    for column in sorted(upload.columns, key=lambda column: column.field.name):
        field, rows = column.field, column.rows
        if isinstance(rows, Frames):
            check_frames(rows, field.row_bytes, field.name)
        piece_rows = max(1, _PIECE_BYTES // max(field.row_bytes, 1))
        task_rows = piece_rows * _PIECES_A_TASK
        tasks = [rows[start : start + task_rows] for start in range(0, len(rows), task_rows)]
        work = partial(_hash_pieces, field, piece_rows)
        for hashes in _checkers.map(work, tasks) if len(tasks) > 1 else map(work, tasks):
            digest.update(hashes)
    return digest.hexdigest()


def _hash_pieces(field: Field, piece_rows: int, rows: np.ndarray | Frames) -> bytes:
    scratch = np.empty((min(piece_rows, len(rows)), field.row_bytes), np.uint8)
    hashes = []
    for start in range(0, len(rows), piece_rows):
        piece = rows[start : start + piece_rows]
        if isinstance(piece, Frames):
            try:
                piece = decompress_rows(piece, scratch[: len(piece)])
            except RuntimeError as error:
                raise InvalidInputError(
                    f"field {field.name!r} has a frame that does not decode: {error}", field=field.name
                ) from None
        hashes.append(xxhash.xxh3_128_digest(piece.reshape(-1).data))
    return b"".join(hashes)


def working_bytes(upload: Upload, schema: Schema) -> int:
    """At most how much memory it takes, beyond the upload itself, to check it and to build its shards."""
    given = {column.field.name: column.rows for column in upload.columns}
    total = 0
    for field in schema.fields:
        rows = given[field.name]
        if isinstance(rows, Frames):
            total += 128 * len(rows)  # walking the frames
        if not field.wide:
            total += 4 * schema.segment_bytes(field)  # decoded, padded, compressed and joined
        else:
            total += 48 * field.row_count(schema.max_steps, schema.max_envs)  # the index
            total += 0 if isinstance(rows, Frames) else 2 * rows.nbytes + 256 * len(rows)
    decoded_at_once = max(min(len(given[field.name]), _CORES) * field.row_bytes for field in schema.fields)
    return total + max(decoded_at_once, min(upload.raw_bytes, _CORES * _PIECE_BYTES))


def build_shards(upload: Upload, schema: Schema, record: dict[str, Any]) -> dict[str, tuple[list[Buffer], str]]:
    """Each field's file and checksum. A field with empty rows has no chunks, and so no file."""
    encoded = json.dumps(record, separators=(",", ":")).encode()
    given = {column.field.name: column.rows for column in upload.columns}
    shards = {}
    for field in schema.fields:
        if not field.row_bytes:
            continue
        rows = given[field.name]
        present = np.zeros(field.leading_shape(schema.max_steps, schema.max_envs), bool)
        present[tuple(map(slice, field.leading_shape(upload.steps, upload.envs)))] = True
        if field.wide:
            frames = rows if isinstance(rows, Frames) else compress_rows(rows, _CORES)
        else:
            frames, present = compress_chunk(_padded_chunk(field, rows, present)), np.ones(1, bool)
        shards[field.name] = shard.build(frames, present, encoded, field.name)
    return shards


def _padded_chunk(field: Field, rows: np.ndarray | Frames, present: np.ndarray) -> np.ndarray:
    if isinstance(rows, Frames):
        rows = decompress_rows(rows, np.empty((len(rows), field.row_bytes), np.uint8))
    if present.all():
        return rows
    chunk = as_bytes(np.full((present.size, *field.stored_shape), fill_value(field), field.stored_dtype), present.size)
    chunk[present.reshape(-1)] = rows
    return chunk
