"""Training speed and feed on an NVIDIA GPU. A rehearsal takes the same steps on a tiny task, on any device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.measure import Figure, Worker, in_turns, ratio, scratch, seconds, store_process
from benchmarks.training import labelled, rates_of, trainer, warm_up
from benchmarks.workloads import path_of
from spillway import Store
from spillway.client.codecs import codec_of
from spillway.protocol.schema import Field

CRAFTAX: dict[str, Any] = {"env": "Craftax-Symbolic-v1"}
REHEARSAL: dict[str, Any] = {"env": "Breakout-MinAtar", "num_envs": 16, "num_steps": 8}
_ITERATIONS = 5


def require_gpu(platform: str, rehearse: bool) -> None:
    if platform != "gpu" and not rehearse:
        raise RuntimeError("JAX has no GPU")


def require_nvcomp(case: str, codec: str | None, rehearse: bool) -> None:
    """Unpacked rows in a store are there to measure it."""
    if case == "store" and codec != "nvcomp" and not rehearse:
        raise RuntimeError("nvCOMP was not used; the warning above says why")


class DeviceFeed:
    def __init__(self, url: str) -> None:
        self._store = Store(url)

    def platform(self) -> str:
        import jax

        return jax.default_backend()

    def load(self, workload: str, pack: bool) -> str:
        """Four copies, to make a rollout's 65,536 rows. Gives the name of the codec that will read them."""
        import jax

        self._dataset = self._store.dataset(f"{workload}-{pack}", max_steps=8)
        with self._dataset.writer(pack=pack) as writer:
            for _ in range(4):
                writer.add(np.load(path_of(workload), "r"))
        return codec_of(map(Field.from_json, self._dataset.info()["fields"]), jax.local_devices()[0]).name

    def gigabytes_a_second(self) -> float:
        batches = self._dataset.minibatches(8192, epochs=4, device=self.platform())
        sizes: list[int] = []
        elapsed = seconds(lambda: sizes.extend(batch.data.block_until_ready().nbytes for batch in batches))
        return sum(sizes) / elapsed / 1e9

    def close(self) -> None:
        self._store.close()


def feed(rounds: int, *, rehearse: bool = False) -> Iterator[Figure]:
    cases = [("minatar" if rehearse else "craftax", case) for case in ("store, packed", "store")]
    if find_spec("ale_py") and not rehearse:
        cases += [("atari-breakout", "store"), ("atari-ms-pacman", "store")]
    with (
        scratch() as folder,
        store_process(folder) as (url, _),
        closing(Worker(f"{__name__}:DeviceFeed", url)) as reader,
    ):
        require_gpu(platform := reader.call("platform"), rehearse)
        for workload, case in cases:
            require_nvcomp(case, codec := reader.call("load", workload, case != "store"), rehearse)
            samples = in_turns({"": partial(reader.call, "gigabytes_a_second")}, rounds)[""]
            yield Figure(f"Shuffled feed into {platform} memory, raw GB/s", labelled(case, codec), workload, samples)


def training(
    rounds: int, *, rehearse: bool = False, cases: Sequence[str] = ("store, packed", "store", "device, packed")
) -> Iterator[Figure]:
    """Each case takes turns with `device` alone, so that its figure is there before the next one starts."""
    settings = REHEARSAL if rehearse else CRAFTAX
    with scratch() as folder, store_process(folder) as (url, _), ExitStack() as stack:
        workers = {case: stack.enter_context(closing(trainer(case, url, settings))) for case in ("device", *cases)}
        (platform,) = {worker.call("platform") for worker in workers.values()}  # so all have started, and are idle
        require_gpu(platform, rehearse)
        table = f"PPO on {settings['env']}, {platform}"
        for case in cases:
            pair = {name: workers[name] for name in ("device", case)}
            warm_up(pair.values())
            require_nvcomp(case, codec := workers[case].call("codec"), rehearse)
            rates, row = rates_of(pair, _ITERATIONS, rounds), labelled(case, codec)
            yield Figure(table, row, "steps/s", rates[case])
            yield Figure(table, row, "device, steps/s", rates["device"])
            yield ratio(table, row, "relative to device", rates[case], rates["device"])
            if not case.startswith("device"):
                for cause, waited in workers[case].call("idle_seconds").items():
                    milliseconds = 1e3 * waited / _ITERATIONS
                    yield Figure(f"The {platform} waits in an iteration, ms", row, f"for {cause}", [milliseconds])


def run(rounds: int, *, rehearse: bool = False) -> Iterator[Figure]:
    yield from training(rounds, rehearse=rehearse)
    yield from feed(rounds, rehearse=rehearse)
    yield from training(rounds, rehearse=rehearse, cases=("host, packed", "host"))  # last, since it is the slowest
