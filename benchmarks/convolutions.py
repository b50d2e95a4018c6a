"""PPO with the built-in CNN through the store, with `--fast-convolutions` and without."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

from benchmarks.measure import Figure, ratio, scratch, store_process
from benchmarks.training import rates_of, trainer, warm_up

_TABLE = "PPO with a CNN through the store, steps/s"
_ENVS = "Breakout-MinAtar", "ALE/Breakout-v5"
_STEPS = 32  # without the flag, one Atari iteration of the default length takes over a minute
_CASES = {"without": False, "with": True}


def run(rounds: int) -> Iterator[Figure]:
    for env in _ENVS:
        with scratch() as folder, store_process(folder) as (url, _), ExitStack() as stack:
            workers = {}
            for case, is_on in _CASES.items():
                settings = {"env": env, "network": "cnn", "num_steps": _STEPS, "fast_convolutions": is_on}
                workers[case] = stack.enter_context(closing(trainer("store", url, settings)))
            warm_up(workers.values())
            rates = rates_of(workers, 1, rounds)
        yield from (Figure(_TABLE, env, case, rates[case]) for case in _CASES)
        yield ratio(_TABLE, env, "with / without", rates["with"], rates["without"])
