"""File operations that survive a power cut."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from store_server.protocol.message import Buffer


def sync(path: Path) -> None:
    """Make a file's content, or a directory's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(scratch: Path, contents: Iterable[Iterable[Buffer]], *, durable: bool = True) -> Iterator[list[Path]]:
    """Write a temporary file for each content. Those that the caller does not rename are removed."""
    paths: list[Path] = []
    try:
        for parts in contents:
            paths.append(scratch / uuid.uuid4().hex)
            with paths[-1].open("wb") as file:
                file.writelines(parts)
        if durable:
            # Only after all are written, so that one journal commit covers them.
            for path in paths:
                sync(path)
        yield paths
    finally:
        for path in paths:
            path.unlink(missing_ok=True)


def replace(path: Path, content: bytes, scratch: Path, *, durable: bool = False) -> None:
    """Readers see the old content or the new, never a mixture."""
    with staged(scratch, [[content]], durable=durable) as (temporary,):
        temporary.replace(path)
    if durable:
        sync(path.parent)
