"""A run's metrics, as JSON Lines and for TensorBoard."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.deferring import deferring

# tensorboardX would load PyTorch for type annotations, and Google's client for folders in its cloud. Both are slow.
with deferring("torch", Tensor=np.ndarray), deferring("google.cloud.storage"):
    from tensorboardX import SummaryWriter

METRICS_FILE = "metrics.jsonl"
_MOST_TENSORBOARD_GROUPS = 32


def known_mean(values: Any) -> float | None:
    """JSON has no NaN, which stands for "not yet" here."""
    values = np.asarray(values, float)
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if finite.size else None


def known_means(values: Any, agents: int) -> np.ndarray:
    """Each agent's mean over its finite values, or NaN."""
    return np.ma.masked_invalid(np.asarray(values, float).reshape(agents, -1)).mean(1).filled(np.nan)


def groups_of(agents: Sequence[dict[str, float]]) -> dict[str, list[int]]:
    """The agents that differ only in their seeds, under a label of what they share."""
    groups = defaultdict(list)
    for index, agent in enumerate(agents):
        groups[" ".join(f"{name}={value:g}" for name, value in agent.items() if name != "seed")].append(index)
    return groups


def read_records(out: Path) -> list[dict[str, Any]]:
    """Without a last line that a kill cut short."""
    return [json.loads(line) for line in (out / METRICS_FILE).read_text().split("\n")[:-1]]


class MetricsLog:
    def __init__(self, out: Path, agents: Sequence[dict[str, float]], resumed_step: int) -> None:
        """Whatever an earlier process logged after `resumed_step` is about to be done again, and goes."""
        path, groups = out / METRICS_FILE, groups_of(agents)
        self._groups = groups if 1 < len(groups) <= _MOST_TENSORBOARD_GROUPS else {}
        self._file = path.open("a")
        kept = sum(record["step"] <= resumed_step for record in read_records(out))
        self._file.truncate(sum(map(len, path.read_bytes().splitlines(keepends=True)[:kept])))
        self._board = SummaryWriter(str(out / "tensorboard"), purge_step=resumed_step + 1, flush_secs=10)

    def write(
        self, iteration: int, step: int, returns: np.ndarray, losses: dict[str, np.ndarray], costs: dict[str, Any]
    ) -> None:
        """The returns and the losses are `[agents]`."""
        record: dict[str, Any] = {"iteration": iteration, "step": step, "return": known_mean(returns)}
        record["returns"] = [known_mean(one) for one in returns]
        record |= {name: known_mean(values) for name, values in losses.items()} | costs
        print(json.dumps(record), file=self._file, flush=True)
        scalars = {name: value for name, value in record.items() if name not in ("step", "iteration", "returns")}
        for label, members in self._groups.items():
            name = label.replace("=", "_").replace(" ", "/")
            scalars[f"returns/{name}"] = known_mean([record["returns"][member] for member in members])
        for name, value in scalars.items():
            if value is not None and math.isfinite(value):
                self._board.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._file.close()
        self._board.close()
