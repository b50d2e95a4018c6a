"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from store_server.api import datasets, reads, replay, segments, zarr_files
from store_server.api.access import Access, AccessControl
from store_server.api.errors import handle_errors
from store_server.api.in_flight import InFlight
from store_server.api.limits import Limits
from store_server.api.models import ErrorBody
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
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}},
    )
    app.state.directory, app.state.limits = directory, limits
    handle_errors(app)
    app.add_middleware(InFlight, limits=limits)
    app.add_middleware(AccessControl, access=access)
    for module in (reads, replay, segments, datasets, zarr_files):  # tried in order, so the busiest come first
        app.include_router(module.router)

    @app.get("/healthz", tags=["health"])
    async def health() -> dict[str, str]:
        return {"status": "ok", "service": "spillway"}

    return app
