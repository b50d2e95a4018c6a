"""Asking for samples, and drawing them ahead of their use."""

import math
import secrets
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from spillway.client.batches import Batch, Reply
from spillway.client.prefetch import Pipeline
from spillway.client.remote import RemoteDataset
from spillway.client.structures import Structures
from spillway.protocol.errors import NotFoundError, NotReadyError, require_int, require_number
from spillway.protocol.replay import MAX_EXPONENT, MAX_WINDOW

_SHARED_ROWS, _SHARED_BYTES = 2**13, 2**21  # up to this, a round trip costs more than its samples do


def draw_query(
    size: int,
    seed: int | None,
    priority_exponent: float,
    importance_exponent: float,
    min_rows: int | None,
    min_iteration: int | None,
) -> dict[str, Any]:
    return {
        "size": require_int("size", size, 1),
        "seed": None if seed is None else require_int("seed", seed, 0, 2**64 - 1),
        "priority_exponent": require_number("priority_exponent", priority_exponent, MAX_EXPONENT),
        "importance_exponent": require_number("importance_exponent", importance_exponent, MAX_EXPONENT),
        "min_rows": 1 if min_rows is None else max(require_int("min_rows", min_rows), 1),
        "min_iteration": None if min_iteration is None else require_int("min_iteration", min_iteration),
    }


def window_query(length: int | None, within_episode: bool) -> dict[str, Any]:
    length = None if length is None else require_int("length", length, 1, MAX_WINDOW)
    return {"length": length, "within_episode": within_episode or None}


@dataclass(frozen=True)
class Samples:
    remote: RemoteDataset
    query: dict[str, Any]
    fields: list[str]
    device: Any
    structures: Structures
    timeout: float | None
    ahead: int = 0

    def one(self) -> Batch:
        return self._decode(self._draw(self._seeded(), 0, self.timeout))

    def batches(self, first: int) -> Generator[Batch, None, None]:
        """Requests made ahead never wait, so the timeout counts from the caller's turn and none outlasts the loop."""
        query, indices, together = self._seeded(), count(first), 1

        def next_batch() -> Batch:
            nonlocal together
            while pipeline:
                with suppress(NotReadyError, NotFoundError):
                    return pipeline.take()
            reply = self._draw(query, next(indices), self.timeout)
            query["dataset_uid"] = reply.source.uid  # so that the loop never moves on to a later dataset
            together = _samples_a_request(reply, self.ahead)
            return self._decode(reply)

        def fetch(request: list[int]) -> list[Reply | int]:
            """The store may send fewer. The indices of the others take their places."""
            replies = self._one_by_one(self._draw(query | {"count": len(request)}, request[0], 0))
            return [*replies, *request[len(replies) :]]

        def decode(fetched: Reply | int) -> Batch:
            return self._decode(fetched if isinstance(fetched, Reply) else self._draw(query, fetched, 0))

        with closing(Pipeline(fetch, decode, self.device)) as pipeline:
            while True:
                batch = next_batch()
                while len(pipeline) + together <= self.ahead:
                    pipeline.request(list(islice(indices, together)))
                pipeline.start_decoding()
                yield batch

    def release(self) -> None:
        """Samples hold nothing."""

    def _seeded(self) -> dict[str, Any]:
        """A random seed is drawn only now, so that forked copies of one iterator do not draw alike."""
        return self.query | {"seed": secrets.randbits(64) if self.query["seed"] is None else self.query["seed"]}

    def _draw(self, query: dict[str, Any], index: int, timeout: float | None) -> Reply:
        def ask(wait: float) -> Reply:
            return self.remote.read("GET", "sample", query | {"fields": self.fields, "index": index, "timeout": wait})

        return self.remote.transport.waiting(ask, timeout)

    def _one_by_one(self, reply: Reply) -> list[Reply]:
        rows = self.query["size"] * (self.query["length"] or 1)
        samples = [reply[start : start + rows] for start in range(0, len(reply.rows), rows)]
        if reply.weights is None:
            return samples
        each = reply.weights.reshape(len(samples), -1)
        return [replace(sample, weights=weights) for sample, weights in zip(samples, each, strict=True)]

    def _decode(self, reply: Reply) -> Batch:
        batch = self.structures.batch_of(reply, self.fields, self.device, self.query["length"])
        return replace(batch, weights=np.ones(self.query["size"], np.float32)) if batch.weights is None else batch


def _samples_a_request(sample: Reply, ahead: int) -> int:
    """Two thirds of those ahead, rounded up, so that the learner has the others to use until the reply comes."""
    rows = len(sample.rows)
    raw_bytes = max(1, rows * sum(field.row_bytes for field in sample.fields))
    return max(1, min(math.ceil(2 * ahead / 3), _SHARED_ROWS // rows, _SHARED_BYTES // raw_bytes))
