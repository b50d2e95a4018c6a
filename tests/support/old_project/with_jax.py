"""Runs with spillway-core[server], beside the releases of JAX and NumPy that its arguments name."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from spillway import Store, offload


def step(key, _):
    key, used = jax.random.split(key)
    obs = jax.random.bernoulli(used, 0.1, (8, 400)).astype(jnp.float32)
    return key, {"obs": obs, "reward": obs.sum(axis=1).astype(jnp.bfloat16), "key": jax.random.split(used, 8)}


def update(total, minibatch):
    return total + minibatch["reward"].sum() + jax.random.bits(minibatch["key"][0]) % 7, minibatch["obs"]


assert jax.__version__ == sys.argv[1]
assert np.__version__.startswith(sys.argv[2])
key, positions = jax.random.key(0), np.random.default_rng(0).permutation(128).reshape(4, 32)
steps = jax.lax.scan(step, key, length=16)[1]
expected = jax.lax.scan(update, jnp.float32(0), jax.tree.map(lambda y: y.reshape(128, *y.shape[2:])[positions], steps))
with Store() as store:
    for pack in (False, True):
        dataset = store.dataset(f"run-{pack}")
        for storage in (dataset, "host", "device"):
            _, rollout = offload.scan(step, key, length=16, storage=storage, keep="reward", pack=pack, segment_steps=4)
            total, obs = rollout.scan(update, jnp.float32(0), positions)
            assert total == expected[0]
            assert (obs == expected[1]).all()
        with dataset.writer() as writer:
            rows = writer.add(steps).rows()
        assert (dataset.gather(rows[0], device="cpu").data["obs"] == steps["obs"][0]).all()

planned = offload.plan(step, key, length=16, pack=True, loss=lambda rows: jax.jit(jnp.dot)(rows["obs"], jnp.ones(400)))
assert planned.packed_bytes < planned.rollout_bytes


def train(scan, key):
    def iteration(total, key):
        steps = scan(step, key, None, 16)[1]
        return scan(update, total, jax.tree.map(lambda y: y.reshape(128, *y.shape[2:])[positions], steps))

    return jax.lax.scan(iteration, jnp.float32(0), jax.random.split(key, 3))[1]


keys = jax.random.split(key, 2)
with Store() as store:
    for storage in (store.dataset("spilled"), "host", "device"):
        spill = offload.Spill(storage, pack=True, segment_steps=4)
        ours, theirs = (jax.jit(jax.vmap(partial(train, scan)))(keys) for scan in (spill.scan, jax.lax.scan))
        assert (ours == theirs).all()

jax.config.update("jax_enable_x64", True)
spill, precise = offload.Spill("host"), 1 + np.arange(24).reshape(2, 3, 4) * 2.0**-40
fetched = jax.jit(lambda xs: spill.fetch(spill.scan(lambda _, x: (None, {"obs": x}), None, xs)[1]))(precise)
assert (np.asarray(fetched["obs"]) == precise).all()
