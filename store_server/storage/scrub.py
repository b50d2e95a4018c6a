"""Checking every shard against the catalog, and dropping the segments that fail."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from store_server.storage import shard
from store_server.storage.catalog import Catalog
from store_server.storage.layout import Layout
from store_server.storage.records import Segment, Settings
from store_server.storage.zarr_tree import ZarrTree

Track = Callable[[Sequence[Segment], str], Iterable[Segment]]


@dataclass(frozen=True)
class Damage:
    dataset: Settings
    segment: int
    problem: str

    def __str__(self) -> str:
        return f"segment {self.segment} of dataset {self.dataset.name!r}: {self.problem}"


def scrub(layout: Layout, track: Track) -> tuple[int, list[Damage]]:
    """How many segments there are, and the damaged ones. It changes nothing, so a store may be running."""
    checked, found = 0, []
    with closing(Catalog(layout.catalog, read_only=True)) as catalog:
        catalog.check_integrity()
        for settings in catalog.datasets():
            tree = ZarrTree(layout.zarr_root / settings.name, layout.scratch, settings.schema())
            suspects = []
            for segment in track(catalog.live_segments(settings.uid), settings.name):
                checked += 1
                problems = [
                    f"the shard of field {field.name!r} {problem}"
                    for field in tree.sharded_fields
                    if (problem := _problem(tree.shard_path(field, segment.id), segment.checksums[field.name]))
                ]
                if problems:
                    suspects.append(Damage(settings, segment.id, ", and ".join(problems)))
            # A running store may have removed some meanwhile, which is not damage.
            if suspects and settings.uid in {one.uid for one in catalog.datasets()}:
                live = {segment.id for segment in catalog.live_segments(settings.uid)}
                found += [damage for damage in suspects if damage.segment in live]
    return checked, found


def _problem(path: Path, checksum: str) -> str | None:
    try:
        content = path.read_bytes()  # not mapped: on a failing disk that would kill this process
    except FileNotFoundError:
        return "is missing"
    except PermissionError:
        raise  # says nothing about the data
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return None if shard.is_intact(memoryview(content), checksum) else "fails its checksum"


def drop(layout: Layout, damaged: list[Damage]) -> None:
    """Only from the catalog: opening the directory then removes the files."""
    with closing(Catalog(layout.catalog)) as catalog:
        for damage in damaged:
            catalog.commit(damage.dataset.uid, None, [damage.segment])
