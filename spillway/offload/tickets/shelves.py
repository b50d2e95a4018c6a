"""Where the rollouts of fields with the same leading axes go, one iteration after another."""

import re
from typing import Protocol

from spillway.client.dataset import Dataset
from spillway.client.stream import Stream
from spillway.offload.packings import Packings
from spillway.offload.storages import HostStorage, Storage, StoreStorage
from spillway.protocol.errors import ConflictError
from spillway.protocol.packing import Packing
from spillway.protocol.retention import Retention
from spillway.protocol.schema import Field

_MOST_ROLLOUTS = 1024  # whose tickets are remembered, however much a dataset retains


class Shelf(Protocol):
    is_a_store: bool
    first_iteration: int
    iterations_kept: int
    packings: dict[str, Packing | None]
    """Of the fields for which that is settled."""

    def storage(self, names: set[str], length: int, width: int, shard: int, iteration: int) -> Storage:
        """For one rollout on one device. `names` are the fields that will be fetched."""

    def beside(self, field: str) -> "Shelf":
        """Another of this kind, for a field with other leading axes."""

    def flush(self) -> None: ...


class HostShelf:
    is_a_store = False

    def __init__(self, iterations_kept: int) -> None:
        self.first_iteration, self.iterations_kept = 0, iterations_kept
        self.packings: dict[str, Packing | None] = {}

    def storage(self, names: set[str], length: int, width: int, shard: int, iteration: int) -> Storage:
        return HostStorage(names, length, Packings(None, [], False))

    def beside(self, field: str) -> Shelf:
        return HostShelf(self.iterations_kept)

    def flush(self) -> None:
        """Nobody else reads these."""


class DatasetShelf:
    """Each device is a writer. `retention` is for a new dataset, which would otherwise fill the disk."""

    is_a_store = True

    def __init__(self, dataset: Dataset, retention: Retention) -> None:
        info = dataset.remote.info_if_exists()
        if not any((info.get("retention") or {}).values()):
            if info.get("segments"):
                raise ConflictError(
                    f"dataset {dataset.name!r} has data and no retention, so a Spill would either evict them or fill "
                    "the disk; use a new dataset, or give this one a retention="
                )
            info = dataset.remote.declare({"retention": retention.to_json()})
        self._dataset, self._retention = dataset, Retention(**info["retention"])
        self._streams: dict[int, Stream] = {}
        self.first_iteration = 0 if info["last_iteration"] is None else info["last_iteration"] + 1
        self.iterations_kept = min(self._retention.iterations or _MOST_ROLLOUTS, _MOST_ROLLOUTS)
        self.packings = {field.name: field.packing for field in map(Field.from_json, info["fields"])}

    def storage(self, names: set[str], length: int, width: int, shard: int, iteration: int) -> Storage:
        if shard not in self._streams or self._streams[shard].is_closed:
            self._streams[shard] = self._dataset.session.open_stream(self._dataset.remote)
        return StoreStorage(self._streams[shard], iteration, False, length * width)

    def beside(self, field: str) -> Shelf:
        name = f"{self._dataset.name}.{re.sub(r'[^A-Za-z0-9._-]', '-', field)}"
        return DatasetShelf(Dataset(self._dataset, name, None), self._retention)

    def flush(self) -> None:
        for stream in self._streams.values():
            if not stream.is_closed:
                stream.uploader.flush()
