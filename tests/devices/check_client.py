import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from spillway import InvalidInputError
from spillway.client import packed_array
from spillway.client.shardings import one_device_at_a_time
from tests.support import sparse
from tests.support.devices import mesh_of, shard_shape
from tests.support.trees import assert_identical, rows_of


@pytest.fixture(params=["automatic", "explicit"])
def mesh(request):
    mesh = mesh_of(4, request.param)
    with jax.set_mesh(mesh) if request.param == "explicit" else contextlib.nullcontext():
        yield mesh


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("spec", [P(None, "data"), P("data"), P()])
def test_a_sharded_segment_is_stored_as_the_same_one_from_numpy_is(dataset, mesh, spec, pack):
    with dataset.writer(pack=pack) as writer:
        for seed in range(2):
            segment = sparse.segment(seed, steps=8)
            sharded = writer.add(jax.device_put(segment, NamedSharding(mesh, spec)))
            assert sharded.records()[0]["digest"] == writer.add(segment).records()[0]["digest"]
    assert sparse.packed_names(dataset) == (["counts", "grid", "view"] if pack else [])


def test_rows_that_are_themselves_split_are_stored_too(dataset, mesh):
    noise = sparse.segment(0)["noise"]
    with dataset.writer(pack=True) as writer:
        rows = writer.add(jax.device_put(noise, NamedSharding(mesh, P(None, None, "data")))).rows()
    assert_identical(dataset.gather(rows[1]).data, noise[1])


def test_each_device_packs_its_own_rows(dataset, mesh, monkeypatch):
    packed, pack = [], packed_array.pack
    monkeypatch.setattr(packed_array, "pack", lambda how, x: packed.append((x.shape[:2], *x.devices())) or pack(how, x))
    with dataset.writer(pack=True) as writer:
        writer.add(jax.device_put(sparse.segment(0)["grid"], NamedSharding(mesh, P(None, "data"))))
    assert packed == [((6, 2), device) for device in jax.devices()]


@pytest.mark.parametrize("pack", [False, True])
def test_reads_come_split_over_the_devices(dataset, mesh, pack):
    segments = [sparse.segment(seed, steps=6, envs=7) for seed in range(2)]
    with dataset.writer(pack=pack) as writer:
        for segment in segments:
            writer.add(segment)
    whole, sharding = jax.tree.map(lambda *x: np.concatenate(x), *segments), NamedSharding(mesh, P("data"))
    batches = [
        dataset.gather(np.arange(40, 52), device=sharding),
        dataset.sample(8, length=2, device=sharding),
        *dataset.minibatches(32, device=sharding),
        *dataset.minibatches(16, length=4, device=sharding),
    ]
    for batch in batches:
        assert_identical(batch.data, rows_of(whole, batch.rows))
    assert [shard_shape(batch.data["view"])[0] for batch in batches] == [3, 2, 8, 8, 5, 4, 5]
    assert dataset.codec(sharding) == "cpu"
    last = jax.devices()[-1]
    on_the_last = jax.device_put(0, last).sharding
    with one_device_at_a_time():
        assert dataset.gather([0], device=on_the_last).data["view"].devices() == {last}


@pytest.mark.parametrize(("spec", "complaint"), [(P("data"), "multiple of 4"), (P(None, "data"), "only the first")])
def test_a_sharding_that_does_not_suit_is_refused(dataset, spec, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        dataset.sample(6, device=NamedSharding(mesh_of(4), spec))
