"""Ingest, shuffled feed and size, for Spillway and its peers on each workload."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from benchmarks.measure import Figure, Worker, in_turns, ratio, scratch
from benchmarks.workloads import CACHE, WORKLOADS, path_of

EPOCHS = 4
INGEST, FEED = "Ingest, raw GB/s", "Shuffled feed, raw GB/s"
OURS, ONE_CORE, REVERB, TENSORSTORE = "Spillway", "One core, zstd only", "Reverb", "TensorStore"

# Name -> its class, and the environment that `make bench-peers` installs it in.
_CONTENDERS = {
    OURS: ("spillway:Spillway", None),
    ONE_CORE: ("spillway:OneCore", None),
    "All cores, zstd only": ("spillway:AllCores", None),
    REVERB: ("reverb_table:Reverb", "reverb"),
    TENSORSTORE: ("tensor_store:TensorStore", None),
    "TorchRL memmap": ("torchrl_memmap:TorchRlMemmap", "peers"),
    "Flashbax Vault": ("flashbax_vault:FlashbaxVault", "peers"),
    "NumPy in RAM": ("numpy_ram:NumpyRam", None),
}


def peer_pythons() -> Iterator[tuple[str, list[str]]]:
    for name, (_, environment) in _CONTENDERS.items():
        if environment is None:
            yield name, [sys.executable]
        elif (folder := CACHE.parent / environment).joinpath("installed").exists():
            only_loopback = ["unshare", "--map-root-user", "--net"] if name == REVERB else []
            yield name, [*only_loopback, str(folder / "bin" / "python")]
        else:
            print(f"{name} is not measured: run `make bench-peers` first", file=sys.stderr)


def run(rounds: int) -> Iterator[Figure]:
    pythons = dict(peer_pythons())
    for workload in WORKLOADS:
        path = path_of(workload)
        with scratch() as folder, ExitStack() as stack:
            workers = {}
            for name, python in pythons.items():
                target = f"benchmarks.contenders.{_CONTENDERS[name][0]}"
                workers[name] = stack.enter_context(closing(Worker(target, path, folder / name, python=python)))
            for worker in workers.values():
                worker.call("empty")  # all have finished starting before any is timed
            ingest = in_turns({name: partial(one.call, "time_ingest") for name, one in workers.items()}, rounds)
            feed = in_turns({name: partial(one.call, "time_feed", EPOCHS) for name, one in workers.items()}, rounds)
            for name, worker in workers.items():
                worker.call("check")
                if "zstd only" not in name:
                    yield Figure(INGEST, name, workload, ingest[name])
                yield Figure(FEED, name, workload, feed[name])
                if stored := worker.call("stored_bytes"):
                    yield Figure("Raw bytes / stored bytes", name, workload, [np.load(path, "r").nbytes / stored])
            for label, call in (("feed", ("time_feed", EPOCHS)), ("ingest", ("time_ingest",))):
                rows = "client, CPU s/GB", "store, CPU s/GB", "share of the cores in use"
                for row, value in zip(rows, workers[OURS].call("profile", *call), strict=True):
                    yield Figure("Where Spillway's time goes", f"{label}: {row}", workload, [value])
        table = "Spillway's speed / the other's"
        for label, rates, other in (
            ("feed", feed, ONE_CORE),
            ("feed", feed, REVERB),
            ("feed", feed, TENSORSTORE),
            ("ingest", ingest, REVERB),
        ):
            if other in rates:
                yield ratio(table, f"{other}, {label}", workload, rates[OURS], rates[other])
