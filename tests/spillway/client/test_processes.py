"""One store used from several threads and processes."""

import copy
import pickle
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
from jax.tree_util import register_dataclass

from spillway import InvalidInputError, Store
from tests.support.manual import ROOT
from tests.support.rest import assert_rows_are_whole, segment
from tests.support.scripts import assert_succeeds


class Step(NamedTuple):
    parts: Any
    nothing: None


@dataclass
class Plain:
    value: Any


@register_dataclass
@dataclass(frozen=True)
class Registered:
    value: Any


@pytest.fixture
def filled(dataset):
    with dataset.writer() as writer:
        for tag in range(5):
            writer.add(segment(tag))
    return dataset


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_eight_workers_read_and_write_beside_their_parent(method):
    program = [sys.executable, "-m", "tests.support.workers", method]
    assert "each made 1000 reads" in subprocess.check_output(program, cwd=ROOT, text=True, timeout=900)


def test_a_forked_child_carries_on_iterators_and_leaves_what_is_its_parents():
    assert_succeeds("""
        store = Store()
        dataset = store.dataset("d", retention=Retention(segments=2))
        writer = dataset.writer()
        writer.add({"x": np.arange(2**21.0).reshape(64, 4, -1)})  # large enough for the pool that decodes
        writer.flush()
        whole = [batch.rows.tolist() for batch in dataset.minibatches(100, epochs=3)]
        epochs, samples = dataset.minibatches(100, epochs=3), dataset.samples(50)
        for _ in range(4):
            next(epochs), next(samples)
        ours, theirs = multiprocessing.Pipe()
        if not (child := os.fork()):
            assert [batch.rows.tolist() for batch in epochs] == whole[4:]
            assert dataset.gather(np.arange(256)).data["x"].sum() == np.arange(2**21.0).sum()
            theirs.send(next(samples).rows.tolist())
            try:
                writer.add({"x": np.zeros((64, 4, 2**13))})
            except InvalidInputError as error:
                assert "fork" in str(error)
                writer.close(), store.close()
                sys.exit(0)
            sys.exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert ours.recv() not in [next(samples).rows.tolist() for _ in range(3)]
        for _ in range(3):
            writer.add({"x": np.zeros((64, 4, 2**13))})
        writer.flush()
        assert dataset.segments()[0]["id"] == 0  # the child has not ended the parent's hold
        assert [batch.rows.tolist() for batch in epochs] == whole[4:]
    """)


def test_a_worker_that_closes_nothing_loses_nothing():
    assert_succeeds("""
        dataset = Store().dataset("d")
        worker = multiprocessing.get_context("fork").Process(target=lambda: dataset.writer().add(segment()))
        worker.start(), worker.join()
        assert (worker.exitcode, dataset.info()["segments"]) == (0, 1)
    """)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_reads_and_writes_the_same_dataset_in_the_same_classes(copied):
    def tree(value):
        leaf = np.full((2, 2), value)
        return Step([defaultdict(list, a=leaf), (Plain(leaf), Registered(leaf))], None)

    class Local(NamedTuple):  # which cannot be pickled
        value: Any

    with Store(token="secret") as store:
        dataset = store.dataset("d")
        with dataset.writer() as writer:
            writer.add(tree(0))
        with copied(store) as twin, twin.dataset("d").writer() as writer:
            writer.add(tree(1))
        with store.dataset("other").writer() as writer:
            writer.add(Local(np.zeros((1, 1))))
        assert copied(store).dataset("other").gather([0]).data.keys() == {"value"}
        with copied(dataset).writer() as writer:
            writer.add(tree(2))
        for handle in (dataset, store.dataset("d", example=tree(0))):
            data = copied(handle).gather([0, 4, 8]).data
            (mapping, (plain, registered)), nothing = data
            kinds = list(map(type, (data, mapping, plain, registered)))
            assert (kinds, nothing) == ([Step, defaultdict, Plain, Registered], None)
            assert registered.value.tolist() == [0, 1, 2]


def test_a_pickled_iterator_goes_on_from_where_it_was(filled):
    for batches in (filled.minibatches(7, epochs=2, length=2), filled.samples(7, seed=0)):
        for _ in range(7):
            twin = pickle.loads(pickle.dumps(batches))
            assert next(twin).rows.tolist() == next(batches).rows.tolist()


def test_a_writer_refuses_to_be_pickled_and_says_what_to_do(dataset):
    with dataset.writer() as writer, pytest.raises(InvalidInputError, match=r"call dataset.writer\(\) there"):
        pickle.dumps(writer)


def test_threads_share_an_iterator_and_each_batch_goes_to_one(filled):
    epochs, samples = filled.minibatches(2, epochs=10), filled.samples(4, seed=0)
    with ThreadPoolExecutor(8) as pool:
        batches = [batch for share in pool.map(list, [epochs] * 8) for batch in share]
        drawn = list(pool.map(next, [samples] * 80))
    assert sorted(np.concatenate([batch.rows for batch in batches])) == sorted([*range(60)] * 10)
    alone = filled.samples(4, seed=0)
    assert sorted(batch.rows.tolist() for batch in drawn) == sorted(next(alone).rows.tolist() for _ in drawn)
    for batch in batches + drawn:
        assert_rows_are_whole(batch.data)


def test_threads_that_share_a_writer_each_get_steps_of_their_own(dataset):
    with dataset.writer() as writer, ThreadPoolExecutor(8) as pool:
        receipts = list(pool.map(writer.add, map(segment, range(40))))
    assert [record["first_step"] for record in dataset.segments()] == list(range(0, 160, 4))
    assert [dataset.gather(one.rows()[0]).data["tag"][0] // 10_000 for one in receipts] == list(range(40))
