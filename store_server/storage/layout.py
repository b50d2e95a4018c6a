"""The files of a data directory, and the checks that come before changing any of them."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spillway.protocol.errors import ConflictError, DamagedError, InvalidInputError
from store_server.storage import files
from store_server.storage.zarr_metadata import FORMAT_VERSION

REBUILD_ADVICE = "put the catalog back, or run `spillway-store verify --rebuild-catalog`"


class Layout:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.expanduser(path)).resolve()
        self.marker = self.path / "spillway.json"
        self.catalog = self.path / "catalog.sqlite"
        self.zarr_root = self.path / "zarr"
        self.priorities = self.path / "priorities"
        self.returns = self.path / "returns.sqlite"
        self.scratch = self.path / "spillway.tmp"
        self.holds = self.path / "spillway.holds"
        self.reserve = self.path / "spillway.reserve"

    def check_format(self) -> None:
        if self.marker.exists() and (version := self._format()) not in range(1, FORMAT_VERSION + 1):
            raise ConflictError(
                f"{self.path} has format {version}, and this version reads formats 1 to {FORMAT_VERSION}; "
                "upgrade Spillway"
            )

    def _format(self) -> int:
        try:
            return json.loads(self.marker.read_bytes())["format"]
        except (ValueError, KeyError, TypeError):
            raise DamagedError(f'{self.marker} is damaged; expected the likes of {{"format": 1}}') from None

    def require_format(self, version: int) -> None:
        """A directory states the lowest format that holds its data, so that older releases open it while they can."""
        if not self.marker.exists() or self._format() < version:
            files.replace(self.marker, json.dumps({"format": version}).encode(), self.scratch, durable=True)

    def check_catalog(self) -> None:
        """With a new, empty catalog, the data would seem to have vanished."""
        has_catalog = self.catalog.exists() and self.catalog.stat().st_size
        if not has_catalog and self.zarr_root.exists() and any(self.zarr_root.iterdir()):
            raise DamagedError(f"{self.path} has data in zarr/ but no {self.catalog.name}; {REBUILD_ADVICE}")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the only process that changes the directory, creating it if need be."""
        if self.path.is_file():
            raise InvalidInputError(f"{self.path} is a file; expected a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "spillway.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConflictError(f"another store is using {self.path}; stop it, or connect to it") from None
            self.reserve.unlink(missing_ok=True)  # so that starting works on a full disk
            self.zarr_root.mkdir(exist_ok=True)
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()
            if not self.marker.exists():
                files.sync_ancestors(self.path)
                self.require_format(1)
            yield
