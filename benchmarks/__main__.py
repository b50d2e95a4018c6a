"""`make bench`, or `python -m benchmarks`."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

import tyro

from benchmarks import (
    compiled,
    convolutions,
    episodes,
    feed,
    flat_memory,
    gpu,
    gpu_compile,
    host_work,
    large_replay,
    learning,
    memory,
    one_jit,
    population,
    replay,
    report,
    scale,
    starting,
    training,
)
from benchmarks.measure import Figure

Part = Literal[
    "feed",
    "training",
    "convolutions",
    "one-jit",
    "host-work",
    "flat-memory",
    "scale",
    "replay",
    "large-replay",
    "episodes",
    "population",
    "starting",
    "learning",
    "learning-large",
    "compiled",
    "one-jit-compiled",
    "gpu",
    "gpu-memory",
    "gpu-rehearsal",
    "gpu-compile",
    "gpu-training",
    "gpu-by-length",
    "gpu-past-the-card",
    "gpu-feed",
]


def main(
    only: tuple[Part, ...] = (
        "feed",
        "training",
        "convolutions",
        "one-jit",
        "host-work",
        "flat-memory",
        "scale",
        "replay",
        "large-replay",
        "episodes",
        "population",
        "starting",
    ),
    rounds: int = 5,
    out: Path = Path("runs/bench"),
    rehearse: bool = False,
) -> None:
    """Measure Spillway beside its peers. Run nothing else on the machine meanwhile.

    Args:
        only: The parts to run.
        rounds: Samples of each figure.
        out: The folder for results.json, results.md and results.png.
        rehearse: Run the GPU's parts with a tiny task, on any device.
    """
    parts: dict[Part, Callable[[int], Iterable[Figure]]] = {
        "feed": feed.run,
        "training": training.run,
        "convolutions": convolutions.run,
        "one-jit": partial(one_jit.run, rehearse=rehearse),
        "host-work": host_work.run,
        "flat-memory": flat_memory.run,
        "scale": scale.run,
        "replay": replay.run,
        "large-replay": large_replay.run,
        "episodes": episodes.run,
        "population": population.run,
        "starting": starting.run,
        "learning": lambda _: learning.run(out / "learning.png"),
        "learning-large": lambda _: learning.large(out / "learning-large.png"),
        "compiled": partial(compiled.run, rehearse=rehearse),
        "one-jit-compiled": one_jit.compiled,
        "gpu": partial(gpu.run, rehearse=rehearse),
        "gpu-memory": partial(memory.run, rehearse=rehearse),
        "gpu-rehearsal": lambda rounds: chain(gpu.run(rounds, rehearse=True), memory.run(rounds, rehearse=True)),
        "gpu-compile": partial(gpu_compile.run, rehearse=rehearse),
        "gpu-training": partial(gpu.training, rehearse=rehearse),
        "gpu-by-length": partial(memory.by_length, rehearse=rehearse),
        "gpu-past-the-card": partial(memory.past_the_card, rehearse=rehearse),
        "gpu-feed": partial(gpu.feed, rehearse=rehearse),
    }
    figures = []
    try:
        for part in only:
            print(f"Measuring {part}", file=sys.stderr)
            for figure in parts[part](rounds):
                figures.append(figure)
                report.write(figures, out)  # so that whatever ends the run does not cost the figures before it
    finally:
        print(report.tables(figures))
    report.plot(figures, out / "results.png")


if __name__ == "__main__":
    tyro.cli(main)
