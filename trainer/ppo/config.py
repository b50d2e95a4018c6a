"""PPO's settings: defaults, flags and help in one place. Nothing here imports JAX, so mistakes are reported at once."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from store_server.protocol.errors import InvalidInputError, require_int
from store_server.protocol.schema import check_dataset_name


@dataclass(frozen=True)
class PpoConfig:
    """Train PPO on a gymnax environment."""

    env: str = "Breakout-MinAtar"
    """A gymnax environment."""
    seed: int = 0
    """The same seed gives the same parameters on the CPU, whatever the storage."""
    total_steps: int = 3_000_000
    """Environment steps, rounded down to whole iterations."""
    num_envs: int = 64
    """Environments stepped side by side."""
    num_steps: int = 128
    """Steps of each environment in one iteration's rollout."""

    storage: Literal["store", "host", "device"] = "store"
    """Where observations wait between the rollout and the update."""
    store: str | None = None
    """The store's URL. The default is SPILLWAY_URL, or else a child process with its data under --out."""
    store_timeout: int = 120
    """Seconds to wait for a store that is down or full before giving up."""
    dataset: str | None = None
    """A name for the new dataset. The default is made from the environment and the time."""
    retain: int | Literal["all"] = 2
    """How many of the latest iterations the store keeps."""
    segment_steps: int | None = None
    """Steps that are on the device at a time. The default is at most 256 MiB of them."""
    out: Path | None = None
    """The folder for summary.json. The default is runs/<dataset>."""

    epochs: int = 4
    """Passes over each rollout."""
    num_minibatches: int = 8
    """Gradient steps in an epoch."""
    micro_batch_size: int | None = None
    """Rows that are on the device at a time; gradients add up to a minibatch's. The default is at most 512 MiB."""
    learning_rate: float = 5e-3
    """Adam's step size at the start."""
    anneal: bool = True
    """Lower the learning rate linearly to zero."""
    discount: float = 0.99
    """The weight of the next step's return."""
    gae_lambda: float = 0.95
    """From 0, one-step advantages, to 1, whole returns."""
    clip: float = 0.2
    """How far the probability ratio may leave 1 before the objective is flat."""
    entropy_weight: float = 0.01
    """The weight of the entropy bonus."""
    value_weight: float = 0.5
    """The weight of the value loss."""
    max_grad_norm: float = 0.5
    """Gradients are scaled down to this global norm."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """Layer widths of the policy network, and of the value network."""

    def __post_init__(self) -> None:
        require_int("--seed", self.seed, 0, 2**32 - 1)
        counts = ("total_steps", "num_envs", "num_steps", "retain", "segment_steps", "epochs", "num_minibatches")
        for name in (*counts, "micro_batch_size", "store_timeout"):
            if getattr(self, name) not in (None, "all"):
                require_int(_flag(name), getattr(self, name), 1)
        for size in self.hidden_sizes:
            require_int("--hidden-sizes", size, 1)
        for name in ("learning_rate", "clip", "entropy_weight", "value_weight", "max_grad_norm"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InvalidInputError(f"{_flag(name)} must be a number of at least 0, not {getattr(self, name)}")
        for name in ("discount", "gae_lambda"):
            if not 0 <= getattr(self, name) <= 1:
                raise InvalidInputError(f"{_flag(name)} must be from 0 to 1, not {getattr(self, name)}")

        rollout = f"the rollout's {self.rollout_rows} rows ({self.num_envs} envs x {self.num_steps} steps)"
        if self.total_steps < self.rollout_rows:
            raise InvalidInputError(f"--total-steps {self.total_steps} is less than {rollout}")
        if self.rollout_rows >= 2**31:
            raise InvalidInputError(f"{rollout} are more than 32-bit positions can count")
        _require_divisor("--num-minibatches", self.num_minibatches, self.rollout_rows, rollout)
        if self.micro_batch_size is not None:
            minibatch = f"a minibatch's {self.minibatch_size} rows"
            _require_divisor("--micro-batch-size", self.micro_batch_size, self.minibatch_size, minibatch)
        if self.storage != "store" and (self.store is not None or self.dataset is not None):
            raise InvalidInputError(f"--store and --dataset have no use with --storage {self.storage}")
        if self.dataset is not None:
            check_dataset_name(self.dataset)

    @property
    def rollout_rows(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def minibatch_size(self) -> int:
        return self.rollout_rows // self.num_minibatches

    @property
    def iterations(self) -> int:
        return self.total_steps // self.rollout_rows


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _require_divisor(flag: str, value: int, number: int, what: str) -> None:
    if number % value:
        small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
        divisors = {*small, *(number // divisor for divisor in small)}
        nearest = sorted(sorted(divisors, key=lambda divisor: abs(divisor - value))[:2])
        raise InvalidInputError(f"{flag} {value} does not divide {what}; try {' or '.join(map(str, nearest))}")
