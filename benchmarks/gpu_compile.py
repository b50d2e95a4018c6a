"""Filling JAX's compilation cache for the GPU's other parts. Craftax's programs are slow to compile one by one."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from benchmarks.gpu import CRAFTAX, REHEARSAL, require_gpu
from benchmarks.measure import Figure, Worker
from benchmarks.memory import longer
from benchmarks.training import trainer
from benchmarks.workloads import path_of


class Recorder:
    def platform(self) -> str:
        import jax

        return jax.default_backend()

    def record(self, workload: str) -> None:
        path_of(workload)

    def close(self) -> None:
        """It holds only what the process takes with it."""


def run(_rounds: int, *, rehearse: bool = False) -> Iterator[Figure]:
    """`device` has programs of its own. All other storages and lengths step with the same one."""
    settings, began = REHEARSAL if rehearse else CRAFTAX, time.monotonic()
    cases = {"device": settings, "host, packed": longer(settings, 2)}  # micro-batches change the first state's program
    with ExitStack() as stack:
        recorder = stack.enter_context(closing(Worker(f"{__name__}:Recorder")))
        require_gpu(recorder.call("platform"), rehearse)
        recorder.start("record", "minatar" if rehearse else "craftax")
        workers = [stack.enter_context(closing(trainer(case, "", given))) for case, given in cases.items()]
        for worker in workers:
            worker.start("steps_a_second", 1)
        for worker in workers:
            worker.result()
        elapsed = time.monotonic() - began
        recorder.result()
    yield Figure("From launch to the end of the first iteration", settings["env"], "s", [elapsed])
