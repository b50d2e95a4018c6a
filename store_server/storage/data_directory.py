"""A data directory and its datasets, owned by one process at a time."""

import fcntl
import json
import shutil
import threading
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

from store_server.protocol.errors import ConflictError, DamagedError, NotFoundError
from store_server.protocol.schema import check_dataset_name
from store_server.storage import files
from store_server.storage.catalog import Catalog
from store_server.storage.dataset import Dataset, Resources, check_upload
from store_server.storage.ingest import Upload, check_and_digest
from store_server.storage.reader import CacheBudget
from store_server.storage.records import Declaration, Origin, Segment, Settings
from store_server.storage.zarr_metadata import FORMAT_VERSION

_MARKER, _LOCK, _CATALOG, _ZARR, _SCRATCH = "spillway.json", "spillway.lock", "catalog.sqlite", "zarr", "spillway.tmp"
_PUBLISH_SECONDS = 0.25


class DataDirectory:
    def __init__(self, path: Path, budget: CacheBudget, hold_seconds: float) -> None:
        self.path = path.expanduser().resolve()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        with ExitStack() as stack:
            self._claim(stack)
            catalog = Catalog(self.path / _CATALOG)
            stack.callback(catalog.close)
            files.sync(self.path)
            self._resources = Resources(self.path / _ZARR, self.path / _SCRATCH, catalog, budget, hold_seconds)
            for settings in catalog.datasets(deleted=True):
                self._finish_deleting(settings)
            self._datasets = {settings.name: Dataset(settings, self._resources) for settings in catalog.datasets()}
            self._publish_all()
            self._release = stack.pop_all()
        self._publisher = threading.Thread(target=self._keep_publishing, name="spillway-publish", daemon=True)
        self._publisher.start()

    def _claim(self, stack: ExitStack) -> None:
        """Refuse a directory that is not ours to change, before changing anything in it."""
        marker, zarr_root, scratch = self.path / _MARKER, self.path / _ZARR, self.path / _SCRATCH
        if marker.exists() and (version := json.loads(marker.read_bytes())["format"]) != FORMAT_VERSION:
            raise ConflictError(
                f"{self.path} has format {version}, and this version reads format {FORMAT_VERSION}; upgrade Spillway"
            )
        if not (self.path / _CATALOG).exists() and zarr_root.exists() and any(zarr_root.iterdir()):
            raise DamagedError(f"{self.path} has data in {_ZARR}/ but no {_CATALOG}; put the catalog back")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            fcntl.flock(stack.enter_context((self.path / _LOCK).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(f"another store is using {self.path}; connect to it, or choose another") from None
        zarr_root.mkdir(exist_ok=True)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        if not marker.exists():
            files.replace(marker, json.dumps({"format": FORMAT_VERSION}).encode(), scratch, durable=True)
            files.sync(self.path.parent)

    def close(self) -> None:
        self._closing.set()
        self._publisher.join()
        self._publish_all()
        self._release.close()

    def _keep_publishing(self) -> None:
        while not self._closing.wait(_PUBLISH_SECONDS):
            self._publish_all()

    def _publish_all(self) -> None:
        for dataset in self.datasets():
            dataset.publish()

    def datasets(self) -> list[Dataset]:
        return [dataset for _, dataset in sorted(self._datasets.copy().items())]

    def find(self, name: str) -> Dataset | None:
        return self._datasets.get(check_dataset_name(name))

    def get(self, name: str) -> Dataset:
        if dataset := self.find(name):
            return dataset
        raise NotFoundError(f"there is no dataset {name!r}")

    def declare(self, name: str, declaration: Declaration) -> tuple[Dataset, bool]:
        """Create or change a dataset. Also says whether it is new."""
        with self._lock:
            if dataset := self.find(name):
                dataset.declare(declaration)
                return dataset, False
            settings = _new_settings(name).declared(declaration)
            for entry in self._resources.zarr_root.iterdir():
                if entry.name.lower() == name.lower():  # some file systems ignore case
                    raise ConflictError(f"dataset name {name!r} is too like {entry.name!r}, which is in {_ZARR}/")
            self._resources.catalog.save_dataset(settings)
            try:
                self._datasets[name] = Dataset(settings, self._resources)
            except OSError:
                self._finish_deleting(settings)
                raise
            return self._datasets[name], True

    def append(self, name: str, upload: Upload, origin: Origin) -> tuple[Dataset, Segment, bool]:
        """Check an upload in full, and only then create its dataset if need be and store it."""
        dataset = self.find(name)
        check_upload(dataset.settings if dataset else _new_settings(name), upload, origin)
        digest = check_and_digest(upload)
        dataset = dataset or self.declare(name, Declaration())[0]
        return dataset, *dataset.append(upload, origin, digest)

    def delete(self, name: str) -> None:
        with self._lock:
            dataset = self.get(name)
            dataset.mark_deleted()
            del self._datasets[name]
            self._finish_deleting(dataset.settings)

    def _finish_deleting(self, settings: Settings) -> None:
        tree = self._resources.zarr_root / settings.name
        if tree.exists():
            shutil.rmtree(tree)
            files.sync(tree.parent)
        self._resources.catalog.drop_dataset(settings.uid)


def _new_settings(name: str) -> Settings:
    return Settings(name, uuid.uuid4().hex, time.time())
