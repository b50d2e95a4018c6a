"""Routes about the store as a whole."""

import time
from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from store_server.api.context import directory_of
from store_server.monitoring.history import growth
from store_server.monitoring.metrics import Metrics
from store_server.monitoring.traffic import WINDOW_SECONDS
from store_server.storage.dataset import Dataset

_METRICS_EXAMPLE = "# HELP spillway_datasets Datasets.\n# TYPE spillway_datasets gauge\nspillway_datasets 2.0\n"

router = APIRouter(tags=["monitoring"])


class DatasetStatus(BaseModel):
    name: str
    segments: int
    rows: int
    raw_bytes: int
    stored_bytes: int
    growth: list[tuple[float, int]] = Field(
        description="Some times, each with the stored bytes of the live segments that had arrived by then."
    )


class Status(BaseModel):
    time: float = Field(description="The store's clock, in seconds since 1970.")
    disk_bytes: int
    disk_free_bytes: int
    quota_bytes: int | None
    room_bytes: int = Field(description="What may still be stored before appends get 507.")
    ingest_bytes: list[int] = Field(description=f"In each of the last {WINDOW_SECONDS} seconds, oldest first.")
    read_bytes: list[int] = Field(description="Likewise.")
    datasets: list[DatasetStatus]


class Health(BaseModel):
    status: str
    service: str


def _metrics_of(request: Request) -> Metrics:
    return request.app.state.metrics


def _describe(dataset: Dataset) -> DatasetStatus:
    table = dataset.table
    return DatasetStatus(
        name=dataset.settings.name,
        segments=len(table),
        rows=int(table.steps @ table.envs),
        raw_bytes=int(table.raw_bytes.sum()),
        stored_bytes=int(table.stored_bytes.sum()),
        growth=growth(dataset),
    )


@router.get("/healthz")
async def health() -> Health:
    """Says that the store is up."""
    return Health(status="ok", service="spillway")


@router.get("/v1/status")
async def get_status(request: Request) -> Status:
    """Room on the disk, recent traffic, and each dataset's size and growth."""
    metrics = _metrics_of(request)
    ingest, read = metrics.ingest.recent.by_second(), metrics.read.recent.by_second()

    def describe() -> Status:
        datasets = [_describe(dataset) for dataset in directory_of(request).datasets()]
        return Status(
            time=time.time(), ingest_bytes=ingest, read_bytes=read, datasets=datasets, **asdict(metrics.room())
        )

    return await run_in_threadpool(describe)


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}, "example": _METRICS_EXAMPLE}}}},
)
def get_metrics(request: Request) -> Response:
    """Metrics in Prometheus's text format."""
    return Response(_metrics_of(request).exposition(), media_type=CONTENT_TYPE_LATEST)
