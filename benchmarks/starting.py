"""How long a tiny run takes from launch to exit, with an empty compilation cache and again with a full one."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import Figure, ratio, scratch, seconds

_TABLE = "Two iterations of PPO through its own store, s"
_STEPS = {"Breakout-MinAtar": 16384, "Gymnasium/CartPole-v1": 4096}


def _run(env: str, cache: Path, out: Path) -> None:
    flags = "--env", env, "--total-steps", str(_STEPS[env]), "--out", str(out)
    command = [sys.executable, "-m", "trainer.cli", "ppo", *flags]
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    subprocess.run(command, env=inherited | {"XDG_CACHE_HOME": str(cache)}, check=True, capture_output=True)


def run(rounds: int) -> Iterator[Figure]:
    for env in _STEPS:
        first, repeated = [], []
        for _ in range(rounds):
            with scratch() as folder:
                first.append(seconds(partial(_run, env, folder / "cache", folder / "first")))
                repeated.append(seconds(partial(_run, env, folder / "cache", folder / "repeated")))
        yield Figure(_TABLE, env, "first", first)
        yield Figure(_TABLE, env, "repeated", repeated)
        yield ratio(_TABLE, env, "repeated / first", repeated, first)
