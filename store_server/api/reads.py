"""Routes that return rows."""

from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Send
from starlette.types import Scope as AsgiScope

from store_server.api import npz
from store_server.api.context import (
    BINARY_CONTENT,
    NPZ,
    claim_of,
    directory_of,
    is_framed,
    json_content,
    limits_of,
    parse_json,
    read_body,
    require_within,
)
from store_server.api.models import GatherBody, GatherQuery, MinibatchQuery, ScopeQuery, SnapshotInfo
from store_server.protocol import message
from store_server.protocol.errors import GoneError, InvalidInputError
from store_server.protocol.message import Buffer, Column
from store_server.protocol.schema import Field, select_fields
from store_server.protocol.share import Share
from store_server.sampling.snapshot import Scope, Snapshot
from store_server.storage.dataset import Dataset
from store_server.storage.segment_table import Choice

_ROWS_REPLY: dict[int | str, dict[str, Any]] = {200: {"content": BINARY_CONTENT}}
_GATHER_CONTENT = json_content(GatherBody) | {message.MEDIA_TYPE: BINARY_CONTENT[message.MEDIA_TYPE]}
_BODY_BYTES_A_ROW = 24
_WORKING_BYTES_A_ROW = 192  # index arrays, on the way from a position to a frame
_SEND_BYTES = 2**22

router = APIRouter(prefix="/v1/datasets/{name}", tags=["rows"])


class _PartsResponse(Response):
    """Sends buffers one after another, to save joining them."""

    def __init__(self, parts: list[Buffer], media_type: str) -> None:
        super().__init__(None, headers={"content-length": str(sum(map(len, parts)))}, media_type=media_type)
        self._parts = parts

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        # In slices, so that a slow reader is not taken for a stalled one.
        pieces = [
            memoryview(part)[start : start + _SEND_BYTES]
            for part in self._parts
            for start in range(0, len(part), _SEND_BYTES)
        ]
        for sent, piece in enumerate(pieces, 1):
            await send({"type": "http.response.body", "body": piece, "more_body": sent < len(pieces)})


def _chosen_fields(dataset: Dataset, names: list[str]) -> list[Field]:
    fields = dataset.require_schema().fields
    with_commas = [field.name for field in fields if "," in field.name]
    parts = [[name] if any(other.startswith(name) for other in with_commas) else name.split(",") for name in names]
    return select_fields(fields, [name for part in parts for name in part])


def _check_reply_size(request: Request, rows: int, fields: list[Field]) -> None:
    limits = limits_of(request)
    require_within(rows, limits.max_rows, "the reply", "rows")
    decoded, framed = rows * sum(field.row_bytes for field in fields), is_framed(request, "accept")
    require_within(decoded, limits.max_decoded_bytes if framed else limits.max_body_bytes, "the decoded reply")
    claim_of(request)(rows * (_WORKING_BYTES_A_ROW + 8 * len(fields)) + (0 if framed else 3 * decoded))


def _reply(request: Request, dataset: Dataset, rows: np.ndarray, fields: list[Field]) -> Response:
    columns = [*dataset.gather(rows.ravel(), fields, claim_of(request)), Column.of_row_ids(rows.ravel())]
    if is_framed(request, "accept"):
        return _PartsResponse(message.encode(columns), message.MEDIA_TYPE)
    return _PartsResponse([npz.write(columns, rows.shape)], NPZ)


def _scope(query: ScopeQuery) -> Scope:
    choice = Choice(query.iteration, query.writer, tuple(query.segments) or None)
    return Scope(choice, query.env_start, query.env_stop, query.length)


@router.post(
    "/gather",
    response_class=Response,
    responses=_ROWS_REPLY,
    openapi_extra={"requestBody": {"required": True, "content": _GATHER_CONTENT}},
)
async def gather(name: str, query: Annotated[GatherQuery, Query()], request: Request) -> Response:
    """The given rows, in the given order."""
    dataset = directory_of(request).get(name)
    if query.dataset_uid not in (None, dataset.settings.uid):
        raise GoneError(f"dataset {name!r} was deleted or lost since these rows were stored, and this is a new one")
    body = await read_body(request, 1024 + _BODY_BYTES_A_ROW * limits_of(request).max_rows)

    def read() -> Response:
        if is_framed(request, "content-type"):
            _, columns = message.decode(body)
            if len(columns) != 1:
                raise InvalidInputError(f"the body has {len(columns)} columns; expected only the row ids")
            rows = columns[0].row_ids()
        else:
            rows = np.array(parse_json(request, body, GatherBody).rows, np.int64)
        fields = _chosen_fields(dataset, query.fields)
        _check_reply_size(request, len(rows), fields)
        return _reply(request, dataset, rows, fields)

    return await run_in_threadpool(read)


@router.get("/minibatch", response_class=Response, responses=_ROWS_REPLY)
def minibatch(name: str, query: Annotated[MinibatchQuery, Query()], request: Request) -> Response:
    """One slice of a seeded permutation of the chosen rows. An epoch's last slice may be short.

    Pass the `Spillway-Snapshot` header back as `snapshot`, and segments that arrive meanwhile change nothing.
    """
    dataset, scope = directory_of(request).get(name), _scope(query)
    if query.snapshot is None:
        snapshot = Snapshot.take(dataset, scope)
    else:
        snapshot = Snapshot.resume(dataset, query.snapshot)
        if scope not in (snapshot.scope, Scope(Choice())):
            raise InvalidInputError(
                "the snapshot was taken with another choice of segments, envs or length; pass it alone"
            )
        snapshot.hold()
    fields = _chosen_fields(dataset, query.fields)
    share = Share(snapshot.entries, query.size, query.rank, query.world_size)
    _check_reply_size(request, len(share.entries(query.index, query.count)) * (snapshot.scope.length or 1), fields)
    rows = snapshot.minibatches(share, query.seed, query.epoch, query.index, query.count)
    response = _reply(request, dataset, rows, fields)
    response.headers["Spillway-Snapshot"] = snapshot.token
    response.headers["Spillway-Minibatches"] = str(share.minibatch_count)
    return response


@router.post("/snapshots", status_code=201)
def take_snapshot(name: str, query: Annotated[ScopeQuery, Query()], request: Request) -> SnapshotInfo:
    """Fix the chosen rows for an epoch, and hold off their eviction, before reading any."""
    dataset = directory_of(request).get(name)
    with dataset.unchanging():  # or an append could evict a segment between its choice and its hold
        snapshot = Snapshot.take(dataset, _scope(query))
        snapshot.hold()
    return SnapshotInfo(snapshot=snapshot.token, segments=len(snapshot.segment_ids), rows=snapshot.rows)


@router.delete("/snapshots/{snapshot}", status_code=204)
def release_snapshot(name: str, snapshot: str, request: Request) -> None:
    """End a snapshot's hold now, instead of waiting for it to lapse."""
    directory_of(request).get(name).release(snapshot)
