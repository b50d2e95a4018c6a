"""Returns through the store, from the commands that users run."""

import json
import math
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure as Picture

from benchmarks import pendulum
from benchmarks.measure import Figure, scratch
from trainer.runs.picture import draw

_SEEDS = 3
_PENDULUM_EPISODES = 50_000  # a return varies by 75 with the start, so a mean of these by 0.3


class _Task(NamedTuple):
    env: str
    steps: int
    published: float  # PPO's return
    source: str
    seeds: int = _SEEDS
    flags: str = ""
    fresh_episodes: int = 0  # to evaluate on, after training


_PENDULUM = "--num-envs 16 --num-steps 200 --activation relu --entropy-weight 0.01"
_SMALL = (
    _Task("CartPole-v1", 500_000, 490, "CleanRL"),
    _Task("Acrobot-v1", 500_000, -86, "CleanRL"),
    _Task("Pendulum-v1", 1_000_000, -130, "gymnax-blines", flags=_PENDULUM, fresh_episodes=_PENDULUM_EPISODES),
    _Task("Breakout-MinAtar", 10_000_000, 28, "gymnax-blines", flags="--pack"),
)
_SMALL_CRAFTAX = "--pack --num-envs 256 --num-steps 16 --hidden-sizes 256 256 --learning-rate 5e-4"
_LARGE = (
    _Task("Asterix-MinAtar", 10_000_000, 15, "gymnax-blines", flags="--pack --gae-lambda 0.8 --normalize-rewards"),
    _Task("Freeway-MinAtar", 10_000_000, 58, "gymnax-blines", seeds=1, flags="--pack"),
    _Task("SpaceInvaders-MinAtar", 10_000_000, 131, "gymnax-blines", seeds=1, flags="--pack"),
    _Task("Craftax-Classic-Symbolic-v1", 3_000_000, 4.2, "Crafter, 1M steps", seeds=1, flags=_SMALL_CRAFTAX),
    _Task("Hopper-v4", 1_000_000, 2383, "CleanRL", seeds=1),
)


def _output_of(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "trainer.cli", *map(str, arguments)], text=True)


def _trained(out: Path, *arguments: object) -> dict[str, Any]:
    _output_of(*arguments, "--out", out)
    return json.loads((out / "summary.json").read_text())


def _evaluated(out: Path, *arguments: object) -> list[float]:
    return [agent["mean_return"] for agent in json.loads(_output_of("eval", out, "--json", *arguments))["agents"]]


def _curves(tasks: Sequence[_Task], picture_path: Path) -> Iterator[Figure]:
    """A sample is one seed's."""
    columns = math.ceil(len(tasks) / 2)
    picture = Picture(figsize=(4.5 * columns, 6.5), layout="constrained")
    with scratch() as folder:
        for position, (env, steps, published, source, seeds, flags, fresh_episodes) in enumerate(tasks, 1):
            arguments = "--env", env, "--total-steps", steps, "--num-seeds", seeds, *flags.split()
            yield Figure("PPO", env, "return", _trained(folder / env, "ppo", *arguments)["final_returns"])
            if fresh_episodes:
                yield Figure("PPO", env, "return in evaluation", _evaluated(folder / env, "--episodes", fresh_episodes))
            axes = picture.add_subplot(2, columns, position)
            draw(axes, folder / env, env, [{"seed": seed} for seed in range(seeds)])
            axes.legend(handles=[axes.axhline(published, color="0.3", linestyle="--", label=source)], loc="lower right")
            axes.set_ylabel("return")
            picture_path.parent.mkdir(parents=True, exist_ok=True)
            picture.savefig(picture_path, dpi=100)


def large(picture_path: Path) -> Iterator[Figure]:
    return _curves(_LARGE, picture_path)


def run(picture_path: Path) -> Iterator[Figure]:
    yield from _curves(_SMALL, picture_path)
    for column, returns in zip(("played", "predicted"), pendulum.best_returns(_PENDULUM_EPISODES), strict=True):
        yield Figure("The best return", "Pendulum-v1", column, [float(returns.mean())])
    with scratch() as folder:
        for policy, flags in {"MLP": [], "GRU": ["--recurrent"]}.items():
            task = "--env", "MemoryChain-bsuite", "--total-steps", 100_000, "--num-seeds", _SEEDS
            summary = _trained(folder / policy, "ppo", *task, *flags)
            yield Figure("PPO on MemoryChain-bsuite", policy, "return", summary["final_returns"])

        for sampling, exponent in {"uniform": 0, "prioritised": 0.6}.items():
            scores = []
            for seed in range(_SEEDS):
                _trained(out := folder / f"{sampling}-{seed}", "dqn", "--seed", seed, "--priority-exponent", exponent)
                scores += _evaluated(out)
            yield Figure("DQN on CartPole-v1", sampling, "return in evaluation", scores)
