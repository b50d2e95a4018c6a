"""Where an export lies: a folder, or a prefix in an S3 bucket."""

import asyncio
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from zarr.abc.store import Store
from zarr.buffer import cpu, default_buffer_prototype
from zarr.storage import LocalStore, ObjectStore

from spillway.protocol.errors import InvalidInputError, UnavailableError
from store_server.storage import files


class Place:
    """The few things that are done beside Zarr's own reads and writes."""

    def __init__(self, name: str, store: Store) -> None:
        self.name = name
        self.store = store

    def entries(self) -> set[str]:
        async def listed() -> set[str]:
            return {entry async for entry in self.store.list_dir("")}

        return asyncio.run(listed()) - {""}

    def read(self, key: str) -> bytes | None:
        content = asyncio.run(self.store.get(key, default_buffer_prototype()))
        return None if content is None else content.to_bytes()

    def write(self, key: str, content: bytes) -> None:
        asyncio.run(self.store.set(key, cpu.Buffer.from_bytes(content)))

    def remove(self, key: str) -> None:
        asyncio.run(self.store.delete(key))

    def remove_folder(self, key: str) -> None:
        asyncio.run(self.store.delete_dir(key))

    def sync(self) -> None:
        """Make a folder's files durable, as S3's are once written."""
        if isinstance(self.store, LocalStore):
            for path in self.store.root.glob("[!.]*/*"):
                files.sync(path)
            for path in (*self.store.root.glob("[!.]*"), self.store.root):
                files.sync(path)
            files.sync_ancestors(self.store.root)


def is_url(name: str) -> bool:
    return bool(re.match(r"\w+://", name))


@contextmanager
def open_place(name: str, *, read_only: bool) -> Iterator[Place]:
    if not is_url(name):
        path = Path(os.path.expanduser(name))
        if path.exists() and not path.is_dir():
            raise InvalidInputError(f"{name} is a file; expected a folder")
        yield Place(name, LocalStore(path, read_only=read_only))
        return
    if not (parts := re.fullmatch(r"s3://([\w.-]+)((?:/[^/]+)*)/?", name)):
        raise InvalidInputError("expected a folder, or a URL like s3://BUCKET/PREFIX with no doubled slash")
    for variable in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"):  # obstore panics on these
        if not re.fullmatch(r"https?://\S+", os.environ.get(variable, "https://unset")):
            raise InvalidInputError(f"{variable} must start with https:// or http://, and have no spaces")
    try:
        from obstore.exceptions import BaseError
        from obstore.store import S3Store
    except ImportError:
        raise UnavailableError("S3 needs the extra s3: run pip install obstore") from None
    try:
        bucket = S3Store(
            parts[1],
            prefix=parts[2][1:] or None,
            client_options={"allow_http": True, "timeout": timedelta(minutes=10)},  # HTTP only if the endpoint says so
        )
    except (BaseError, ValueError) as error:
        raise InvalidInputError(_s3_complaint(name, error)) from None
    try:
        yield Place(name, ObjectStore(bucket, read_only=read_only))
    except BaseError as error:
        raise UnavailableError(_s3_complaint(name, error)) from None


def _s3_complaint(name: str, error: Exception) -> str:
    cause = " ".join(str(error).partition("Debug source")[0].split())
    return f"{name}: {cause} (S3 is set up by AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION, AWS_ENDPOINT_URL)"
