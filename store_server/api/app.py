"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from store_server.api import (
    dashboard,
    datasets,
    episodes,
    inspection,
    monitoring,
    reads,
    replay,
    segments,
    transitions,
    zarr_files,
)
from store_server.api.access import Access, AccessControl
from store_server.api.errors import handle_errors
from store_server.api.held_uploads import HeldUploads
from store_server.api.in_flight import InFlight
from store_server.api.limits import Limits
from store_server.api.observer import Observer
from store_server.api.openapi import ERROR_REPLIES, complete_document
from store_server.api.swagger import add_api_browser
from store_server.monitoring.metrics import Metrics
from store_server.storage.data_directory import DataDirectory


def create_app(directory: DataDirectory, limits: Limits, access: Access) -> FastAPI:
    """The application closes `directory` when it shuts down."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        directory.close()

    app = FastAPI(
        title="Spillway",
        summary="Trajectory segments in, shuffled minibatches out, compressed Zarr in between.",
        version="1",
        lifespan=lifespan,
        docs=None,
        responses=ERROR_REPLIES,
    )
    metrics = Metrics(directory, limits.quota_bytes, limits.min_free_bytes)
    app.state.directory, app.state.limits, app.state.metrics = directory, limits, metrics
    app.state.held_uploads = HeldUploads(limits.max_bytes_in_flight // 4)
    handle_errors(app)
    app.add_middleware(InFlight, limits=limits, metrics=metrics)
    app.add_middleware(AccessControl, access=access)
    app.add_middleware(Observer, directory=directory, metrics=metrics)
    # Tried in order, so the busiest come first.
    modules = reads, replay, transitions, segments, datasets, episodes, zarr_files, inspection, monitoring, dashboard
    for module in modules:
        app.include_router(module.router)
    add_api_browser(app)
    complete_document(app)
    return app
