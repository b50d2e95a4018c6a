"""Training speed and feed on an NVIDIA GPU."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import Figure, Worker, in_turns, scratch, seconds, store_process
from benchmarks.training import TRAINER, compare
from benchmarks.workloads import path_of
from trainer import Store

_CRAFTAX = {"env": "Craftax-Symbolic-v1"}
_REHEARSAL = {"env": "Breakout-MinAtar", "num_envs": 16, "num_steps": 8}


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


def run(rounds: int, *, rehearse: bool = False) -> Iterator[Figure]:
    """A rehearsal takes the same steps on a tiny task and on any device, to show that they work."""
    settings: dict[str, Any] = _REHEARSAL if rehearse else _CRAFTAX
    workloads = ["minatar"] if rehearse else ["craftax", "atari-breakout", "atari-ms-pacman"]
    with scratch() as folder, store_process(folder) as (url, _):
        with closing(Worker(f"{__name__}:DeviceFeed", url)) as feed:
            if (platform := feed.call("platform")) != "gpu" and not rehearse:
                raise RuntimeError("JAX has no GPU")
            for workload in workloads:
                feed.call("load", workload)
                samples = in_turns({"": partial(feed.call, "gigabytes_a_second")}, rounds)[""]
                yield Figure(f"Shuffled feed into {platform} memory", workload, "raw GB/s", samples)

        with ExitStack() as stack:
            workers = {
                storage: stack.enter_context(closing(Worker(TRAINER, storage, url, json.dumps(settings))))
                for storage in ("device", "store", "host")
            }
            table = f"PPO on {settings['env']}, {workers['store'].call('codec')} codec"
            yield from compare(table, workers, 5, rounds)
