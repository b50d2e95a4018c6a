"""The process behind `spillway.Store()`: `python -m store_server.embedded PARENT_PID DATA temporary|kept`."""

import sys
from pathlib import Path

from store_server.extra import needing_the_extra

if __name__ == "__main__":
    with needing_the_extra():
        from store_server.commands.messages import errors_as_messages
        from store_server.commands.variables import from_environment
        from store_server.serve import serve
        from store_server.settings import Serve

    parent, data, lifetime = sys.argv[1:]
    defaults = Serve(data=Path(data), port=0, log_level="warning")  # its log reaches the trainer's terminal
    # Variables may set its limits and its log level. Where and how it listens is the parent's business.
    settled = vars(defaults).keys() - {"log_level"}
    with errors_as_messages(), from_environment(defaults, settled) as options:
        serve(options, parent=int(parent), temporary=lifetime == "temporary")
