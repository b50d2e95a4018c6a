"""Flashbax's Vault, in process."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from flashbax.buffers.trajectory_buffer import TrajectoryBufferState
from flashbax.vault import Vault

from benchmarks.contenders import Contender


class FlashbaxVault(Contender):
    """A vault has no shuffled read, so this loads all of it, once for all epochs, and shuffles in RAM."""

    def empty(self) -> None:
        super().empty()
        self._vault = Vault(
            vault_name="feed",
            experience_structure={"obs": self.obs[:1].swapaxes(0, 1)},
            rel_dir=str(self.folder),
            compression={"id": "zstd", "level": -1},
        )

    def add(self, segments: list[np.ndarray]) -> None:
        for segment in segments:
            experience, steps = {"obs": segment.swapaxes(0, 1)}, len(segment)
            state = TrajectoryBufferState(experience=experience, current_index=jnp.array(0), is_full=jnp.array(True))
            self._vault.write(state, source_interval=(0, steps))

    def minibatches(self, epochs: int) -> Iterator[Any]:
        rows = np.asarray(self._vault.read().experience["obs"]).reshape(self.rows.shape)
        for chosen in self.shuffled(epochs):
            yield rows.take(chosen, axis=0)
