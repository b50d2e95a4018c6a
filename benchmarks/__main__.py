"""`make bench`, or `python -m benchmarks`."""

import sys
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Literal

import tyro

from benchmarks import feed, gpu, learning, memory, population, replay, report, scale, training
from benchmarks.measure import Figure

Part = Literal["feed", "training", "scale", "replay", "population", "learning", "gpu", "gpu-memory", "gpu-rehearsal"]


def main(
    only: tuple[Part, ...] = ("feed", "training", "scale", "replay", "population"),
    rounds: int = 5,
    out: Path = Path("runs/bench"),
) -> None:
    """Measure Spillway beside its peers. Run nothing else on the machine meanwhile.

    Args:
        only: The parts to run.
        rounds: Samples of each figure.
        out: The folder for results.json, results.md and results.png.
    """
    parts: dict[Part, Callable[[int], Iterable[Figure]]] = {
        "feed": feed.run,
        "training": training.run,
        "scale": scale.run,
        "replay": replay.run,
        "population": population.run,
        "learning": lambda _: learning.run(out / "learning.png"),
        "gpu": gpu.run,
        "gpu-memory": memory.run,
        "gpu-rehearsal": lambda rounds: chain(gpu.run(rounds, rehearse=True), memory.run(rounds, rehearse=True)),
    }
    figures = []
    try:
        for part in only:
            print(f"Measuring {part}", file=sys.stderr)
            for figure in parts[part](rounds):
                figures.append(figure)
    finally:  # a part that fails does not cost the figures before it
        report.write(figures, out)
        print(report.tables(figures))


if __name__ == "__main__":
    tyro.cli(main)
