"""What the client asks of a codec."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from store_server.protocol.frames import Frames
from store_server.protocol.schema import Field

PendingRows = Callable[[], np.ndarray | Frames]


class Codec(Protocol):
    """Moves one field's rows between a place, the host or a device, and the form that they travel in."""

    name: str

    def encode(self, field: Field, array: Any, count: int) -> PendingRows:
        """Capture `array`, which has `count` rows, so that the caller may at once overwrite or donate it.

        The result does the slow part when it is called, on any thread. It gives frames if the field is wide.
        """

    def decode(self, field: Field, rows: np.ndarray | Frames) -> Any:
        """An array `[count, *field.shape]` in this codec's place."""
