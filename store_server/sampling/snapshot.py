"""The fixed set of rows that an epoch reads, and the token that names it."""

import base64
import secrets
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from store_server.protocol.errors import GoneError, InvalidInputError
from store_server.sampling.permutation import shuffled
from store_server.storage.dataset import Dataset
from store_server.storage.segment_table import Choice, SegmentTable


@dataclass(frozen=True)
class Scope:
    """Some segments, and the envs from `env_start` up to `env_stop` in each."""

    choice: Choice
    env_start: NonNegativeInt | None = None
    env_stop: NonNegativeInt | None = None


class _Token(BaseModel):
    """All that it takes to find the same rows again, so a token outlives a restart of the store.

    Segments below `next_segment` can go but never come, so the same count means the same segments.
    """

    dataset: str
    scope: Scope
    next_segment: int
    count: int
    nonce: str  # so that one reader's release does not end another's hold


class Snapshot:
    def __init__(self, dataset: Dataset, described: _Token, table: SegmentTable) -> None:
        self.token = base64.urlsafe_b64encode(described.model_dump_json(exclude_none=True).encode()).decode().strip("=")
        self.scope = described.scope
        self.segment_ids = table.ids
        self._dataset = dataset
        self._schema = dataset.require_schema()
        self._env_start = min(self.scope.env_start or 0, self._schema.max_envs)
        env_stop = self._schema.max_envs if self.scope.env_stop is None else self.scope.env_stop
        self._widths = np.maximum(np.minimum(table.envs, min(env_stop, self._schema.max_envs)) - self._env_start, 0)
        self._bounds = np.concatenate([[0], np.cumsum(table.steps * self._widths)])
        self.rows = int(self._bounds[-1])

    @classmethod
    def take(cls, dataset: Dataset, scope: Scope) -> "Snapshot":
        for segment_id in scope.choice.segments or ():
            dataset.segment(segment_id)  # a named segment that is missing is an error, not a shorter epoch
        table = dataset.table.chosen(scope.choice)
        described = _Token(
            dataset=dataset.settings.uid,
            scope=scope,
            next_segment=table.next_id,
            count=len(table),
            nonce=secrets.token_hex(6),
        )
        snapshot = cls(dataset, described, table)
        if not snapshot.rows:
            criteria = vars(scope.choice) | {"env_start": scope.env_start, "env_stop": scope.env_stop}
            asked = ", ".join(f"{name}={value!r}" for name, value in criteria.items() if value is not None)
            raise InvalidInputError(f"dataset {dataset.settings.name!r} has no rows{f' with {asked}' if asked else ''}")
        return snapshot

    @classmethod
    def resume(cls, dataset: Dataset, token: str) -> "Snapshot":
        try:
            described = _Token.model_validate_json(base64.urlsafe_b64decode(token + "=="))
        except ValueError:
            raise InvalidInputError("snapshot is not valid; expected the token that an earlier reply gave") from None
        table = dataset.table.chosen(described.scope.choice)
        table = table.where(table.ids < described.next_segment)
        if described.dataset != dataset.settings.uid or len(table) != described.count:
            raise GoneError("some of the snapshot's segments have been evicted or deleted; start a new epoch")
        return cls(dataset, described, table)

    def hold(self) -> None:
        self._dataset.holds.renew(self.token, self.segment_ids.copy())  # a view would keep the whole table alive

    def minibatch_count(self, size: int) -> int:
        return -(-self.rows // size)

    def minibatches(self, size: int, seed: int, epoch: int, index: int, count: int) -> np.ndarray:
        """Row ids of `count` minibatches from `index` on, or of as many as the epoch has left."""
        if index >= self.minibatch_count(size):
            raise InvalidInputError(
                f"index is {index}; expected at most {self.minibatch_count(size) - 1}, "
                f"since there are {self.rows} rows in minibatches of {size}"
            )
        positions = shuffled(self.rows, seed, epoch, index * size, min((index + count) * size, self.rows))
        which = np.searchsorted(self._bounds, positions, side="right") - 1
        steps, envs = np.divmod(positions - self._bounds[which], self._widths[which])
        return (
            self.segment_ids[which] * self._schema.segment_rows + steps * self._schema.max_envs + envs + self._env_start
        )
