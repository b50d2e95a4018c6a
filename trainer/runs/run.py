"""Opening a run: its folder, its dataset, and the point that it starts from."""

import fcntl
import json
import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from spillway import ConflictError, Dataset, InvalidInputError, SpillwayError, Store, Writer
from trainer.envs.opening import open_envs
from trainer.learning.agent import Own
from trainer.learning.teams import Team
from trainer.runs.checkpoints import Checkpoints
from trainer.runs.own_store import starting_store
from trainer.settings.run import RunConfig, store_url
from trainer.settings.saved import SETTINGS_FILE, read_saved


def device_name() -> str:
    device = jax.local_devices()[0]
    return "the CPU" if device.platform == "cpu" else device.device_kind


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Whole or not at all, even if the process is killed."""
    unfinished = path.with_suffix(".tmp")
    unfinished.write_text(json.dumps(content, indent=2) + "\n")
    unfinished.replace(path)


def require_the_same_parts(out: Path, own: Own) -> None:
    """A run that went on with another loss or network would give no error, and be another experiment."""
    if (then := read_saved(out).own) != (now := own.names()):
        raise ConflictError(
            f"the run in {out} was given {_parts(then)}, and this is given {_parts(now)}; "
            "call trainer.train with the arguments that it had"
        )


def require_the_same_loss_params(saved: Any, given: Any) -> None:
    """A resumed run goes on with its checkpoint's, so others would be ignored without a word."""
    pairs = zip(jax.tree.leaves(saved), jax.tree.leaves(given), strict=True)
    if not all(np.asarray(then).tobytes() == np.asarray(now).tobytes() for then, now in pairs):
        raise ConflictError("the run was given other loss_params; call trainer.train with the arguments that it had")


def _parts(names: list[str]) -> str:
    return f"its own {', '.join(names)} from Python" if names else "only settings"


class Run:
    """What it opens is closed with `stack`. Without `config.out`, it has no folder and no checkpoints."""

    def __init__(self, config: RunConfig, team: Team, own: Own, stack: ExitStack, *, shows_progress: bool) -> None:
        self.config = replace(config, dataset=config.dataset or config.new_name()) if config.retention else config
        self.team, self.own, self.shows_progress, self._stack = team, own, shows_progress, stack
        self.out = config.out and Path(os.path.expanduser(config.out))
        if self.out and self.out.is_file():
            raise InvalidInputError(f"--out {self.out} is a file; expected a folder")
        self.is_resumed = bool(self.out and config.resume and (self.out / SETTINGS_FILE).exists())
        if self.out and self.is_resumed:
            require_the_same_parts(self.out, own)
        if self.out and not config.resume and any(self.out.glob("checkpoints/*")):
            raise ConflictError(
                f"{self.out} already holds a run; pass --resume to carry it on, or choose another --out"
            )
        self.envs = stack.enter_context(open_envs(config.env, config.num_envs, config.mask_actions, own.envs))
        if team.devices > 1 and not self.envs.restorable:
            raise InvalidInputError(f"--devices needs envs that step on them, and {config.env} steps on the host")

        url = store_url(config.store)
        self._await_store: Callable[[], Store]
        self._dataset: Dataset | None = None
        self._keeps_dataset = bool(self.out or config.dataset)  # or nobody would know its name
        if config.retention and url is not None:  # before the folder is made, so that a wrong URL leaves nothing
            running = stack.enter_context(Store(url, timeout=config.store_timeout))
            self._await_store = lambda: running
        if self.out:
            self._claim(self.out)
        if config.retention and url is None:
            data = self.out and self.out / "store"
            self._await_store = stack.enter_context(starting_store(data, config.store_timeout))
        elif config.retention:
            self._open_dataset()  # now, so that a name that is taken is refused before anything is compiled

        self.checkpoints = stack.enter_context(closing(Checkpoints(self.out, team))) if self.out else None
        self.first_iteration = self.checkpoints.latest() if self.checkpoints else 0
        if self.first_iteration > config.iterations:
            done = self.first_iteration * config.iteration_steps
            raise ConflictError(f"--total-steps {config.total_steps} is less than the {done} that the run has taken")

    @property
    def store(self) -> Store:
        return self._await_store()

    @property
    def dataset(self) -> Dataset | None:
        """This and `store` may wait for the run's own store to start, so ask for them as late as can be."""
        if self.config.retention and self._dataset is None:
            self._open_dataset()
        return self._dataset

    def _claim(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(out, os.O_RDONLY)
        self._stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(f"another process is training in {out}; each needs its own --out") from None

    def _discard(self, dataset: Dataset) -> None:
        with suppress(SpillwayError):  # this must not hide the error, or the result, that the run ended with
            dataset.delete()

    def require_unused(self, name: str) -> None:
        if not self.is_resumed and any(info["name"] == name and info["next_segment"] for info in self.store.datasets()):
            raise ConflictError(
                f"dataset {name!r} already has data, which this run would evict; "
                f"choose another --dataset, or run `spillway-store rm {name}`"
            )

    def _open_dataset(self) -> None:
        """A resume may yet be refused, so it must not lower the retention, which evicts at once."""
        name = self.config.dataset
        assert name
        self.require_unused(name)
        goes_on = self.is_resumed and any(info["name"] == name for info in self.store.datasets())
        self._dataset = self.store.dataset(name) if goes_on else self._declare(name)
        if not self._keeps_dataset:
            self._stack.callback(self._discard, self._dataset)

    def _declare(self, name: str) -> Dataset:
        attrs = {"algorithm": self.config.command, "config": self.config.recorded()}
        return self.store.dataset(name, attrs=attrs, retention=self.config.retention)

    def writer(self) -> Writer:
        """It takes over from any earlier process of this run, whose segments past the checkpoint are dropped."""
        assert self.dataset
        name, first_step = f"trainer-{self.team.rank}", self.first_iteration * self.config.num_steps
        if self.first_iteration and not self.envs.restorable:
            # These envs start new episodes. A gap in the count of steps keeps sequences from joining them to the old.
            for record in self.dataset.segments(writer=name, iteration=self.first_iteration - 1):
                first_step = record["first_step"] + record["steps"]
            self.dataset.writer(name, first_step=first_step, resume=True).close()
            first_step += 1
        writer = self.dataset.writer(name, first_step=first_step, resume=True, pack=self.config.pack)
        self.team.all_gather(True)  # while another process's later iterations remain, retention would evict new ones
        return writer

    def keep_sizes(self, **planned: Any) -> None:
        """They were planned for this device, and a resumed run must have the same on any other."""
        self.config = replace(self.config, **planned)

    def save_settings(self) -> None:
        if self.dataset:
            self._declare(self.dataset.name)
        if self.out:
            saved = {"command": self.config.command, "config": self.config.recorded() | {"store": self.config.store}}
            write_json(self.out / SETTINGS_FILE, saved | ({"own": self.own.names()} if self.own.names() else {}))
