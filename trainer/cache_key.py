"""Users' objects as arguments of a cached function."""

from typing import Any


class CacheKey:
    """Equal values are one key. A value that has no hash, as with a list in it, is a key of its own."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value or self.value == other.value

    def __hash__(self) -> int:
        try:
            return hash(self.value)
        except TypeError:
            return id(self.value)
