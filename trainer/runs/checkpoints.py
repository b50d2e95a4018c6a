"""Orbax checkpoints. Each is a flat dict of arrays, named by their paths in the state."""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as orbax

from spillway import DamagedError
from trainer.learning.teams import Team

_KEPT = 2  # so that there is another if the last is damaged


class Checkpoints:
    """A team's are all in process 0's folder, since hosts need share no disk. Its processes make each call together."""

    def __init__(self, out: Path, team: Team, *, read_only: bool = False) -> None:
        self._folder, self._team = (out / "checkpoints").resolve(), team
        self._manager: Any = None
        if team.rank == 0:
            self._folder.mkdir(exist_ok=True)
            alone = orbax.options.MultiprocessingOptions(active_processes={0})
            options = orbax.CheckpointManagerOptions(
                max_to_keep=None if read_only else _KEPT,
                create=False,
                cleanup_tmp_directories=not read_only,
                enable_async_checkpointing=False,
                multiprocessing_options=alone,
            )
            handler = orbax.StandardCheckpointHandler(multiprocessing_options=alone)
            self._manager = orbax.CheckpointManager(self._folder, options=options, item_handlers=handler)

    def latest(self) -> int:
        """The iterations done at the last checkpoint, or 0."""
        return int(self._team.all_gather((self._manager and self._manager.latest_step()) or 0)[0])

    def save(self, iterations: int, tree: Any) -> None:
        arrays = {
            _of_process(rank, name): np.asarray(array)
            for name, leaf in _by_path(tree).items()
            for rank, array in enumerate(self._team.all_gather(_plain(leaf)) if leaf.size else ())
        }
        if self._manager:
            self._manager.save(iterations, args=orbax.args.StandardSave(arrays), force=True)

    def restore(self, iterations: int, example: Any) -> Any:
        """The parts of a checkpoint that `example` has."""
        where, team = self._folder / str(iterations), self._team
        try:
            arrays = self._manager and self._manager.restore(iterations, args=orbax.args.StandardRestore())
        except Exception as error:  # Orbax raises a bare Exception for a file that it cannot read
            cause = re.split(r" \[(?:tensorstore_spec|source locations)=", str(error))[0]  # without pages of JSON
            raise DamagedError(f"{where} cannot be read ({cause}); remove it to use the one before") from None

        def restored(name: str, like: Any) -> Any:
            plain = jax.eval_shape(_plain, like) if _is_key(like) else like
            each = np.zeros((team.size, *plain.shape), plain.dtype)
            for rank in range(team.size if self._manager and like.size else 0):
                if (array := arrays.get(_of_process(rank, name))) is None or np.shape(array) != plain.shape:
                    raise DamagedError(f"{where} has no {name} of shape {plain.shape}; has the environment changed?")
                each[rank] = array
            own: Any = (team.broadcast(each) if like.size else each)[team.rank]
            return jax.random.wrap_key_data(own, dtype=like.dtype) if _is_key(like) else own

        return jax.tree.unflatten(jax.tree.structure(example), [restored(*item) for item in _by_path(example).items()])

    def close(self) -> None:
        if self._manager:
            self._manager.close()


def _of_process(rank: int, name: str) -> str:
    return f"process{rank}.{name}" if rank else name


def _by_path(tree: Any) -> dict[str, Any]:
    return {_stored_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _stored_name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".")
    return name.replace("state.learner.hyperparameters.", "state.learner.rates.")  # as in format 1


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
