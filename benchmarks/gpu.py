"""Training speed, feed and device memory on an NVIDIA GPU. Each trainer is a process, so each peak is its own."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import Figure, Worker, in_turns, scratch, seconds, store_process
from benchmarks.training import TRAINER, compare
from benchmarks.workloads import path_of
from trainer import Store

_CRAFTAX = {"env": "craftax", "num_envs": 1024, "num_steps": 64, "hidden_sizes": [512] * 3, "learning_rate": 2e-4}
_REHEARSAL = {"env": "Breakout-MinAtar", "num_envs": 16, "num_steps": 8}
_JAX_SHARE_OF_THE_CARD = 0.75


class DeviceFeed:
    def __init__(self, url: str) -> None:
        self._store = Store(url)

    def platform(self) -> str:
        import jax

        return jax.default_backend()

    def load(self, workload: str) -> None:
        """Four copies, to make a rollout's 65,536 rows."""
        self._dataset = self._store.dataset(workload, max_steps=8)
        with self._dataset.writer() as writer:
            for _ in range(4):
                writer.add(np.load(path_of(workload), "r"))

    def gigabytes_a_second(self) -> float:
        batches = self._dataset.minibatches(8192, epochs=8, device=self.platform())
        sizes: list[int] = []
        elapsed = seconds(lambda: sizes.extend(batch.data.block_until_ready().nbytes for batch in batches))
        return sum(sizes) / elapsed / 1e9

    def close(self) -> None:
        self._store.close()


def _trainer(storage: str, url: str, settings: dict[str, Any], num_steps: int) -> closing[Worker]:
    """Micro-batches keep the size that minibatches have at the usual length."""
    sizes = {"micro_batch_size": settings["num_envs"] * settings["num_steps"] // 8, "total_steps": 10**9}
    return closing(Worker(TRAINER, storage, url, json.dumps(settings | sizes | {"num_steps": num_steps})))


def run(rounds: int, *, rehearse: bool = False) -> Iterator[Figure]:
    """A rehearsal takes the same steps on a tiny task and on any device, to show that they work."""
    settings: dict[str, Any] = _REHEARSAL if rehearse else _CRAFTAX
    workloads, length = (
        ["minatar"] if rehearse else ["craftax", "atari-breakout", "atari-ms-pacman"],
        settings["num_steps"],
    )
    with scratch() as folder, store_process(folder) as (url, _):
        with closing(Worker(f"{__name__}:DeviceFeed", url)) as feed:
            if (platform := feed.call("platform")) != "gpu" and not rehearse:
                print("The GPU figures are not measured: JAX has no GPU", file=sys.stderr)
                return
            for workload in workloads:
                feed.call("load", workload)
                samples = in_turns({"": partial(feed.call, "gigabytes_a_second")}, rounds)[""]
                yield Figure(f"Shuffled feed into {platform} memory", workload, "raw GB/s", samples)

        with ExitStack() as stack:
            storages = "device", "store", "host"
            workers = {name: stack.enter_context(_trainer(name, url, settings, length)) for name in storages}
            table = (
                f"PPO on {settings['env']}, {settings['num_envs']} x {length}, {workers['store'].call('codec')} codec"
            )
            yield from compare(table, workers, 5, rounds)

        table, limit = "Peak device memory, GB", 0
        for times in (1, 4, 16):
            with _trainer("store", url, settings, times * length) as trainer:
                memory = trainer.call("memory", 2)
            limit = memory.get("bytes_limit", 0)
            yield Figure(table, "store", f"{times}x the length", [memory.get("peak_bytes_in_use", np.nan) / 1e9])

        rollout_bytes = np.load(path_of(workloads[0]), "r")[0, 0].nbytes * settings["num_envs"] * length
        times = int(1.1 * limit / _JAX_SHARE_OF_THE_CARD / rollout_bytes) + 1
        table = f"A rollout of {times * rollout_bytes / 1e9:.0f} GB"
        for storage in ("store", "device"):
            with _trainer(storage, url, settings, times * length) as trainer:
                memory = trainer.call("memory", 1)
            yield Figure(table, storage, "ran out of memory", [float(memory["ran_out"])])
            yield Figure(table, storage, "peak GB", [memory.get("peak_bytes_in_use", np.nan) / 1e9])
