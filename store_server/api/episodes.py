"""Routes that list episodes, read one, and give their returns over a whole run."""

import time
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Request, Response

from spillway.protocol import message
from spillway.protocol.errors import GoneError, InvalidInputError, NotFoundError
from spillway.protocol.message import Column
from spillway.protocol.schema import Field
from store_server.api.context import claim_of, directory_of, is_framed, limits_of
from store_server.api.episode_models import (
    EpisodeInfo,
    EpisodePage,
    EpisodePageQuery,
    EpisodeQuery,
    ReturnCurve,
    ReturnPoint,
    ReturnsQuery,
)
from store_server.api.replies import ROWS_REPLY, PartsResponse, check_reply_size, chosen_fields, reply
from store_server.episodes.index import Episodes, episodes_of
from store_server.storage.dataset import Dataset
from store_server.storage.returns import needed_fields
from store_server.storage.segment_table import UNSET, Choice

_MOST_AS_JSON = 10_000
_WORKING_BYTES_AN_EPISODE = 192
_MOST_AGENTS = 32
_CATCH_UP_SECONDS = 0.5

router = APIRouter(prefix="/v1/datasets/{name}", tags=["episodes"])


@router.get("/episodes", response_model=EpisodePage)
def list_episodes(name: str, query: Annotated[EpisodePageQuery, Query()], request: Request) -> EpisodePage | Response:
    """The live episodes, in the order in which their last steps arrived. Those that are not whole are among them."""
    dataset, as_columns = directory_of(request).get(name, query.dataset_uid), is_framed(request, "accept")
    episodes = episodes_of(dataset)
    matching = _matching(dataset, episodes, query)
    later = matching[episodes.last_rows[matching] >= query.start]
    limit = min(query.limit, limits_of(request).max_rows if as_columns else _MOST_AS_JSON)
    page = _in_order(episodes, later, query.order)[:limit]
    next_start = int(episodes.last_rows[later[limit]]) if len(later) > limit and query.order == "arrival" else None
    claim_of(request)(_WORKING_BYTES_AN_EPISODE * len(page))
    writers, writer_numbers = _writers(episodes, page)
    columns = {
        "writer": writer_numbers,
        "env": episodes.envs[page],
        "start": episodes.starts[page],
        "length": episodes.lengths[page],
        "return": episodes.returns[page],
        "iteration": episodes.iterations[page],
        "complete": episodes.is_complete[page],
        "terminated": episodes.is_terminated[page],
        "row": episodes.first_rows[page],
    }
    if as_columns:
        framed = [Column.of_numbers(Field.create(key, one.dtype.name, ()), one) for key, one in columns.items()]
        header = {"writers": writers, "next_start": next_start, "dataset_uid": dataset.settings.uid}
        return PartsResponse(message.encode(framed, **header), message.MEDIA_TYPE)
    entries = [dict(zip(columns, values, strict=True)) for values in zip(*map(list, columns.values()), strict=True)]
    listed = [_described(int(index), entry, writers) for index, entry in zip(page, entries, strict=True)]
    return EpisodePage(episodes=listed, total=len(matching), next_start=next_start)


def _matching(dataset: Dataset, episodes: Episodes, query: EpisodePageQuery) -> np.ndarray:
    matches = np.ones(len(episodes), bool) if query.complete is None else episodes.is_complete == query.complete
    if query.writer is not None or query.iteration is not None:
        matches &= np.isin(episodes.segments, dataset.table.chosen(Choice(query.iteration, query.writer)).ids)
    return np.flatnonzero(matches)


def _in_order(episodes: Episodes, chosen: np.ndarray, order: str) -> np.ndarray:
    if order == "best":
        return chosen[np.lexsort((-episodes.returns[chosen], ~episodes.is_complete[chosen]))]
    return chosen[::-1] if order == "latest" else chosen


def _writers(episodes: Episodes, page: np.ndarray) -> tuple[list[str | None], np.ndarray]:
    """Their names, and for each episode a position among those."""
    segments, which = np.unique(episodes.segments[page], return_inverse=True)
    names = [episodes.writers[segment] for segment in segments.tolist()]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return list(numbers), np.array([numbers[name] for name in names], np.int32)[which]


def _described(index: int, entry: dict[str, np.generic], writers: list[str | None]) -> EpisodeInfo:
    plain = {key: value.item() for key, value in entry.items()}
    unknown = {key: None for key in ("start", "iteration") if plain[key] == UNSET}
    unknown |= {} if np.isfinite(plain["return"]) else {"return": None}
    return EpisodeInfo.model_validate(plain | unknown | {"index": index, "writer": writers[int(entry["writer"])]})


@router.get("/episode", response_class=Response, responses=ROWS_REPLY)
def read_episode(name: str, query: Annotated[EpisodeQuery, Query()], request: Request) -> Response:
    """One episode's steps, in time order. Name it by its `row`, which stays the same, or by its `index` just now."""
    if (query.row is None) == (query.index is None):
        raise InvalidInputError("expected either row or index")
    dataset = directory_of(request).get(name, query.dataset_uid)
    episodes, fields = episodes_of(dataset), chosen_fields(dataset, query.fields)
    index = query.index if query.index is not None else _starting_at(dataset, episodes, query.row or 0)
    if not -len(episodes) <= index < len(episodes):
        raise NotFoundError(f"there is no episode {index}; dataset {name!r} has {len(episodes)}")
    length = min(int(episodes.lengths[index]), query.length or 2**63)
    check_reply_size(request, length, fields)
    return reply(request, dataset, episodes.rows(index, length), fields)


def _starting_at(dataset: Dataset, episodes: Episodes, row: int) -> int:
    if len(found := np.flatnonzero(episodes.first_rows == row)):
        return int(found[0])
    try:
        dataset.segment(row // dataset.require_schema().segment_rows)
    except GoneError as error:
        raise GoneError(f"the episode that began at row {row} is no longer whole: {error}") from None
    raise NotFoundError(f"no episode begins at row {row}")


@router.get("/returns")
def get_returns(name: str, query: Annotated[ReturnsQuery, Query()], request: Request) -> ReturnCurve:
    """The mean return of complete episodes by step. It covers the whole run, also where the segments have gone."""
    dataset = directory_of(request).get(name)
    max_envs = dataset.require_schema().max_envs
    needed_fields(dataset.roles)
    dataset.publish(returns_until=time.monotonic() + _CATCH_UP_SECONDS)
    points, envs_per_agent = dataset.returns.points(query.points, _MOST_AGENTS)
    agents = max_envs // (envs_per_agent or max_envs)
    shown = range(min(agents, _MOST_AGENTS) if agents > 1 else 0)
    return ReturnCurve(
        agents=agents,
        points=[
            ReturnPoint(step=step, episodes=episodes, mean=mean, agents=list(map(by_agent.get, shown)))
            for step, episodes, mean, by_agent in points
        ],
    )
