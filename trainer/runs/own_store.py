"""The store of a run that was given no URL."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from spillway import Store


@contextmanager
def starting_store(data: Path | None, timeout: float) -> Iterator[Callable[[], Store]]:
    """Gives a function that waits for the store. Its process starts on another core, while the run traces."""
    with ExitStack() as stack, ThreadPoolExecutor(1) as starter:
        yield starter.submit(lambda: stack.enter_context(Store(data=data, timeout=timeout))).result
