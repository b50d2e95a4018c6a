"""The `spillway-store` command."""

import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import tyro

from store_server.protocol.errors import SpillwayError
from store_server.serve import Serve, serve
from store_server.storage.layout import REBUILD_ADVICE
from store_server.verify import Verify, verify


@contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (SpillwayError, OSError, sqlite3.OperationalError) as error:
        sys.exit(f"spillway-store: {error}")
    except sqlite3.DatabaseError as error:
        sys.exit(f"spillway-store: the catalog is damaged ({error}); {REBUILD_ADVICE}")


def main() -> None:
    with errors_as_messages():
        command = tyro.extras.subcommand_cli_from_dict({"serve": Serve, "verify": Verify}, prog="spillway-store")
        if isinstance(command, Serve):
            serve(command)
        elif not verify(command):
            sys.exit(1)
