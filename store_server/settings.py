"""A store's settings, apart from the server: that is slow to load, and most commands do without it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from spillway.protocol.errors import require_int
from store_server.api.limits import Limits


@dataclass(frozen=True)
class Serve:
    """Serve a data directory over HTTP.

    If SPILLWAY_TOKEN is set, requests need it as their bearer token. SPILLWAY_READ_TOKEN adds one that can only read.

    Each option is also an environment variable. The flag wins.
    """

    data: Path = Path("spillway-data")
    """The data directory, best on a local SSD. It is created if need be."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 8750
    """The port to listen on; 0 picks a free one."""
    allow_no_token: bool = False
    """Listen beyond loopback even though no token is set."""
    ssl_certfile: Path | None = None
    """Serve HTTPS with this PEM certificate chain."""
    ssl_keyfile: Path | None = None
    """The certificate's private key, unless it is in the same file."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """What goes to stderr: debug has each request, info datasets created and deleted, warning refusals."""
    limits: Limits = field(default_factory=Limits)
    """What requests may ask of the store."""

    def __post_init__(self) -> None:
        require_int("--port", self.port, 0, 65535)
