"""Spillway's client and trainer. Importing this loads NumPy but not JAX; `trainer.offload` loads JAX."""

from store_server.protocol.errors import (
    ConflictError,
    DamagedError,
    ForbiddenError,
    GoneError,
    InvalidInputError,
    NotFoundError,
    NotReadyError,
    SpillwayError,
    StoreFullError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)
from store_server.protocol.retention import Retention
from trainer.client.batches import Batch
from trainer.client.dataset import Dataset
from trainer.client.store import Store
from trainer.client.writer import Writer

__all__ = [
    "Batch",
    "ConflictError",
    "DamagedError",
    "Dataset",
    "ForbiddenError",
    "GoneError",
    "InvalidInputError",
    "NotFoundError",
    "NotReadyError",
    "Retention",
    "SpillwayError",
    "Store",
    "StoreFullError",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
    "Writer",
]
