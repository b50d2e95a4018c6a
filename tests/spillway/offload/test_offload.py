import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from spillway import GoneError, InvalidInputError, Retention, SpillwayError, Store, UnavailableError, offload
from spillway.client import codecs
from spillway.client.codecs.gpu import GpuCodec
from tests.support import emulated_nvcomp
from tests.support.emulated_nvcomp import EmulatedNvcomp
from tests.support.groups import limit_groups
from tests.support.rest import eventually
from tests.support.scripts import assert_succeeds
from tests.support.trees import assert_identical, rows_of

STEPS, ENVS = 10, 3
XS = jnp.arange(STEPS)
POSITIONS = np.random.default_rng(0).permutation(2 * STEPS * ENVS).reshape(12, 5) % (STEPS * ENVS)


class Output(NamedTuple):
    obs: Any
    reward: Any
    info: Any


def step(key, x):
    key, noise_key = jax.random.split(key)
    noise = jax.random.randint(noise_key, (ENVS, 128), 0, 9)
    obs = {"grid": noise, "brain": noise.astype(jnp.bfloat16), "keys": jax.random.split(key, ENVS)}
    return key, Output(obs, noise[:, 0] + x, {"done": noise[:, 1] > 4, "unused": None})


def update(total, inputs):
    minibatch, weight = inputs
    return total * 3 + weight * minibatch.obs["grid"].sum() + minibatch.reward[0], minibatch


def reference(key, xs, positions):
    carry, ys = jax.lax.scan(step, key, xs)
    return carry, ys, jax.lax.scan(update, jnp.int32(0), (rows_of(ys, positions), jnp.arange(len(positions))))


@pytest.fixture(params=["device", "host", "store"])
def storage(request, monkeypatch):
    limit_groups(monkeypatch, 20_000)  # several groups of several minibatches
    return request.getfixturevalue("dataset") if request.param == "store" else request.param


@pytest.mark.parametrize("segment_steps", [None, 4])
def test_it_gives_what_lax_scan_and_indexing_give(storage, segment_steps):
    expected_carry, ys, expected_updates = reference(jax.random.key(0), XS, POSITIONS)
    carry, rollout = offload.scan(
        step, jax.random.key(0), XS, storage=storage, keep=["reward", "info"], segment_steps=segment_steps
    )
    assert_identical(carry, expected_carry)
    assert_identical(rollout.kept, ys._replace(obs=dict.fromkeys(ys.obs)))
    assert_identical(rollout.scan(update, jnp.int32(0), POSITIONS, jnp.arange(12)), expected_updates)
    assert rollout.rows_fetched == (0 if storage == "device" else POSITIONS.size)
    assert_identical(list(rollout.minibatches(POSITIONS)), [rows_of(ys, row) for row in POSITIONS])


def test_a_population_gives_what_vmap_gives(storage):
    keys, xs, positions = (
        jax.random.split(jax.random.key(0)),
        jnp.stack([XS, -XS]),
        np.stack([POSITIONS, POSITIONS[::-1]]),
    )
    expected_carry, ys, expected_updates = jax.vmap(reference)(keys, xs, positions)
    carry, rollout = offload.scan(step, keys, xs, storage=storage, keep="reward", segment_steps=5, population=2)
    assert_identical((carry, rollout.kept.reward), (expected_carry, ys.reward))
    weights = jnp.tile(jnp.arange(12), (2, 1))
    assert_identical(rollout.scan(update, jnp.zeros(2, jnp.int32), positions, weights), expected_updates)
    assert_identical(list(rollout.minibatches(positions))[7], jax.tree.map(lambda y: y[:, 7], expected_updates[1]))
    if not isinstance(storage, str):
        second_agent = next(storage.minibatches(100, envs=range(ENVS, 2 * ENVS)))
        np.testing.assert_array_equal(second_agent.data.reward[np.argsort(second_agent.rows)], ys.reward[1].ravel())


def test_keeping_everything_fetches_nothing(storage):
    _, rollout = offload.scan(step, jax.random.key(0), XS, storage=storage, keep=Output._fields)
    _, minibatches = rollout.scan(lambda carry, minibatch: (carry, minibatch), None, POSITIONS)
    assert_identical(minibatches, reference(jax.random.key(0), XS, POSITIONS)[2][1])
    assert rollout.rows_fetched == 0


def test_fields_for_the_record_are_stored_but_not_fetched(storage):
    _, rollout = offload.scan(step, jax.random.key(0), XS, storage=storage, record_only="obs.brain")
    ys = reference(jax.random.key(0), XS, POSITIONS)[1]
    expected = rows_of(ys._replace(obs=ys.obs | {"brain": None}), POSITIONS[0])
    assert_identical(next(rollout.minibatches(POSITIONS)), expected)
    if not isinstance(storage, str):
        assert_identical(storage.gather(POSITIONS[0]).data.obs["brain"], rows_of(ys, POSITIONS[0]).obs["brain"])


def test_waits_for_uploads_and_for_fetches_are_counted_apart(proxy, name):
    delays = {"/segments": 0.5, "/gather": 0}
    proxy.fault = lambda method, path: time.sleep(sum(delay for route, delay in delays.items() if route in path))
    with Store(proxy.url) as store, store.dataset(name).writer("mine") as writer:
        for _ in range(2):  # the first compiles while its segment is on the way
            _, rollout = offload.scan(step, jax.random.key(0), XS, storage=writer)
            next(rollout.minibatches(POSITIONS))
        uploading, fetching = rollout.upload_wait_seconds, rollout.fetch_wait_seconds
        delays["/gather"] = 0.5
        next(rollout.minibatches(POSITIONS))
        assert (uploading > 0.1, rollout.fetch_wait_seconds - fetching > 0.4) == (True, True)
        assert [(one["writer"], one["iteration"]) for one in store.dataset(name).segments()] == [
            ("mine", 0),
            ("mine", 1),
        ]


def test_it_runs_on_the_gpu_codecs_code(dataset, monkeypatch):
    nvcomp, device = EmulatedNvcomp(), jax.devices("cpu")[0]
    monkeypatch.setitem(codecs._codecs, device, GpuCodec(device, nvcomp))
    with jax.default_device(device):
        _, rollout = offload.scan(step, jax.random.key(0), np.arange(STEPS), storage=dataset, segment_steps=5)
        result = rollout.scan(update, jnp.int32(0), POSITIONS, jnp.arange(12))
    assert_identical(result, reference(jax.random.key(0), XS, POSITIONS)[2])
    assert nvcomp.batch_sizes == [15] * 4 + [60] * 2


@pytest.mark.parametrize("read", ["scan", "minibatches"])
def test_what_nvcomp_could_not_decode_never_reaches_the_caller(dataset, monkeypatch, read):
    nvcomp, device = EmulatedNvcomp(), jax.devices("cpu")[0]
    with jax.default_device(device):
        _, rollout = offload.scan(step, jax.random.key(0), np.arange(STEPS), storage=dataset)
        rollout._away.finish()
        monkeypatch.setitem(codecs._codecs, device, GpuCodec(device, nvcomp))
        monkeypatch.setattr(emulated_nvcomp.zstandard, "decompress", lambda frame: b"short")
        reads = {
            "scan": lambda: rollout.scan(update, jnp.int32(0), POSITIONS, jnp.arange(12)),
            "minibatches": lambda: next(rollout.minibatches(POSITIONS)),
        }
        with pytest.raises(SpillwayError, match="could not decode"):
            reads[read]()


def test_dropped_fields_go_nowhere_and_need_no_env_axis(storage):
    def chatty(key, x):
        key, y = step(key, x)
        return key, y._replace(info=y.info | {"step": x})

    _, rollout = offload.scan(
        chatty, jax.random.key(0), XS, storage=storage, keep="info", drop=["info.step", "obs.keys"]
    )
    ys = reference(jax.random.key(0), XS, POSITIONS)[1]
    ys = ys._replace(obs=ys.obs | {"keys": None}, info=ys.info | {"step": None})
    assert_identical(rollout.kept.info, ys.info)
    assert_identical(next(rollout.minibatches(POSITIONS)), rows_of(ys, POSITIONS[0]))
    if not isinstance(storage, str):
        assert [one["name"] for one in storage.info()["fields"]] == ["obs.brain", "obs.grid", "reward", "info.done"]


def test_keeping_a_copy_of_the_observations_is_warned_of_once(dataset, caplog):
    def with_final(key, x):
        key, y = step(key, x)
        return key, {"obs": y.obs["grid"], "reward": y.reward, "info": {"final": y.obs["grid"], "done": y.info["done"]}}

    for drop, warnings in (("info.final", 0), ((), 1), ((), 1)):
        dataset.delete()
        offload.scan(with_final, jax.random.key(0), XS, storage=dataset, keep=["reward", "info"], drop=drop)
        assert len(caplog.records) == warnings
    assert "'info.final'" in caplog.text
    assert "drop=" in caplog.text


def test_functions_defined_in_the_loop_are_warned_of_once_each(caplog):
    def steady(scale, carry, _):
        return carry, jnp.full(ENVS, scale)

    twins = [lambda carry, _: (carry, jnp.ones(ENVS)) for _ in range(2)]  # one code, but neither is ever new again
    for scale in range(5):
        offload.scan(twins[scale % 2], None, length=STEPS, storage="host")

        def fresh(carry, minibatch):
            return carry, None

        offload.scan(Partial(steady, scale), None, length=STEPS, storage="host")[1].scan(fresh, None, POSITIONS)
        offload.scan(lambda carry, _: (carry, jnp.zeros(ENVS)), None, length=STEPS, storage="host")
    assert [record.getMessage().split(" (")[0] for record in caplog.records] == [
        "rollout.scan compiles fresh",
        "offload.scan compiles <lambda>",
    ]


def test_the_dataset_is_a_whole_record_of_successive_rollouts(store, name):
    store.dataset(name, retention=Retention(iterations=2), max_steps=3, max_envs=8)
    rollouts = [
        offload.scan(step, jax.random.key(seed), XS, storage=store.dataset(name), keep="reward", segment_steps=5)[1]
        for seed in range(3)
    ]
    ys = reference(jax.random.key(2), XS, POSITIONS)[1]
    assert_identical(next(rollouts[2].minibatches(POSITIONS)), rows_of(ys, POSITIONS[0]))
    records = store.dataset(name).segments()
    assert [(one["iteration"], one["first_step"]) for one in records[3:6]] == [(1, 18), (2, 20), (2, 23)]
    assert len({one["writer"] for one in records}) == 1
    assert_identical(store.dataset(name).gather([records[4]["first_row"]]).data, rows_of(ys, np.array([0])))
    with pytest.raises(GoneError):
        next(rollouts[0].minibatches(POSITIONS))


def test_a_new_writer_or_another_thread_starts_a_new_trajectory(dataset):
    def roll(storage):
        next(offload.scan(step, jax.random.key(0), XS, storage=storage)[1].minibatches(POSITIONS))

    roll(dataset), roll(dataset)
    with dataset.writer() as writer:
        roll(writer)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(roll, dataset).result()
    assert [(one["iteration"], one["first_step"]) for one in dataset.segments()] == [(0, 0), (1, 10), (2, 0), (3, 0)]
    (sequences,) = dataset.minibatches(100, length=2 * STEPS, fields="reward")
    assert (len(sequences.rows), sequences.rows.max()) == (ENVS, 2 * STEPS * ENVS - 1)


def test_iterations_count_on_from_those_in_the_dataset(server, name):
    for iteration in (4, None):
        with Store(server.url) as store:
            offload.scan(step, jax.random.key(0), XS, storage=store.dataset(name), iteration=iteration)
    with Store(server.url) as store:
        assert [one["iteration"] for one in store.dataset(name).segments()] == [4, 5]


def test_offloaded_leaves_do_not_stay_on_the_device(dataset):
    def large(count, _):
        return count + 1, jnp.full((4, 25_001), count)

    _, rollout = offload.scan(large, jnp.int32(0), length=64, storage=dataset, segment_steps=2)
    assert next(rollout.minibatches([[255]]))[0, 0] == 63
    eventually(lambda: not [array for array in jax.live_arrays() if array.shape[1:] == (4, 25_001)])


def test_rows_of_a_store_that_lost_its_data_are_an_error(dataset, rest):
    _, rollout = offload.scan(step, jax.random.key(0), XS, storage=dataset)
    next(rollout.minibatches(POSITIONS))
    rest.request("DELETE")
    with pytest.raises(GoneError, match="deleted or lost"):
        next(offload.scan(step, jax.random.key(1), XS, storage=dataset)[1].minibatches(POSITIONS))
    _, newer = offload.scan(step, jax.random.key(1), XS, storage=dataset)
    next(newer.minibatches(POSITIONS))  # the same row ids, in a new dataset
    with pytest.raises(GoneError, match="deleted or lost"):
        next(rollout.minibatches(POSITIONS))


def test_later_iterations_are_not_traced_again(storage):
    traces = []

    def scaled(scale, carry, _):
        traces.append("step")
        return carry, jnp.full(ENVS, scale)

    def total(carry, minibatch):
        traces.append("update")
        return carry, minibatch.sum()

    counts = []
    for scale in (1.0, 2.0, 3.0):
        _, rollout = offload.scan(Partial(scaled, scale), None, length=STEPS, storage=storage)
        assert rollout.scan(total, None, POSITIONS)[1].tolist() == [5 * scale] * 12
        counts.append(len(traces))
    assert counts[0] == counts[2]


def test_one_function_is_described_anew_for_other_shapes_and_modes():
    def echo(carry, _):
        return carry, {"carry": carry, "zero": jnp.zeros(len(carry))}

    for envs, is_x64 in ((3, False), (5, False), (5, True), (3, False)):
        with jax.enable_x64(is_x64):
            _, rollout = offload.scan(echo, np.arange(envs, dtype=np.int32), length=2, storage="host")
            last = next(rollout.minibatches([[2 * envs - 1]]))
            assert (last["carry"].tolist(), last["zero"].dtype.itemsize) == ([envs - 1], 8 if is_x64 else 4)
            with pytest.raises(InvalidInputError, match=f"expected 0 to {2 * envs - 1}"):
                rollout.minibatches([[2 * envs]])


@pytest.mark.parametrize(("minibatches", "requests"), [(4, 1), (8, 2)])
def test_a_learner_on_the_cpu_gets_groups_of_64_mib(proxy, name, minibatches, requests):
    def images(count, _):
        return count + 1, jnp.full((4, 2**20), count, jnp.uint8)

    paths, positions = [], np.arange(16 * minibatches).reshape(minibatches, 16) % 12  # 16 MiB a minibatch
    proxy.fault = lambda method, path: paths.append(path)
    with Store(proxy.url) as store, jax.default_device(jax.devices("cpu")[0]):
        _, rollout = offload.scan(images, jnp.uint8(0), length=3, storage=store.dataset(name))
        _, steps = rollout.scan(lambda carry, minibatch: (carry, minibatch[:, -1]), None, positions)
    np.testing.assert_array_equal(steps, positions // 4)
    assert (sum("/gather" in path for path in paths), rollout.rows_fetched) == (requests, positions.size)


def test_an_upload_failure_is_raised_and_the_next_rollout_starts_afresh(proxy, name):
    with Store(proxy.url, timeout=1) as store:
        dataset = store.dataset(name)
        proxy.fault = lambda method, path: "busy" if method == "POST" else None
        _, rollout = offload.scan(step, jax.random.key(0), XS, storage=dataset)
        with pytest.raises(UnavailableError):
            next(rollout.minibatches(POSITIONS))
        proxy.fail("")
        _, rollout = offload.scan(step, jax.random.key(0), XS, storage=dataset)
        assert len(list(rollout.minibatches(POSITIONS))) == 12


@pytest.mark.parametrize(
    ("f", "options", "complaint"),
    [
        (step, {"keep": ["rewards"]}, "no field 'rewards'; expected one of"),
        (step, {"drop": "rewards"}, "no field 'rewards'; expected one of"),
        (step, {"pack": ["rewards"]}, "no field 'rewards'; expected one of"),
        (step, {"pack": 1}, "pack must be True, False or the names"),
        (step, {"length": 3}, "one number of steps"),
        (step, {"segment_steps": 0}, "segment_steps must be"),
        (step, {"storage": "store"}, "storage must be a dataset"),
        (lambda key, x: (key, {"obs": jnp.zeros(ENVS), "step": x}), {}, r"'step' has shape \(\).*expected \[3, ...\]"),
        (lambda key, x: (key, None), {}, "no outputs"),
    ],
)
def test_a_bad_call_is_refused_before_anything_is_stored(store, dataset, f, options, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        offload.scan(f, jax.random.key(0), XS, **{"storage": dataset} | options)
    assert dataset.name not in [info["name"] for info in store.datasets()]


def test_calling_it_under_jit_is_explained(dataset):
    with pytest.raises(InvalidInputError, match="not under jit"):
        jax.jit(lambda key: offload.scan(step, key, XS, storage=dataset)[0])(jax.random.key(0))


@pytest.mark.parametrize("positions", [[[30]], [[-1]], [0, 1], [[0.5]]])
def test_bad_positions_are_refused(storage, positions):
    with pytest.raises(InvalidInputError, match="positions"):
        offload.scan(step, jax.random.key(0), XS, storage=storage)[1].minibatches(positions)


@pytest.mark.parametrize("storage", ['"host"', "Store(sys.argv[1]).dataset(sys.argv[2])"], ids=["host", "store"])
def test_a_script_may_end_in_the_middle_of_its_minibatches(server, name, storage):
    program = f"""
        from spillway import offload
        def step(carry, _):
            return carry, {{"obs": np.zeros((64, 2**14), np.float32)}}
        _, rollout = offload.scan(step, 0, length=8, storage={storage})
        unfinished = rollout.minibatches(np.tile(np.arange(512), (8, 1)))
        next(unfinished)
    """
    assert_succeeds(program, server.url, name)
