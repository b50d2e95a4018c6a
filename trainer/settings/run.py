"""The settings that every algorithm has."""

import os
import re
import secrets
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import tyro

from spillway import InvalidInputError, Retention
from spillway.protocol import check_dataset_name, require_int
from trainer.settings.checks import require_counts, require_numbers
from trainer.settings.conversion import typed
from trainer.settings.saved import settings_to_resume

Family = Literal["classic", "continuous", "minatar", "craftax", "craftax-pixels", "atari"]

_CONTINUOUS = (
    *("Pendulum", "Continuous", "Reacher", "Swimmer", "PointRobot", "BipedalWalker"),
    *("Ant-", "HalfCheetah", "Hopper", "Humanoid", "Pusher", "Walker2d"),
)
# These say where one machine keeps things and how the command was given, not what was run.
_UNRECORDED = ("store", "out", "config", "resume", "cluster", "coordinator", "process_id", "variants")


def _whole_number(words: list[str]) -> int:
    if not (number := float(words[0])).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(number)


# As people type such numbers: 1e7 and 10_000_000 both work.
LargeCount = Annotated[
    int,
    tyro.constructors.PrimitiveConstructorSpec(1, "INT", _whole_number, lambda n: type(n) is int, lambda n: [str(n)]),
]


def store_url(given: str | None) -> str | None:
    return given if given is not None else os.environ.get("SPILLWAY_URL") or None


def family_of(env: str) -> Family:
    if ":" in env:
        return "classic"
    if env.endswith("-MinAtar"):
        return "minatar"
    if env.startswith("Craftax"):
        return "craftax-pixels" if "Pixels" in env else "craftax"
    if "ALE/" in env:
        return "atari"
    return "continuous" if any(part in env for part in _CONTINUOUS) else "classic"


@dataclass(frozen=True)
class RunConfig:
    command: ClassVar[str]
    presets: ClassVar[dict[str, dict[str, Any]]]

    env: str = "Breakout-MinAtar"
    """A gymnax, Craftax or Gymnasium environment, an Atari game such as ALE/Pong-v5, or your own module:factory."""
    preset: Family | None = None
    """The family of tasks whose defaults apply. The default follows from --env, and so do the defaults shown here."""
    config: Path | None = None
    """A TOML file of settings. Flags override it."""
    out: Path | None = None
    """The folder for the summary, metrics and checkpoints. The default is runs/<dataset>."""
    resume: tyro.conf.FlagCreatePairsOff[bool] = False
    """Carry on the run in --out from its last checkpoint, with the settings that it had."""
    checkpoint_seconds: float = 60
    """The time between checkpoints. There is always one at the end."""
    seed: int = 0
    """The same seed gives the same parameters on the CPU."""
    total_steps: LargeCount = 500_000
    """Environment steps for each agent, rounded down to whole iterations."""
    num_envs: int = 4
    """Environments stepped side by side."""
    num_steps: int = 128
    """Steps of each environment in one iteration."""
    mask_actions: bool = False
    """Never take an action that is 0 in the `action_mask` of the observation, or of Gymnasium's info."""

    store: str | None = None
    """The store's URL. The default is SPILLWAY_URL, or else a child process with its data under --out."""
    store_timeout: int = 120
    """Seconds to wait for a store that is down or full before giving up."""
    dataset: str | None = None
    """A name for the new dataset. The default is made from the environment and the time."""
    pack: bool = False
    """Pack observations that are mostly small whole numbers into a few bits each. Results stay the same."""

    network: Literal["mlp", "cnn"] = "mlp"
    """With cnn, observations of three axes go through convolutions first."""
    fast_convolutions: bool = False
    """On the CPU, train a network with convolutions several times faster. Results change by rounding."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """Widths of the dense layers."""
    activation: Literal["tanh", "relu"] = "tanh"
    """Of the dense layers."""
    learning_rate: float = 2.5e-4
    """Adam's step size at the start."""
    anneal: bool = True
    """Lower the learning rate linearly to zero."""
    max_grad_norm: float = 0.5
    """Gradients are scaled down to this global norm."""
    discount: float = 0.99
    """The weight of the next step's return."""
    clip_rewards: bool = False
    """Learn from rewards cut to between -1 and 1. Stored rewards and reported returns stay as they were."""

    @classmethod
    def of(cls, **given: Any) -> Self:
        """The given settings, over those of the run in `out` if `resume` is set, over the defaults of the task."""
        given = typed(cls, given, f"{cls.__name__}.of")
        saved = settings_to_resume(cls, given["out"]) if given.get("resume") and given.get("out") else {}
        return over_preset(cls, saved | given)

    def check(self) -> None:
        require_int("--seed", self.seed, 0, 2**32 - 1)
        require_counts(self, "total_steps", "num_envs", "num_steps", "store_timeout")
        for size in self.hidden_sizes:
            require_int("--hidden-sizes", size, 1)
        require_numbers(self, "learning_rate", "max_grad_norm", "checkpoint_seconds")
        require_numbers(self, "discount", most=1)
        self._check_length()
        if self.dataset is not None:
            check_dataset_name(self.dataset)

    def _check_length(self) -> None:
        if self.total_steps < (steps := self.iteration_steps):
            raise InvalidInputError(f"--total-steps {self.total_steps} is less than one iteration's {steps}")

    @property
    def iteration_steps(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def iterations(self) -> int:
        return self.total_steps // self.iteration_steps

    @property
    def agents(self) -> list[dict[str, float]]:
        """What sets each agent of the run apart."""
        return [{"seed": self.seed}]

    @property
    def retention(self) -> Retention | None:
        """That of the run's dataset, or None if it has none."""
        raise NotImplementedError

    def new_name(self) -> str:
        """For a dataset or a folder that the user has not named."""
        env = re.sub(r"[^A-Za-z0-9_.-]+", "-", self.env)[:64]
        return f"{self.command}-{env}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    def learned(self, reward: Any) -> Any:
        """An array of rewards as the algorithm sees them."""
        return reward.clip(-1, 1) if self.clip_rewards else reward

    def recorded(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in _UNRECORDED}


def over_preset[Config: RunConfig](kind: type[Config], given: dict[str, Any]) -> Config:
    """The given settings over the defaults of their family of tasks."""
    family = given.get("preset") or family_of(given.get("env", kind.env))
    return kind(**kind.presets.get(family, {}) | given)
