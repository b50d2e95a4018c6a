import threading
import time

import numpy as np
import pytest

from spillway import GoneError, InvalidInputError, NotFoundError, Retention, Store
from spillway.client import prefetch
from tests.support.rest import assert_rows_are_whole, eventually, segment


@pytest.fixture
def filled(rest, dataset):
    """Three iterations of two segments, the last one short: 66 rows."""
    for tag in range(6):
        rest.add(segment(tag, steps=2 if tag == 5 else 4), iteration=tag // 2, writer="ab"[tag % 2])
    return dataset


@pytest.fixture
def one_a_request(monkeypatch):
    monkeypatch.setattr(prefetch, "_ROWS_A_REQUEST", 1)


def rows_of(batches):
    return np.concatenate([batch.rows for batch in batches]).tolist()


@pytest.mark.parametrize(("piece_bytes", "request_rows"), [(1, 1), (1, 24), (6000, 50), (2**24, 2**16)])
def test_each_epoch_has_every_row_once_in_the_servers_order(filled, rest, monkeypatch, piece_bytes, request_rows):
    monkeypatch.setattr(prefetch, "_DECODED_AT_ONCE", piece_bytes)
    monkeypatch.setattr(prefetch, "_ROWS_A_REQUEST", request_rows)
    batches = list(filled.minibatches(size=8, epochs=3, seed=5))
    assert [len(batch.rows) for batch in batches] == ([8] * 8 + [2]) * 3
    for batch in batches:
        assert_rows_are_whole(batch.data)
    for epoch in range(3):
        rows = rows_of(batches[9 * epoch : 9 * epoch + 9])
        assert sorted(rows) == list(range(66))
        assert rows == rest.epoch(66, seed=5, epoch=epoch)[0]["_row"].tolist()


def test_minibatches_take_a_choice_of_rows(filled):
    assert sorted(rows_of(filled.minibatches(5, iteration=1))) == list(range(24, 48))
    assert sorted(rows_of(filled.minibatches(5, iteration=1, writer="b"))) == list(range(36, 48))
    assert sorted(rows_of(filled.minibatches(5, segments=np.array([0, 5]), envs=range(2, 3)))) == [2, 5, 8, 11, 62, 65]


def test_batches_are_the_callers_to_keep_and_change(filled):
    batches = list(filled.minibatches(8))
    for leaf in batches[0].data.values():
        leaf[...] = 0
    for batch in batches[1:]:
        assert_rows_are_whole(batch.data)


def test_an_epoch_is_safe_from_appends_and_retention_until_it_ends(store, filled, rest, one_a_request):
    batches = store.dataset(filled.name, retention=Retention(segments=6)).minibatches(2, epochs=2)
    for tag in range(6, 12):
        rest.add(segment(tag))
    assert sorted(rows_of(list(batches))) == sorted([*range(66)] * 2)
    assert rest.segment_ids() == list(range(6, 12))


def test_requests_overlap_on_kept_connections_and_results_stay_in_order(filled, proxy, one_a_request):
    later_ones_answered = threading.Barrier(prefetch.IN_FLIGHT)

    def hold_the_first_until_others_are_in_flight(method, path):
        if any(f"epoch=0&index={index}&" in path for index in range(prefetch.IN_FLIGHT)):
            later_ones_answered.wait(30)

    proxy.fault = hold_the_first_until_others_are_in_flight
    with Store(proxy.url) as store:
        assert rows_of(list(store.dataset(filled.name).minibatches(2))) == rows_of(list(filled.minibatches(66)))
    assert not later_ones_answered.broken
    assert len(proxy.requests) > 33
    assert proxy.connections == prefetch.IN_FLIGHT


@pytest.mark.parametrize(
    ("length", "doubling", "expected"), [(5, False, [1, 5, 5, 4]), (5, True, [1, 2, 4, 5, 3]), (1, True, [1] * 15)]
)
def test_requests_begin_small(length, doubling, expected):
    runs = list(prefetch.in_runs(range(3, 33, 2), length, doubling=doubling))
    assert [len(run) for run in runs] == expected
    assert [number for run in runs for number in run] == list(range(3, 33, 2))


def test_reading_ahead_is_bounded_and_stops_with_the_loop():
    fetched, decoded, requests = [], [], prefetch.in_runs(range(1000), 3)
    results = prefetch.read_ahead(requests, lambda ns: fetched.append(ns) or ns, lambda n: decoded.append(n) or n)
    assert [next(results) for _ in range(3)] == [0, 1, 2]
    results.close()
    eventually(lambda: not any(thread.name.startswith("spillway-fetch") for thread in threading.enumerate()))
    assert (len(decoded) <= 4, len(fetched) <= 1 + prefetch.IN_FLIGHT) == (True, True)


def test_damaged_and_dropped_replies_are_fetched_again(filled, proxy, one_a_request):
    to_come = proxy.fail("/minibatch", "flip reply", "cut reply", "drop reply", "busy", "flip reply")
    with Store(proxy.url) as store:
        batches = list(store.dataset(filled.name).minibatches(20))
    assert not to_come
    assert sorted(rows_of(batches)) == list(range(66))
    for batch in batches:
        assert_rows_are_whole(batch.data)


def test_a_background_failure_is_raised_in_the_loop(filled, one_a_request):
    batches = filled.minibatches(2)
    next(batches)
    filled.delete_segment(0)
    with pytest.raises(GoneError, match="evicted or deleted"):
        list(batches)


@pytest.mark.parametrize(
    ("read", "complaint"),
    [
        (lambda dataset: dataset.minibatches(0), "size must be"),
        (lambda dataset: dataset.minibatches(4, seed=-1), "seed must be"),
        (lambda dataset: dataset.minibatches(4, iteration=7), "no rows with iteration=7"),
        (lambda dataset: dataset.minibatches(4, segments=[]), "segments has 0 ids"),
        (lambda dataset: dataset.minibatches(4, envs=[0, 2]), "envs must be a range"),
        (lambda dataset: dataset.minibatches(4, fields=["ob"]), "no field 'ob'"),
        (lambda dataset: dataset.minibatches(4, device="abacus"), "no device 'abacus'"),
        (lambda dataset: dataset.gather([0.5]), "rows must be"),
        (lambda dataset: dataset.gather([[0]]), "rows must be"),
        (lambda dataset: dataset.gather([-1]), "no row -1"),
        (lambda dataset: dataset.gather([66]), "row 66 is padding"),
    ],
)
def test_a_bad_read_is_refused_by_the_call_itself(filled, read, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        read(filled)


def test_settings_and_deletion(store, filled):
    store.dataset(filled.name, attrs={"rate": np.float32(0.5), "sizes": (1, 2)})
    with pytest.raises(InvalidInputError, match="attrs must be JSON"):
        store.dataset(filled.name, attrs={"x": float("nan")})
    assert filled.info()["attrs"] == {"rate": 0.5, "sizes": [1, 2]}
    assert filled.gather([]).data["obs"].shape == (0, 8, 10)
    filled.delete_segment(1)
    assert [one["id"] for one in filled.segments()] == [0, 2, 3, 4, 5]
    filled.delete()
    with pytest.raises(NotFoundError, match=filled.name):
        filled.minibatches(1)


def test_gather_is_one_request_and_no_read_updates_the_zarr_tree(filled, proxy):
    with Store(proxy.url) as store:
        proxy.requests.clear()
        store.dataset(filled.name).gather([1, 2])
        assert [path.partition("?")[0].rpartition("/")[2] for _, path in proxy.requests] == ["gather"]
        list(store.dataset(filled.name).minibatches(100))
    assert ("GET", f"/v1/datasets/{filled.name}") not in proxy.requests


def test_the_hold_lasts_while_batches_are_taken(start_server):
    """All of the first epochs are read ahead at once, so no request for rows renews the hold meanwhile."""
    server = start_server("--hold-seconds", "2", env={"SPILLWAY_TOKEN": "writes", "SPILLWAY_READ_TOKEN": "reads"})
    with Store(server.url, token="writes") as store, Store(server.url, token="reads") as reader:
        writer = store.dataset("d", retention=Retention(segments=1)).writer()
        writer.add(segment(0, steps=40)).records()
        batches = reader.dataset("d").minibatches(1, epochs=8)
        writer.add(segment(1, steps=40)).records()
        for _ in range(30):
            next(batches)
            time.sleep(0.1)
        assert len(list(batches)) == 8 * 120 - 30
        assert [record["id"] for record in store.dataset("d").segments()] == [1]


def test_closing_an_unstarted_loop_ends_its_hold(store, name, rest):
    dataset = store.dataset(name, retention=Retention(segments=1))
    rest.add(segment(0))
    batches = dataset.minibatches(4)
    rest.add(segment(1))
    assert rest.segment_ids() == [0, 1]
    batches.close()
    assert (rest.segment_ids(), list(batches)) == ([1], [])


@pytest.mark.parametrize("retention", [Retention(segments=2), Retention(iterations=2)])
def test_epochs_that_overlap_do_not_keep_a_dataset_growing(store, name, retention):
    dataset, earlier = store.dataset(name, retention=retention), None
    with dataset.writer() as writer:
        for iteration in range(8):
            writer.add({"tag": np.full((1, 2), iteration)}, iteration=iteration).records()
            latest = dataset.minibatches(100)
            if earlier:
                (batch,) = earlier
                assert set(batch.data["tag"]) == {max(iteration - 2, 0), iteration - 1}
            earlier = latest
    assert [record["iteration"] for record in dataset.segments()] == [6, 7]
