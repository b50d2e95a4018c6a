"""`export --format minari`."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from spillway.client.decoding import decode_now
from spillway.client.episodes import Listed, list_episodes
from spillway.client.remote import RemoteDataset, Snapshot
from spillway.formats.minari_writer import Episode, MinariWriter
from spillway.protocol.errors import ConflictError, InvalidInputError
from spillway.protocol.roles import Roles
from spillway.protocol.schema import Field
from store_server.commands.episodes import matching
from store_server.commands.messages import counted, printable
from store_server.commands.options import Export
from store_server.commands.place import is_url
from store_server.commands.terminal import progress
from store_server.storage import files

_OWN_FILES = {"data", "data/metadata.json", "data/main_data.hdf5"}


def export_minari(dataset: RemoteDataset, options: Export) -> None:
    if is_url(options.destination) or options.segments:
        raise InvalidInputError(
            "--format minari writes whole episodes to a folder, so it takes no S3 and no --segments"
        )
    destination = Path(os.path.expanduser(options.destination)).resolve()
    _require_room(destination, options.overwrite)
    info = dataset.info()
    snapshot = Snapshot.take(dataset, {"writer": options.writer}, info["uid"])
    try:
        writer = MinariWriter(Roles(list(map(Field.from_json, info["fields"])), info.get("roles", {})), info["attrs"])
        episodes, listed = list_episodes(dataset)
        is_chosen = matching(episodes, options.iteration, options.writer)
        if not listed or not len(chosen := np.flatnonzero(is_chosen & episodes["complete"])):
            raise InvalidInputError(f"dataset {dataset.name!r} has no such episode that is stored whole")
        with progress(f"Exporting {dataset.name}", len(chosen)) as advance:
            _write_in_one_step(destination, writer, _read(dataset, snapshot, listed, chosen, advance))
    finally:
        snapshot.release()
    size = f"{counted(len(chosen), 'episode')} ({counted(int(episodes['length'][chosen].sum()), 'step')})"
    print(f"Exported {size} to {printable(options.destination)}.")
    if partial := int(is_chosen.sum()) - len(chosen):
        print(f"Left out {counted(partial, 'episode')} whose start or end is not stored.")
    if not writer.has_final_observations:
        print("The dataset has no final observations, so each episode's last one stands in for its final one.")


def _require_room(destination: Path, overwrite: bool) -> None:
    if destination.exists() and not destination.is_dir():
        raise InvalidInputError(f"{destination} is a file; expected a folder")
    held = {
        path.relative_to(destination).as_posix()
        for pattern in ("[!.]*", "data/*")
        for path in destination.glob(pattern)
    }
    if others := held - _OWN_FILES:
        raise ConflictError(f"{destination} holds {min(others)!r}, which is not part of an export; choose a new place")
    if held and not overwrite:
        raise ConflictError(f"{destination} already holds a Minari dataset; pass --overwrite to replace it")


def _read(
    dataset: RemoteDataset, snapshot: Snapshot, listed: Listed, chosen: np.ndarray, advance: Callable[[int], None]
) -> Iterator[Episode]:
    for index in chosen.tolist():
        snapshot.keep_alive()
        yield decode_now(dataset.read("GET", "episode", listed.query(index)).columns, None)
        advance(1)


def _write_in_one_step(destination: Path, writer: MinariWriter, episodes: Iterator[Episode]) -> None:
    """Minari never sees half of one, and an earlier export stays until this one is whole."""
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=destination) as unfinished:
        data = Path(unfinished, "data")
        writer.write(data, destination.name, episodes)
        files.sync_all([*data.iterdir(), data])
        shutil.rmtree(destination / "data", ignore_errors=True)
        data.replace(destination / "data")
    files.sync(destination)
    files.sync_ancestors(destination)
