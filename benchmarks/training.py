"""Whole PPO iterations on MinAtar, with each storage and as a plain loop."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.measure import Figure, Worker, in_turns, ratio, scratch, store_process

TRAINER = "benchmarks.trainers:Trainer"
_ITERATIONS = 10


def warm_up(workers: Collection[Worker]) -> None:
    """All compile at once, and have finished before any is timed."""
    for worker in workers:
        worker.start("steps_a_second", 1)
    for worker in workers:
        worker.result()


def compare(table: str, workers: dict[str, Worker], iterations: int, rounds: int) -> Iterator[Figure]:
    """Steps a second for each worker, and as a share of those of the one called "device"."""
    warm_up(workers.values())
    rates = in_turns({name: partial(one.call, "steps_a_second", iterations) for name, one in workers.items()}, rounds)
    for name, samples in rates.items():
        yield Figure(table, name, "steps/s", samples)
        yield ratio(table, name, "relative to device", samples, rates["device"])


def run(rounds: int) -> Iterator[Figure]:
    with scratch() as folder, store_process(folder) as (url, _), ExitStack() as stack:
        workers = {"plain loop": Worker("benchmarks.plain_ppo:PlainPpo")}
        workers |= {storage: Worker(TRAINER, storage, url) for storage in ("device", "store", "host")}
        for worker in workers.values():
            stack.enter_context(closing(worker))
        yield from compare("PPO on Breakout-MinAtar, 64 envs x 128 steps", workers, _ITERATIONS, rounds)
