"""The process behind `trainer.Store()`: `python -m store_server.embedded PARENT_PID DATA temporary|kept`."""

import sys
from pathlib import Path

from store_server.cli import errors_as_messages
from store_server.serve import Serve, serve

if __name__ == "__main__":
    parent, data, lifetime = sys.argv[1:]
    with errors_as_messages():
        serve(Serve(data=Path(data), port=0), parent=int(parent), temporary=lifetime == "temporary")
