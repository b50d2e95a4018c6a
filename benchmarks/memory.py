"""Peak memory on an NVIDIA GPU, beside what `plan` expects. Each trainer is a process, so each peak is its own."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from benchmarks.measure import Figure, Worker, scratch, store_process
from benchmarks.training import TRAINER

_CRAFTAX = {"env": "Craftax-Symbolic-v1"}
_RUNS: dict[str, dict[str, Any]] = {
    "Craftax, 1024 x 64": _CRAFTAX,
    "Atari, 256 x 128": {"env": "ALE/Breakout-v5", "num_envs": 256, "num_minibatches": 8},
    "MinAtar, 128 agents": {"env": "Breakout-MinAtar", "num_seeds": 128},
}
_REHEARSAL: dict[str, Any] = {"env": "Breakout-MinAtar", "num_envs": 16, "num_steps": 8}
_JAX_SHARE_OF_THE_CARD = 0.75

Case = tuple[str, str]  # a label and a storage


def _measured(url: str, cases: dict[Case, dict[str, Any]], iterations: int) -> dict[Case, dict[str, Any]]:
    """All at once, since nothing here is timed."""
    with ExitStack() as stack:
        workers = {
            case: stack.enter_context(closing(Worker(TRAINER, case[1], url, json.dumps(one | {"total_steps": 10**9}))))
            for case, one in cases.items()
        }
        for worker in workers.values():
            worker.start("memory", iterations)
        return {case: worker.result() for case, worker in workers.items()}


def _figures(results: dict[Case, dict[str, Any]]) -> Iterator[Figure]:
    for (label, storage), result in results.items():
        peak, planned = result.get("peak_bytes_in_use", np.nan), result["peak_bytes"][storage]
        columns = {"rollout": result["rollout_bytes"] / 1e9, "planned": planned / 1e9}
        columns |= {"ran out": 1} if result["ran_out"] else {"peak": peak / 1e9, "planned / peak": planned / peak}
        for column, value in columns.items():
            yield Figure("Device memory, GB", f"{label}, {storage}", column, [value])


def run(_rounds: int, *, rehearse: bool = False) -> Iterator[Figure]:
    runs = {"MinAtar": _REHEARSAL} if rehearse else _RUNS
    (label, first), *_ = runs.items()
    cases = {(label, storage): one for label, one in runs.items() for storage in ("device", "host", "store")}
    length = first.get("num_steps", 64)

    def longer(times: int) -> dict[str, Any]:
        """Micro-batches keep the size that minibatches have at the usual length."""
        return first | {"num_steps": times * length, "micro_batch_size": first.get("num_envs", 1024) * length // 8}

    with scratch() as folder, store_process(folder) as (url, _):
        results = _measured(url, cases | {(f"{times}x as long", "store"): longer(times) for times in (4, 16)}, 2)
        yield from _figures(results)
        usual = results[label, "store"]
        times = int(1.1 * usual.get("bytes_limit", 0) / _JAX_SHARE_OF_THE_CARD / usual["rollout_bytes"]) + 1
        past_the_card = {(f"{times}x as long", storage): longer(times) for storage in ("store", "device")}
        yield from _figures(_measured(url, past_the_card, 1))
