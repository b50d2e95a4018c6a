from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spillway import Retention, offload
from spillway.offload import sizing
from spillway.offload.placed import Placed
from spillway.offload.tickets import issuing
from tests.support import sparse
from tests.support.rest import eventually
from tests.support.trees import assert_identical

STEPS, ENVS = 12, 4


class Output(NamedTuple):
    obs: Any
    reward: Any
    info: Any


def step(key, _):
    key, used = jax.random.split(key)
    grid = jax.random.bernoulli(used, 0.2, (ENVS, 10, 20)).astype(jnp.float32)
    obs = {"grid": grid, "brain": jax.random.normal(used, (ENVS, 3), jnp.bfloat16), "key": jax.random.split(used, ENVS)}
    return key, Output(obs, grid[:, 0].sum(axis=1), {"clock": grid.sum(), "final_obs": grid})


def shuffled_rows(key, rollout):
    order = jax.random.permutation(key, STEPS * ENVS)
    flat = jax.tree.map(lambda x: x.reshape((STEPS * ENVS, *x.shape[2:])), rollout)
    return jax.tree.map(lambda x: jnp.take(x, order, axis=0).reshape(6, -1, *x.shape[1:]), flat)


def shuffled_envs(key, rollout):
    order = jax.random.permutation(key, ENVS)
    return jax.tree.map(lambda x: x[:, order].reshape(STEPS, 2, -1, *x.shape[2:]).swapaxes(0, 1), rollout)


def train(scan, key, shuffle=shuffled_rows):
    """Three iterations of two epochs, in closures, as scripts have them. It gives every minibatch that it saw."""

    def iteration(key, _):
        key, rollout = scan(step, key, None, STEPS)

        def update(total, rows):
            return total + rows.obs["grid"].sum() * rows.reward.ravel()[0], (total, rows)

        def epoch(total, key):
            return scan(update, total, shuffle(key, rollout._replace(info=None)))

        return key, jax.lax.scan(epoch, rollout.info["clock"].sum(), jax.random.split(key))

    return jax.lax.scan(iteration, key, None, 3)


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(sizing, "_SPILLED_GROUP_BYTES", 14_000)


@pytest.fixture(params=["device", "host", "store"])
def storage(request):
    return request.getfixturevalue("dataset") if request.param == "store" else request.param


def seeds(*shape):
    return jax.random.split(jax.random.key(0), shape)


@pytest.mark.parametrize("pack", [False, True])
def test_under_jit_scan_and_vmap_it_gives_what_lax_scan_gives(storage, pack):
    spill = offload.Spill(storage, fields="obs", pack=pack, segment_steps=4)
    ours, theirs = (jax.jit(jax.vmap(partial(train, scan)))(seeds(3)) for scan in (spill.scan, jax.lax.scan))
    assert_identical(ours, theirs)


def test_minibatches_of_whole_envs_under_two_vmaps(dataset):
    spill = offload.Spill(dataset, pack=True)
    ours, theirs = (
        jax.jit(jax.vmap(jax.vmap(partial(train, scan, shuffle=shuffled_envs))))(seeds(2, 3))
        for scan in (spill.scan, jax.lax.scan)
    )
    assert_identical(ours, theirs)


def test_from_python_it_compiles_once(storage):
    traces = []

    def counted(key, x):
        traces.append(x)
        return step(key, x)

    spill, key = offload.Spill(storage, pack=True), jax.random.key(0)
    for iteration in range(3):
        traces.clear()
        expected = jax.lax.scan(step, key, None, STEPS)[1]
        key, rollout = spill.scan(counted, key, None, float(STEPS))
        assert_identical(spill.fetch(rollout), expected)
        assert bool(traces) == (iteration == 0)
    assert (rollout.obs["grid"].shape, rollout.obs["grid"].dtype) == ((STEPS, ENVS, 10, 20), np.float32)
    one_row = spill.fetch(jax.tree.map(lambda x: x[5, 2], rollout.obs))
    assert_identical(one_row, jax.tree.map(lambda x: x[5, 2], expected.obs))


@pytest.mark.parametrize("name", ["obs.key", "obs.empty"])
def test_pack_may_name_a_field_that_stays_on_the_device(name):
    def with_an_empty_field(key, x):
        key, output = step(key, x)
        return key, output._replace(obs=output.obs | {"empty": jnp.zeros((ENVS, 0))})

    spill = offload.Spill("host", pack=name)
    ours, plain = (scan(with_an_empty_field, jax.random.key(0), length=STEPS) for scan in (spill.scan, jax.lax.scan))
    assert_identical(spill.fetch(ours), plain)


def test_a_scan_can_take_tickets_and_give_new_ones_in_reverse(storage):
    def relabel(total, row):
        total += row.obs["grid"].sum()
        return total, {"obs": 1 - row.obs["grid"], "total": total}

    def both(scan, key):
        return scan(relabel, 0.0, scan(step, key, length=STEPS, unroll=2)[1], reverse=True)

    spill = offload.Spill("host" if storage != "device" else storage, pack=True, segment_steps=3)
    assert_identical(spill.fetch(jax.jit(partial(both, spill.scan))(seeds(1)[0])), both(jax.lax.scan, seeds(1)[0]))


def test_gradients_reach_through_a_fetch_and_a_scan():
    spill = offload.Spill("host", pack=True)
    rollout, plain = (scan(step, jax.random.key(0), length=STEPS)[1].obs for scan in (spill.scan, jax.lax.scan))

    def loss(scan, fetch, rows, weight):
        scanned = scan(lambda total, row: (total * weight + row["grid"].sum(), None), 0.0, rows)[0]
        return scanned + (fetch(rows)["grid"] * weight).sum()

    ours = jax.grad(partial(loss, spill.scan, spill.fetch, rollout))(0.5)
    np.testing.assert_allclose(ours, jax.grad(partial(loss, jax.lax.scan, lambda rows: rows, plain))(0.5), rtol=1e-6)


def test_fields_with_different_leading_axes(store, dataset):
    def many_agents(key, _):
        key, used = jax.random.split(key)
        obs = jax.random.normal(used, (3, ENVS, 70))
        return key, {"obs": obs, "reward": obs[..., 0], "world state": obs.sum(axis=0), "done": obs[0, :, 0] > 0}

    def by_actor(scan, fetch, key):
        rollout = scan(many_agents, key, None, STEPS)[1]
        actors = jax.tree.map(lambda x: x.reshape(STEPS * 3 * ENVS, *x.shape[3:])[::-1], rollout["obs"])
        return fetch((actors, jax.tree.map(lambda x: x.swapaxes(0, 1), rollout["world state"])))

    spill = offload.Spill(dataset, fields={"obs": 2, "world state": 1}, segment_steps=6)
    ours = jax.jit(partial(by_actor, spill.scan, spill.fetch))(jax.random.key(0))
    assert_identical(ours, jax.jit(partial(by_actor, jax.lax.scan, lambda rows: rows))(jax.random.key(0)))
    infos = dataset.info(), store.dataset(f"{dataset.name}.world-state").info()
    stored = [(sorted(field["name"] for field in info["fields"]), info["rows"]) for info in infos]
    assert stored == [(["obs", "reward"], STEPS * 3 * ENVS), (["done", "world state"], STEPS * ENVS)]


def replay(rows, index, _):
    return index + 1, {"obs": jax.tree.map(lambda x: x[index], rows)}


@pytest.mark.parametrize("kind", ["host", "store"])
@pytest.mark.parametrize("misfits", ["few", "many"])
def test_rows_that_do_not_fit_the_packing_come_back_whole(dataset, kind, misfits):
    """Among them are NaNs with payloads, and counts, which the host packs."""
    parts = [sparse.segment(seed, steps=16, envs=8 if misfits == "few" else 2) for seed in range(3)]
    rows = jax.tree.map(lambda *arrays: jnp.asarray(np.concatenate(arrays)), *parts)
    spill = offload.Spill(dataset if kind == "store" else kind, pack=True, segment_steps=16)
    rollout = spill.scan(jax.tree_util.Partial(replay, rows), 0, length=48)[1]["obs"]
    assert_identical(spill.fetch(rollout), rows)
    misfit_twice = partial(jax.tree.map, lambda x: x[np.array([16, 16, 17, 31]), np.array([0, 0, 0, -1])])
    assert_identical(spill.fetch(misfit_twice(rollout)), misfit_twice(rows))
    if kind == "store":
        assert sparse.packed_names(dataset) == ["obs.counts", "obs.grid", "obs.view"]


def test_after_the_first_segment_only_packed_rows_leave_the_device(monkeypatch):
    whole, take_whole = [], issuing.Issuer._take_whole
    monkeypatch.setattr(issuing.Issuer, "_take_whole", lambda *given: whole.append(given[1].name) or take_whole(*given))
    offload.Spill("host", pack="obs.grid", segment_steps=3).scan(step, jax.random.key(0), length=STEPS)
    assert whole == ["obs.grid"]


def test_tickets_of_several_rollouts_mix(dataset):
    def mixed(scan, key):
        key, first = scan(step, key, None, STEPS)
        both = jax.tree.map(lambda *x: jnp.stack(x, axis=2)[::-1], first.obs, scan(step, key, None, STEPS)[1].obs)
        return scan(lambda _, rows: (None, rows), None, both)[1]

    spill = offload.Spill(dataset, pack=True)
    assert_identical(*(jax.jit(partial(mixed, scan))(jax.random.key(0)) for scan in (spill.scan, jax.lax.scan)))


def test_the_next_minibatches_are_read_while_the_program_works_on_these(monkeypatch):
    fetched, fetch = [], Placed.fetch
    monkeypatch.setattr(Placed, "fetch", lambda *given: fetched.append(int(given[1][0])) or fetch(*given))
    spill = offload.Spill("host", fields="obs.grid")
    rollout = spill.scan(step, jax.random.key(0), length=STEPS)[1]

    def waits_for_the_next(index, rows):
        def wait(index):
            eventually(lambda: min(index // 4 * 4 + 4, 8) in fetched)
            return index + 1

        return jax.pure_callback(lambda index: wait(np.asarray(index)), index, index), rows.obs["grid"].sum()

    assert spill.scan(waits_for_the_next, jnp.int32(0), rollout)[0] == STEPS
    assert sorted(fetched) == [0, 4, 8]


def test_the_dataset_is_an_ordinary_one_in_time_order(store, name):
    dataset = store.dataset(name, retention=Retention(iterations=3), max_steps=3)

    def rollouts(scan, key):
        return jax.lax.scan(lambda key, _: scan(step, key, None, STEPS), key, None, 3)[1]

    with offload.Spill(dataset, pack=True, segment_steps=4) as spill:
        jax.jit(jax.vmap(partial(rollouts, spill.scan)))(seeds(2))
    expected = jax.vmap(partial(rollouts, jax.lax.scan))(seeds(2))
    (batch,) = dataset.minibatches(2 * ENVS, length=3 * STEPS)
    by_env = np.argsort(batch.rows[:, 0])
    for ours, theirs in ((batch.data["obs"]["grid"], expected.obs["grid"]), (batch.data["reward"], expected.reward)):
        assert_identical(ours[by_env], jnp.moveaxis(theirs, 3, 1).reshape(ours.shape))
    assert {field["name"] for field in dataset.info()["fields"]} == {"obs.brain", "obs.grid", "reward"}
    assert sorted({record["iteration"] for record in dataset.segments()}) == [0, 1, 2]


def test_a_long_run_keeps_only_its_latest_rollouts_and_its_tokens_go_round(dataset):
    spill = offload.Spill(dataset, pack=True)
    ledger = spill._chunks.ledger
    ledger._opened = 2**32 - 20

    def iteration(key, _):
        key, rollout = spill.scan(step, key, None, STEPS)
        return key, (spill.fetch(rollout).obs["grid"] == rollout.info["final_obs"]).all()

    assert jax.lax.scan(iteration, jax.random.key(0), None, 40)[1].all()
    assert (len(ledger._entries), [record["iteration"] for record in dataset.segments()]) == (2, [38, 39])


def test_a_second_run_counts_on_in_the_same_dataset(dataset):
    for pack in (True, False):
        spill = offload.Spill(dataset, pack=pack)
        rollout = spill.scan(step, jax.random.key(pack), length=STEPS)[1]
        assert_identical(spill.fetch(rollout).obs["grid"], rollout.info["final_obs"])
    assert [record["iteration"] for record in dataset.segments()] == [0, 1]


@pytest.mark.parametrize("kind", ["host", "store"])
def test_the_memory_for_rows_does_not_grow_with_the_rollout(dataset, kind):
    def camera(clock, _):
        return clock + 1, {"obs": jnp.full((8, 2**15), clock)}

    def scratch_bytes(length):
        def iteration(clock):
            rollout = spill.scan(camera, clock, None, length)[1]
            return spill.scan(lambda total, rows: (total + rows["obs"].sum(), None), 0.0, rollout)[0]

        return jax.jit(iteration).lower(0.0).compile().memory_analysis().temp_size_in_bytes

    spill = offload.Spill(dataset if kind == "store" else kind, segment_steps=4)
    short, long = scratch_bytes(16), scratch_bytes(1024)
    assert 4 * 2**20 <= short <= long < short + 1024 * 8 * 32
