"""A store, as the commands reach it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from spillway.client.embedded import EmbeddedStore
from spillway.client.remote import RemoteDataset
from spillway.client.transport import Transport
from spillway.protocol.errors import NotFoundError, UnavailableError
from store_server.commands.options import Choosing
from store_server.storage.layout import Layout

_DEFAULT_URL = "http://127.0.0.1:8750"
_TIMEOUT_SECONDS = 120


@contextmanager
def connected(url: str | None, data: Path | None = None) -> Iterator[Transport]:
    """A store that is not there is reported at once. One that has answered is waited for through outages.

    With `data`, a store runs on that directory for as long as the command does.
    """
    url, token = url or os.environ.get("SPILLWAY_URL") or _DEFAULT_URL, os.environ.get("SPILLWAY_TOKEN", "").strip()
    with ExitStack() as stack:
        if data:
            embedded = EmbeddedStore(_data_directory(Path(os.path.expanduser(data))), token)
            stack.callback(embedded.stop)
            url = embedded.url
        store = stack.enter_context(closing(Transport(url, token, _TIMEOUT_SECONDS)))
        try:
            store.json("GET", "/healthz", timeout=0)
        except UnavailableError as error:
            raise UnavailableError(
                f"no answer from a store at {store.url} ({error.__cause__}); "
                "start one, or name it by --store or SPILLWAY_URL"
            ) from None
        yield store


def _data_directory(path: Path) -> Path:
    """A run's folder stands for the one in it. None is ever made."""
    for candidate in (path, path / "store"):
        if Layout(candidate).marker.exists():
            return candidate
    raise NotFoundError(f"{path} is neither a data directory nor the folder of a run that has one")


def chosen_segments(dataset: RemoteDataset, choice: Choosing, uid: str | None = None) -> Iterator[dict[str, Any]]:
    """The records of the chosen live segments, by id."""
    ids = set(choice.segments or ())
    records = dataset.segments({"iteration": choice.iteration, "writer": choice.writer}, min(ids, default=0), uid)
    return (record for record in records if not ids or record["id"] in ids)
