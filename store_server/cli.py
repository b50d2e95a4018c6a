"""The `spillway-store` command."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import tyro

from store_server.protocol.errors import SpillwayError
from store_server.serve import Serve, serve


@contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (SpillwayError, OSError) as error:
        sys.exit(f"spillway-store: {error}")


def main() -> None:
    with errors_as_messages():
        serve(tyro.extras.subcommand_cli_from_dict({"serve": Serve}, prog="spillway-store"))
