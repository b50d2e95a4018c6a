"""What a training run shows while it works."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_LINES = 10


def format_return(mean_return: float | None) -> str:
    return "none yet" if mean_return is None else f"{mean_return:.2f}"


@contextmanager
def progress(iterations: int, steps_an_iteration: int) -> Iterator[Callable[[int, float | None], None]]:
    """Gives a function of the iterations done and the return. Ten lines stay behind, in logs as on terminals."""
    console = Console(stderr=True, highlight=False, markup=False)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("compiling", total=iterations)
        marks = {1, *(math.ceil(iterations * line / _LINES) for line in range(1, _LINES + 1))}

        def report(done: int, mean_return: float | None) -> None:
            text = f"step {done * steps_an_iteration:>11,}   return {format_return(mean_return):>8}"
            bar.update(task, completed=done, description=text)
            if done in marks:
                console.print(text)

        yield report
