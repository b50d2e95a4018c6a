"""The main job's programs compiled for an H100, and the buffers that XLA assigns them. Nothing is run or measured."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from benchmarks.gpu import CRAFTAX, REHEARSAL
from benchmarks.measure import Figure, Worker
from benchmarks.memory import longer

_STORES = "store, packed", "store"
_CASES = *_STORES, "host, packed", "host", "device, packed", "device"


def run(_rounds: int, *, rehearse: bool = False) -> Iterator[Figure]:
    settings = REHEARSAL if rehearse else CRAFTAX
    python = "env", "JAX_PLATFORMS=cpu", sys.executable
    with closing(Worker("benchmarks.compiled_programs:Compiler", settings["env"], python=python)) as compiler:
        for times, cases in ((1, _CASES), (4, _STORES), (16, _STORES)):
            for case in cases:
                sizes = compiler.call("sizes", case, json.dumps(longer(settings, times)))
                yield from _figures(case, times, sizes)


def _figures(case: str, times: int, sizes: dict[str, Any]) -> Iterator[Figure]:
    if case in _STORES:
        table = "Compiled for an H100: peak for observations and scratch, GB"
        yield Figure(table, case, f"{times}x as long", [sizes["observations"] / 1e9])
    if times > 1:
        return
    columns = {"compiled": sizes["peak"] / 1e9, "planned": sizes["planned"] / 1e9}
    for column, value in (columns | {"planned / compiled": sizes["planned"] / sizes["peak"]}).items():
        yield Figure("Compiled for an H100: device memory, GB", case, column, [value])
    for program, (scratch, observations) in sizes["programs"].items():
        if observations:
            yield Figure(
                "Compiled for an H100: scratch / the observations in a call", program, case, [scratch / observations]
            )
