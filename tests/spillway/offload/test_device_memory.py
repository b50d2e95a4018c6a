"""Nothing large piles up on the device, or waits for Python's cycle collector, which is off in these tests."""

import gc
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spillway import SpillwayError, Store, offload
from spillway.client import encoding
from spillway.client.codecs import cpu
from tests.support.groups import limit_groups
from tests.support.rest import eventually
from tests.support.slow_learner import most_steps_waiting

STEPS, ENVS, WIDTH = 2, 16, 4099


@pytest.fixture(autouse=True)
def without_the_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def alive():
    whole_rows = (array for array in jax.live_arrays() if array.ndim == 3 and array.shape[-1] == WIDTH)
    return sum(array.sharding.memory_kind == "device" for array in whole_rows)


def camera(step, _):
    return step + 1, {"image": jnp.full((ENVS, WIDTH), step % 2, jnp.float32), "step": jnp.full(ENVS, step)}


@pytest.mark.parametrize(
    ("storage", "pack"), [*((one, pack) for one in ("store", "host") for pack in (False, True)), ("device", True)]
)
def test_at_most_three_segments_are_alive_even_if_encoding_is_slow(dataset, monkeypatch, storage, pack):
    counts, as_bytes = [], cpu.as_bytes

    def slowly(*given):
        time.sleep(0.002)
        counts.append(alive())
        return as_bytes(*given)

    def counting(step, x):
        jax.debug.callback(lambda: counts.append(alive()))
        return camera(step, x)

    for module in (cpu, encoding):
        monkeypatch.setattr(module, "as_bytes", slowly)
    place = dataset if storage == "store" else storage
    _, rollout = offload.scan(
        counting, 0, length=40 * STEPS, storage=place, keep="step", pack=pack, segment_steps=STEPS
    )
    assert next(rollout.minibatches([[ENVS * 79]]))["image"].min() == 1
    assert 1 <= max(counts) <= 3
    eventually(lambda: not alive(), 5)


@pytest.mark.parametrize("storage", ["store", "host"])
@pytest.mark.parametrize("pack", [False, True])
def test_a_loop_in_python_does_not_run_ahead_of_the_device(dataset, monkeypatch, storage, pack):
    limit_groups(monkeypatch, 1)
    _, rollout = offload.scan(camera, 0, length=12, storage=dataset if storage == "store" else storage, pack=pack)
    assert most_steps_waiting(rollout.minibatches(np.arange(12 * ENVS).reshape(12, ENVS)), "image") <= 1


@pytest.mark.parametrize("route", ["/segments", "/gather"])
def test_a_failure_keeps_no_array(proxy, name, route):
    def train(dataset):
        carry, rollout = offload.scan(camera, 0, length=8 * STEPS, storage=dataset, segment_steps=STEPS)
        rollout.scan(lambda carry, _: (carry, None), jnp.zeros((1, 1, WIDTH)) + carry, np.arange(64).reshape(4, 16))

    with Store(proxy.url, timeout=0.3) as store:
        proxy.fault = lambda method, path: "busy" if route in path else None
        with pytest.raises(SpillwayError) as failure:
            train(store.dataset(name))
        del failure
        eventually(lambda: not alive(), 5)


@pytest.mark.parametrize("fault", ["busy", "drop reply"])
def test_a_retry_keeps_no_body(proxy, name, monkeypatch, fault):
    bodies, compress = [], cpu.compress

    def noting(rows):
        frames = compress(rows)
        bodies.append(weakref.ref(frames.data))
        return frames

    monkeypatch.setattr(cpu, "compress", noting)
    faults = iter([fault])
    proxy.fault = lambda method, path: next(faults, None) if method == "POST" else None
    with Store(proxy.url) as store, store.dataset(name).writer() as writer:
        writer.add(np.random.default_rng(0).random((STEPS, ENVS, WIDTH)))
        writer.flush()
        assert (len(bodies), next(faults, None)) == (1, None)
        eventually(lambda: bodies[0]() is None, 5)
