"""Rows that 32 bits cannot hold."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.trees import rows_of

_BITS = np.arange(6 * 4 * 200).reshape(6, 4, 200) % 7 == 0
POSITIONS = np.random.default_rng(0).permutation(24).reshape(6, 4)


def _with_a_late_misfit(dtype, value):
    rows = _BITS.astype(dtype)
    rows[4, 1] = value
    return rows


ROWS = {
    "complex": _with_a_late_misfit(np.complex128, complex(1 + 2**-40, np.inf)),
    "count": np.arange(24).reshape(6, 4) - 2**40,
    "float": _with_a_late_misfit(np.float64, 1 + 2**-40),
    "unsigned": _with_a_late_misfit(np.uint64, 2**63 + 1),
}


def replay(carry, x):
    return carry, x


def spilled(spill, **options):
    """The rows at `POSITIONS`, from a program that is run outside the mode, so that no callback can be in it."""

    def program():
        rollout = spill.scan(replay, None, jax.tree.map(jnp.asarray, ROWS))[1]
        return spill.fetch(rows_of(rollout, POSITIONS))

    with jax.enable_x64(True):
        compiled = jax.jit(program, **options).lower().compile()
    with spill:
        return jax.block_until_ready(compiled())
