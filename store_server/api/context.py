"""What every route needs of its request: the data directory, the limits and the body."""

from typing import Any, TypeVar

import numpy as np
from fastapi import Request
from pydantic import BaseModel, ValidationError

from store_server.api.errors import invalid_input
from store_server.api.limits import Limits
from store_server.protocol import message
from store_server.protocol.errors import TooLargeError
from store_server.storage.data_directory import DataDirectory

Model = TypeVar("Model", bound=BaseModel)

NPZ = "application/x-npz"
BINARY_CONTENT = {kind: {"schema": {"type": "string", "format": "binary"}} for kind in (NPZ, message.MEDIA_TYPE)}


def directory_of(request: Request) -> DataDirectory:
    return request.app.state.directory


def limits_of(request: Request) -> Limits:
    return request.app.state.limits


def is_framed(request: Request, header: str) -> bool:
    return message.MEDIA_TYPE in request.headers.get(header, "")


def require_within(amount: int, limit: int, what: str, unit: str = "bytes") -> None:
    if amount > limit:
        raise TooLargeError(f"{what} comes to {amount} {unit}; the limit is {limit}")


async def read_body(request: Request, limit: int) -> np.ndarray:
    require_within(int(request.headers.get("content-length", 0)), limit, "the body")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        require_within(len(body), limit, "the body")
    return np.frombuffer(body, np.uint8)


def parse_json(body: np.ndarray, model: type[Model]) -> Model:
    """Whatever the Content-Type, since `curl -d` calls everything a form."""
    try:
        return model.model_validate_json(body.tobytes() or b"{}")
    except ValidationError as error:
        raise invalid_input([{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]) from None


def json_content(model: type[BaseModel]) -> dict[str, Any]:
    """An OpenAPI entry for a body that `parse_json` reads."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    schema.pop("$defs", None)
    return {"application/json": {"schema": schema}}
