"""Prometheus metrics. Every label's values come from a fixed set, and none from a user."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from store_server.monitoring.traffic import Traffic
from store_server.storage.data_directory import DataDirectory
from store_server.storage.segment_table import SegmentTable

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


@dataclass(frozen=True)
class Room:
    disk_bytes: int
    disk_free_bytes: int
    quota_bytes: int | None
    room_bytes: int


@dataclass(frozen=True)
class Flow:
    """Bytes in one direction, for Prometheus and for the dashboard."""

    total: Counter
    recent: Traffic

    def add(self, nbytes: int) -> None:
        self.total.inc(nbytes)
        self.recent.add(nbytes)


class Metrics:
    def __init__(self, directory: DataDirectory, quota_bytes: int | None, min_free_bytes: int) -> None:
        self._directory, self._quota_bytes, self._min_free_bytes = directory, quota_bytes, min_free_bytes
        self._registry = registry = CollectorRegistry()
        disable_created_metrics()
        ProcessCollector("spillway", registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"spillway_{name}", description, labels, registry=registry)

        requests = counter("requests", "Requests answered.", "method", "route", "status")
        seconds = Histogram(
            "spillway_request_seconds", "Time to answer.", ("method", "route"), registry=registry, buckets=_SECONDS
        )
        # Looking up labels costs more than counting.
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        self.errors = counter("errors", "Failed requests, by their error's code.", "code")
        self.ingest = Flow(counter("ingest_bytes", "Bytes of accepted appends, as they were sent."), Traffic())
        self.read = Flow(counter("read_bytes", "Bytes of rows and Zarr files, as they were sent."), Traffic())

        self.gauge("datasets", "Datasets.", lambda: len(directory.datasets()))
        self.gauge("segments", "Live segments.", lambda: self._total(lambda table: len(table)))
        self.gauge("rows", "Live rows.", lambda: self._total(lambda table: table.steps @ table.envs))
        self.gauge("raw_bytes", "Live data, decoded.", lambda: self._total(lambda table: table.raw_bytes))
        self.gauge("stored_bytes", "Live data, on disk.", lambda: self._total(lambda table: table.stored_bytes))
        self.gauge("disk_bytes", "Size of the data directory's disk.", lambda: self.room().disk_bytes)
        self.gauge("disk_free_bytes", "Free space on that disk.", lambda: self.room().disk_free_bytes)
        self.gauge("room_bytes", "What may still be stored before appends get 507.", lambda: self.room().room_bytes)

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        Gauge(f"spillway_{name}", description, registry=self._registry).set_function(read)

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests(method, route, status).inc()
        self._seconds(method, route).observe(seconds)

    def room(self) -> Room:
        disk = shutil.disk_usage(self._directory.path)
        room = disk.free - self._min_free_bytes
        if self._quota_bytes is not None:
            room = min(room, self._quota_bytes - self._total(lambda table: table.stored_bytes))
        return Room(disk.total, disk.free, self._quota_bytes, max(room, 0))

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def _total(self, measure: Callable[[SegmentTable], np.ndarray | int]) -> int:
        return sum(int(np.sum(measure(dataset.table))) for dataset in self._directory.datasets())
