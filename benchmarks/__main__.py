"""`make bench`, or `python -m benchmarks`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any, Literal

import tyro

from benchmarks import feed, gpu, report, scale, training

Part = Literal["feed", "training", "scale", "gpu", "gpu-rehearsal"]
_PARTS: dict[str, Any] = {
    "feed": feed.run,
    "training": training.run,
    "scale": scale.run,
    "gpu": gpu.run,
    "gpu-rehearsal": partial(gpu.run, rehearse=True),
}


def main(
    only: tuple[Part, ...] = ("feed", "training", "scale", "gpu"), rounds: int = 5, out: Path = Path("runs/bench")
) -> None:
    """Measure Spillway beside its peers. Run nothing else on the machine meanwhile.

    Args:
        only: The parts to run.
        rounds: Samples of each figure.
        out: The folder for results.json, results.md and results.png.
    """
    figures = []
    try:
        for part in only:
            print(f"Measuring {part}", file=sys.stderr)
            for figure in _PARTS[part](rounds):
                figures.append(figure)
    finally:  # a part that fails does not cost the figures before it
        report.write(figures, out)
        print(report.tables(figures))


if __name__ == "__main__":
    tyro.cli(main)
