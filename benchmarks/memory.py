"""Peak memory on an NVIDIA GPU, beside what `plan` expects. Each trainer is a process, so each peak is its own."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import Any

from benchmarks.gpu import CRAFTAX, REHEARSAL, require_gpu, require_nvcomp
from benchmarks.measure import Figure, scratch, store_process
from benchmarks.training import labelled, trainer
from trainer.settings.ppo import PpoConfig

_RUNS: dict[str, dict[str, Any]] = {
    "Craftax, 1024 x 64": CRAFTAX,
    "MinAtar, 128 agents": {"env": "Breakout-MinAtar", "num_seeds": 128},
}
_ATARI = {"Atari, 256 x 128": {"env": "ALE/Breakout-v5", "num_envs": 256, "num_minibatches": 8}}
_STORES = "store, packed", "store"
_JAX_SHARE_OF_THE_CARD = 0.75

Run = tuple[str, str, dict[str, Any]]  # a label, a case such as "store, packed", and settings


def longer(settings: dict[str, Any], times: int) -> dict[str, Any]:
    """Micro-batches keep the size that minibatches have at the usual length."""
    usual = PpoConfig.of(**settings)
    return settings | {"num_steps": times * usual.num_steps, "micro_batch_size": usual.minibatch_size}


def _measured(runs: list[Run], iterations: int, rehearse: bool) -> Iterator[Figure]:
    """All at once, since nothing here is timed."""
    with scratch() as folder, store_process(folder) as (url, _), ExitStack() as stack:
        workers = [stack.enter_context(closing(trainer(case, url, settings))) for _, case, settings in runs]
        require_gpu(workers[0].call("platform"), rehearse)
        for worker in workers:
            worker.start("memory", iterations)
        for (label, case, _), worker in zip(runs, workers, strict=True):
            result, storage = worker.result(), case.partition(",")[0]
            planned = result["peak_bytes"][storage]
            columns = {"rollout": result["rollout_bytes"] / 1e9, "planned": planned / 1e9, "ran out": result["ran_out"]}
            if not result["ran_out"] and (peak := result.get("peak_bytes_in_use")):  # the CPU keeps no count
                columns |= {"peak": peak / 1e9, "planned / peak": planned / peak}
            for column, value in columns.items():
                yield Figure("Device memory, GB", f"{label}, {labelled(case, result['codec'])}", column, [float(value)])
            if result["ran_out"] and storage == "store":
                raise RuntimeError(f"{label}, {case} ran out of device memory")
            require_nvcomp(case, result["codec"], rehearse)


def by_length(_rounds: int, *, rehearse: bool = False) -> Iterator[Figure]:
    settings, lengths = (REHEARSAL, (1, 4)) if rehearse else (CRAFTAX, (1, 4, 16))
    for case in _STORES:
        yield from _measured([(f"{times}x as long", case, longer(settings, times)) for times in lengths], 2, rehearse)


def past_the_card(_rounds: int, *, rehearse: bool = False, with_device: bool = False) -> Iterator[Figure]:
    """A rollout a tenth larger than the card's memory. To see `device` fail takes a whole compilation more."""
    settings = REHEARSAL if rehearse else CRAFTAX
    with closing(trainer("host", "", settings)) as probe:
        usual = probe.call("memory", 0)
    times = int(1.1 * usual.get("bytes_limit", 0) / _JAX_SHARE_OF_THE_CARD / usual["rollout_bytes"]) + 1
    label, too_long = "larger than the card", longer(settings, times)
    yield from _measured([(label, case, too_long) for case in _STORES], 1, rehearse)
    if with_device:  # by itself, since it would leave the others no room
        yield from _measured([(label, "device", too_long)], 1, rehearse)


def run(rounds: int, *, rehearse: bool = False) -> Iterator[Figure]:
    yield from by_length(rounds, rehearse=rehearse)
    yield from past_the_card(rounds, rehearse=rehearse, with_device=True)
    tasks = {"MinAtar": REHEARSAL} if rehearse else _RUNS | (_ATARI if find_spec("ale_py") else {})
    for label, settings in tasks.items():
        yield from _measured([(label, storage, settings) for storage in ("device", "host", "store")], 2, rehearse)
