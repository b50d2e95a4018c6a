"""From JAX 0.11 on, the persistent compilation cache keeps programs that call back to the host."""

import os
import subprocess
import sys

import numpy as np

SCRIPT = """
import sys
import jax, jax.numpy as jnp
from spillway import Store, offload

url, name, first = sys.argv[1:]
with Store(url) as store, offload.Spill(store.dataset(name), pack=True) as spill:

    def act(count, _):
        return count + 1, {"obs": jnp.tile(jnp.arange(400) == count, (2, 1)).astype("float32")}

    def spilling(count):
        _, rollout = spill.scan(act, count, None, 3)
        return spill.scan(lambda _, rows: (None, rows["obs"][0].argmax()), None, rollout)[1]

    print(jax.jit(spilling)(int(first)).tolist())
"""


def test_a_program_that_another_process_compiled_uses_this_ones_dataset(store, name, tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    environment = os.environ | cache | {"JAX_ENABLE_COMPILATION_CACHE": "true", "JAX_LOG_COMPILES": "1"}
    hits = []
    for first in (0, 7):
        command = sys.executable, "-c", SCRIPT, store.url, f"{name}-{first}", str(first)
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        expected = [first, first + 1, first + 2]
        assert result.stdout.strip() == str(expected), result.stderr
        assert store.dataset(f"{name}-{first}").gather(np.arange(0, 6, 2)).data["obs"].argmax(1).tolist() == expected
        hits.append("cache hit for 'jit_spilling'" in result.stderr)
    assert hits == [False, True]
