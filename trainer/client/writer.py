"""Appending segments in the background."""

import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from store_server.protocol import message
from store_server.protocol.errors import InvalidInputError, SpillwayError, require_int, require_number
from store_server.protocol.message import Buffer, Column
from store_server.protocol.schema import Field, PartialSchema, Schema, segment_size
from trainer.client import leaves
from trainer.client.codecs import codec_of
from trainer.client.uploader import Encode, Uploader

if TYPE_CHECKING:
    from trainer.client.dataset import Dataset

DEFAULT_PENDING_BYTES = 2**29
_PUBLISH_SECONDS = 5
_MAX_LABEL_LENGTH = 240  # the store allows 256, and a split segment's key gets a suffix


class Writer:
    """One ordered stream of segments. Get one from `Dataset.writer`."""

    def __init__(
        self,
        dataset: "Dataset",
        name: str | None,
        first_step: int,
        max_pending_bytes: int,
        resume: bool = False,
        timeout: float | None = None,
    ) -> None:
        if resume and name is None:
            raise InvalidInputError("resume=True needs the name of the writer to resume")
        self.name = uuid.uuid4().hex[:12] if name is None else _label("the writer's name", name)
        self._dataset = dataset
        self._next_step = require_int("first_step", first_step)
        self._uploader = Uploader(require_int("max_pending_bytes", max_pending_bytes, 1))
        self._timeout = None if timeout is None else require_number("timeout", timeout)
        self._incarnation = dataset._resume(self.name, self._next_step) if resume else 0
        self._schema: Schema | None = None
        self._closed = False
        dataset._store._writers.add(self)

    def add(
        self,
        segment: Any,
        *,
        per_segment: Any = None,
        iteration: int | None = None,
        policy_version: int | None = None,
        key: str | None = None,
    ) -> None:
        """Queue a pytree of `[steps, envs, ...]` arrays, which the caller may overwrite or donate at once.

        Blocks only while `max_pending_bytes` are waiting. Raises if the segment does not fit the dataset, or if an
        earlier one could not be stored.

        Args:
            segment: If it has more steps than the dataset's `max_steps`, it is split along time.
            per_segment: A pytree of `[envs, ...]` arrays, such as a recurrent state at the segment's start.
            iteration: For reading and retention by iteration.
            policy_version: Kept in the segment's record.
            key: The dataset stores a segment with this key once, even across processes and restarts.
        """
        self._add(segment, per_segment, iteration, policy_version, key)

    def _add(
        self, segment: Any, per_segment: Any, iteration: int | None, policy_version: int | None, key: str | None
    ) -> list[Future[dict[str, Any]]]:
        """`add`, with the record of each stored segment to come."""
        self._uploader.raise_failure()
        numbers = {"iteration": iteration, "policy_version": policy_version}
        query = {name: require_int(name, value) for name, value in numbers.items() if value is not None}
        key = uuid.uuid4().hex if key is None else _label("key", key, ascii_only=True)
        arrays, structure = leaves.describe(segment)
        extras, extras_structure = leaves.describe(per_segment, per_segment=True)
        arrays += extras
        steps, envs = segment_size([(field, array.shape) for field, array in arrays])

        fields = tuple(field for field, _ in arrays)
        schema = self._schema or PartialSchema.from_json(self._dataset._info_if_exists()).schema_for(
            fields, steps, envs
        )
        schema.check_fields(fields)
        schema.check_size(steps, envs, may_split=not extras)
        self._schema = schema
        self._dataset._store._written_structures[self._dataset.name] = structure, extras_structure
        stored_as = {field.name: field for field in schema.fields}
        arrays = [(stored_as[field.name], array) for field, array in arrays]

        records = []
        for start in range(0, steps, schema.max_steps):
            length = min(schema.max_steps, steps - start)
            origin = query | {"writer": self.name, "incarnation": self._incarnation, "first_step": self._next_step}
            records.append(
                self._uploader.submit(
                    sum(field.row_count(length, envs) * field.row_bytes for field in fields),
                    partial(_capture, arrays, slice(start, start + length) if length < steps else None, length, envs),
                    partial(self._dataset._upload, origin, f"{key}/{start}" if start else key, self._timeout),
                )
            )
            self._next_step += length
        return records

    def flush(self) -> None:
        """Wait until everything added so far is on the store's disk, or raise why it is not."""
        self._uploader.flush()

    def close(self) -> None:
        """Flush, and bring the dataset's Zarr tree up to date for outside readers."""
        if self._closed:
            return
        try:
            self.flush()
            if self._schema:
                with suppress(SpillwayError):  # everything is stored, and the tree catches up by itself
                    self._dataset._transport.json("GET", self._dataset._path, timeout=_PUBLISH_SECONDS)
        finally:
            self._abandon()

    def _abandon(self) -> None:
        self._closed = True
        self._uploader.stop()
        self._dataset._store._writers.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._abandon()
            return
        try:
            self.close()
        except Exception as failure:
            if error is None:
                raise
            if failure is not error:
                error.add_note(f"Also, writer {self.name!r} could not store all its segments: {failure}")


def _capture(arrays: list[tuple[Field, Any]], part: slice | None, steps: int, envs: int) -> Encode:
    pending = [
        (field, codec_of(array).encode(field, array[part] if part else array, field.row_count(steps, envs)))
        for field, array in arrays
    ]

    def encode() -> Sequence[Buffer]:
        return message.encode([Column(field, finish()) for field, finish in pending], steps=steps, envs=envs)

    return encode


def _label(what: str, value: str, *, ascii_only: bool = False) -> str:
    is_text = isinstance(value, str) and value.isprintable() and value == value.strip()
    if not is_text or not 0 < len(value) <= _MAX_LABEL_LENGTH or (ascii_only and not value.isascii()):
        raise InvalidInputError(
            f"{what} must be 1 to {_MAX_LABEL_LENGTH} printable {'ASCII ' * ascii_only}characters "
            f"with no space at either end, not {value!r}"
        )
    return value
