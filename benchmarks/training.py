"""Whole PPO iterations with each storage, packed and not."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from benchmarks.measure import Figure, Worker, in_turns, ratio, scratch, store_process

TRAINER = "benchmarks.trainers:Trainer"
PLAIN_LOOP = "plain loop"

_USUAL = "device", "device, packed", "store, packed", "store"
_SMALL_CRAFTAX = {"env": "Craftax-Symbolic-v1", "num_envs": 64, "num_steps": 32}
# A task's settings, its cases, and the iterations in a turn.
_TASKS: dict[str, tuple[dict[str, Any], Sequence[str], int]] = {
    "Breakout": ({"env": "Breakout-MinAtar"}, (*_USUAL, "host, packed", "host", PLAIN_LOOP), 10),
    "Asterix": ({"env": "Asterix-MinAtar"}, _USUAL, 10),
    "Freeway": ({"env": "Freeway-MinAtar"}, _USUAL, 10),
    "SpaceInvaders": ({"env": "SpaceInvaders-MinAtar"}, _USUAL, 10),
    "Craftax": (_SMALL_CRAFTAX, _USUAL, 2),
    "CartPole": ({"env": "CartPole-v1"}, ("device", "store", "host"), 80),
}


def trainer(case: str, url: str, settings: dict[str, Any]) -> Worker:
    """A case is a storage, such as "store" or "store, packed"."""
    if case == PLAIN_LOOP:
        return Worker("benchmarks.plain_ppo:PlainPpo")
    storage, _, packed = case.partition(", ")
    return Worker(TRAINER, storage, url, json.dumps({"total_steps": 10**9, "pack": bool(packed)} | settings))


def warm_up(workers: Collection[Worker]) -> None:
    """In turn: on a GPU, trainers that tune their kernels at once spoil each other's choices."""
    for worker in workers:
        worker.call("steps_a_second", 1)


def rates_of(workers: dict[str, Worker], iterations: int, rounds: int) -> dict[str, list[float]]:
    return in_turns({name: partial(one.call, "steps_a_second", iterations) for name, one in workers.items()}, rounds)


def labelled(case: str, codec: str | None) -> str:
    return f"{case}, {codec} codec" if codec else case


def run(rounds: int) -> Iterator[Figure]:
    for task, (settings, cases, iterations) in _TASKS.items():
        with scratch() as folder, store_process(folder) as (url, _), ExitStack() as stack:
            workers = {case: stack.enter_context(closing(trainer(case, url, settings))) for case in cases}
            warm_up(workers.values())
            rates = rates_of(workers, iterations, rounds)
            for case, worker in workers.items():
                row = labelled(case, worker.call("codec") if case.startswith("store") else None)
                yield Figure("PPO, steps/s", row, task, rates[case])
                if case != "device":
                    yield ratio("PPO's speed / that of device", row, task, rates[case], rates["device"])
                if case.startswith("store"):
                    smaller = worker.call("compression_of_observations")
                    yield Figure("Observations, raw bytes / stored bytes", case, task, [smaller])
