"""A handle on one dataset of a store."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from store_server.protocol import message
from store_server.protocol.errors import (
    GoneError,
    InvalidInputError,
    NotFoundError,
    SpillwayError,
    require_int,
)
from store_server.protocol.message import Buffer, Column
from store_server.protocol.schema import MAX_CHOSEN_SEGMENTS, Field, check_dataset_name, select_fields
from store_server.protocol.share import Share
from trainer.client.batches import Batch, assemble
from trainer.client.codecs import codec_for
from trainer.client.codecs.interface import Codec
from trainer.client.epochs import read_epochs
from trainer.client.pytree import flatten
from trainer.client.writer import DEFAULT_PENDING_BYTES, Writer

if TYPE_CHECKING:
    from trainer.client.store import Store


class Dataset:
    """Get one from `Store.dataset`. The dataset itself is created by its first segment or its first setting."""

    def __init__(self, store: "Store", name: str, example: Any) -> None:
        self.name = check_dataset_name(name)
        self._store = store
        self._transport = store._transport
        self._path = f"/v1/datasets/{name}"
        self._example = None if example is None else flatten(example)[1]

    def __repr__(self) -> str:
        return f"Dataset({self._transport.url + self._path!r})"

    def writer(
        self,
        name: str | None = None,
        *,
        first_step: int = 0,
        resume: bool = False,
        max_pending_bytes: int = DEFAULT_PENDING_BYTES,
    ) -> Writer:
        """Start a stream of segments. Leaving its `with` block waits until all are stored.

        Args:
            name: Recorded with each segment. The default is random.
            first_step: Where this writer's count of steps starts, if it carries on an earlier one's.
            resume: Take over from the earlier writers of this name. Their segments that hold step `first_step` or a
                later one are dropped before this returns, and whatever they still send gets `ConflictError`.
            max_pending_bytes: `add` blocks while this much is waiting to be compressed or sent.
        """
        return Writer(self, name, first_step, max_pending_bytes, resume)

    def gather(self, rows: Any, *, fields: str | Sequence[str] | None = None, device: Any = None) -> Batch:
        """Read the rows with these ids, in this order. `fields` and `device` are as for `minibatches`."""
        rows = np.asarray(rows)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise InvalidInputError(f"rows must be a flat list of integers, not {rows.dtype} of shape {rows.shape}")
        codec, info = _codec(device), self.info()
        self._select(info, fields)
        return self._assemble(self._gather(rows, fields, info["uid"]), codec)

    def minibatches(
        self,
        size: int,
        *,
        length: int | None = None,
        epochs: int = 1,
        seed: int = 0,
        iteration: int | None = None,
        writer: str | None = None,
        segments: Sequence[int] | None = None,
        envs: range | None = None,
        rank: int = 0,
        world_size: int = 1,
        fields: str | Sequence[str] | None = None,
        device: Any = None,
    ) -> Iterator[Batch]:
        """Shuffled epochs over the rows that are stored now. Each has every row once, so its last batch may be short.

        Args:
            size: Rows in a minibatch, or sequences if there is a `length`.
            length: Shuffle whole sequences of this many consecutive steps of one env of one writer, which gives leaves
                of `[size, length, ...]`. Steps that fill no sequence, before a gap or at the end, are left out.
            epochs: Passes over the rows, each in another order.
            seed: The same seed and rows give the same order.
            iteration: Only segments of this iteration.
            writer: Only segments of this writer.
            segments: Only the segments with these ids.
            envs: Only this range of envs.
            rank: Which of `world_size` readers this is.
            world_size: How many readers split each epoch between them. They need the same seed and the same rows.
            fields: Only these fields or subtrees. The default is all but the per-segment fields.
            device: A JAX device, or a platform such as "gpu", to decode to. The default gives NumPy arrays.
        """
        size, epochs = require_int("size", size, 1), require_int("epochs", epochs, 1)
        world_size = require_int("world_size", world_size, 1)
        rank, seed = require_int("rank", rank, 0, world_size - 1), require_int("seed", seed, 0, 2**64 - 1)
        length = None if length is None else require_int("length", length, 1)
        scope = _scope(iteration, writer, segments, envs) | {"length": length}
        codec, info = _codec(device), self.info()
        row_bytes = sum(field.row_bytes for field in self._select(info, fields))
        snapshot = self._transport.json("POST", f"{self._path}/snapshots", scope)
        share = Share(snapshot["rows"] // (length or 1), size, rank, world_size)
        query = {"size": size, "seed": seed, "rank": rank, "world_size": world_size, "fields": fields}

        def ask(part: dict[str, int]) -> list[Column]:
            asked = query | part | {"snapshot": snapshot["snapshot"]}
            return self._transport.columns("GET", f"{self._path}/minibatch", asked)

        def read() -> Iterator[Batch]:
            try:
                decode = partial(self._assemble, codec=codec, length=length)
                yield from read_epochs(
                    share, epochs, length or 1, row_bytes, info["compression_ratio"] or 1, ask, decode
                )
            finally:
                with suppress(SpillwayError):  # the hold lapses by itself anyway
                    self._transport.json("DELETE", f"{self._path}/snapshots/{snapshot['snapshot']}", timeout=1)

        return read()

    def info(self) -> dict[str, Any]:
        """The dataset's metadata, as the REST interface gives it: `fields`, `rows`, `stored_bytes` and more."""
        return self._transport.json("GET", self._path)

    def segments(self, *, iteration: int | None = None, writer: str | None = None) -> list[dict[str, Any]]:
        """The records of the stored segments, in order of arrival."""
        found: list[dict[str, Any]] = []
        start = 0
        while start is not None:
            page = self._transport.json("GET", f"{self._path}/segments", _scope(iteration, writer) | {"start": start})
            found += page["segments"]
            start = page["next_start"]
        return found

    def delete_segment(self, segment: int) -> None:
        """Remove a segment, if it is not gone already."""
        with suppress(GoneError):
            self._transport.json("DELETE", f"{self._path}/segments/{require_int('segment', segment)}")

    def delete(self) -> None:
        """Remove the dataset and all its data, if it exists. This store's writers to it are closed first."""
        for writer in [writer for writer in list(self._store._writers) if writer._dataset.name == self.name]:
            with suppress(SpillwayError):  # what they failed to store was about to go anyway
                writer.close()
        with suppress(NotFoundError):
            self._transport.json("DELETE", self._path)

    def _info_if_exists(self) -> dict[str, Any]:
        try:
            return self.info()
        except NotFoundError:
            return {}

    def _select(self, info: dict[str, Any], names: str | Sequence[str] | None) -> list[Field]:
        fields = [Field.from_json(field) for field in info["fields"]]
        if not fields:
            raise InvalidInputError(f"dataset {self.name!r} has no rows yet")
        if names is not None and not names:
            raise InvalidInputError("fields is empty; expected at least one name, or None for all")
        chosen = select_fields(fields, [names] if isinstance(names, str) else names or [])
        if self._example:
            for name in sorted(self._example.names - {field.name for field in fields}):
                stored = ", ".join(repr(field.name) for field in fields)
                raise InvalidInputError(f"the example has field {name!r}; expected only {stored}", field=name)
            for name in sorted({field.name for field in chosen if not field.per_segment} - self._example.names):
                raise InvalidInputError(f"the example lacks field {name!r}; add it, or pass fields=", field=name)
        return chosen

    def _assemble(self, reply: list[Column], codec: Codec, length: int | None = None) -> Batch:
        written, per_segment = self._store._written_structures.get(self.name, (None, None))
        return assemble(reply, codec, self._example or written, per_segment, length)

    def _upload(self, origin: dict[str, Any], key: str, parts: Sequence[Buffer]) -> dict[str, Any]:
        return self._transport.upload(f"{self._path}/segments", origin, parts, key)

    def _resume(self, writer: str, first_step: int) -> int:
        query = {"writer": writer, "first_step": first_step}
        return self._transport.upload(f"{self._path}/resume", query, (), uuid.uuid4().hex)["incarnation"]

    def _gather(self, rows: np.ndarray, fields: str | Sequence[str] | None, uid: str) -> list[Column]:
        body = message.encode([Column.of_row_ids(rows)])
        return self._transport.columns("POST", f"{self._path}/gather", {"fields": fields, "dataset_uid": uid}, body)


def _codec(device: Any) -> Codec:
    if device is None:
        return codec_for(None)
    from trainer.client.devices import resolve

    return codec_for(resolve(device))


def _scope(
    iteration: int | None, writer: str | None, segments: Sequence[int] | None = None, envs: range | None = None
) -> dict[str, Any]:
    scope: dict[str, Any] = {"writer": writer}
    if iteration is not None:
        scope["iteration"] = require_int("iteration", iteration)
    if segments is not None:
        if not 0 < len(segments) <= MAX_CHOSEN_SEGMENTS:
            raise InvalidInputError(
                f"segments has {len(segments)} ids; expected 1 to {MAX_CHOSEN_SEGMENTS}, or None for all"
            )
        scope["segments"] = ",".join(str(require_int("a segment id", segment)) for segment in segments)
    if envs is not None:
        if not isinstance(envs, range) or envs.step != 1:
            raise InvalidInputError(f"envs must be a range with step 1, not {envs!r}")
        scope |= {"env_start": envs.start, "env_stop": envs.stop}
    return scope
