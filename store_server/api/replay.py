"""Routes for sampling with replacement."""

from fastapi import APIRouter

router = APIRouter(prefix="/v1/datasets/{name}", tags=["replay"])
