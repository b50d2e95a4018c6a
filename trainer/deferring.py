"""Putting off a slow import that another package makes, and seldom needs."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _StandIn(ModuleType):
    def __getattr__(self, attribute: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), attribute)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextmanager
def deferring(name: str, **placeholders: Any) -> Iterator[None]:
    """Whoever imports `name` inside this gets a stand-in, which imports the module when it is first used.

    `placeholders` are attributes that it has without that.
    """
    stand_in = _StandIn(name)
    if name not in sys.modules and (spec := _spec_of(name)):
        vars(stand_in).update(placeholders, __spec__=spec)
        sys.modules[name] = stand_in
    try:
        yield
    finally:
        stand_in.withdraw()


def _spec_of(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except ModuleNotFoundError:  # the package that would hold it
        return None
