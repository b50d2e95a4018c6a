"""Every failure leaves as the same JSON shape."""

import json
import logging
import sqlite3
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from store_server.protocol.errors import InvalidInputError, SpillwayError, StoreFullError
from store_server.storage.space import REMEDY, is_disk_full

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}

log = logging.getLogger(__name__)


def invalid_input(problems: Sequence[Mapping[str, Any]]) -> InvalidInputError:
    """Pydantic's findings as one sentence, without the input, which may be huge."""
    found = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in problems[:3]]
    return InvalidInputError("; ".join(found))


def error_response(error: SpillwayError) -> Response:
    return Response(json.dumps(error.to_json()), error.status, _HEADERS.get(error.status), "application/json")


async def _handle(request: Request, error: Exception) -> Response:
    match error:
        case SpillwayError():
            if error.status == 500:
                log.error("%s", error)
            return error_response(error)
        case RequestValidationError():
            return error_response(invalid_input(error.errors()))
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            body = {"error": {"code": code, "message": f"{error.detail}: {request.url.path}", "field": None}}
            return Response(json.dumps(body), error.status_code, error.headers, "application/json")
        case ClientDisconnect():
            return error_response(InvalidInputError("the connection closed before the body was complete"))
        case _ if is_disk_full(error):
            return error_response(StoreFullError(f"the store's disk is full; {REMEDY}"))
    log.error("%s %s failed", request.method, request.url.path, exc_info=error)
    return error_response(SpillwayError(f"the store could not use its disk: {error}"))


def handle_errors(app: FastAPI) -> None:
    for kind in (SpillwayError, RequestValidationError, HTTPException, ClientDisconnect, OSError, sqlite3.Error):
        app.add_exception_handler(kind, _handle)
