"""What one request may ask of the server."""

from dataclasses import dataclass

from store_server.protocol.errors import require_int


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 2**30
    """Largest request body, and most that an .npz may hold once unpacked, in either direction."""
    max_decoded_bytes: int = 2**33
    """Most that the rows of one upload or one reply may come to when decoded."""
    max_rows: int = 2**22
    """Most rows in one reply."""
    cache_bytes: int = 2**29
    """Memory for narrow fields' values and wide fields' frame offsets, over all datasets."""
    hold_seconds: int = 60
    """How long a read of a snapshot keeps retention away from its segments."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_int(name, value, 1)
