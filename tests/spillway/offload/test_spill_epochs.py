"""Epochs over a rollout that is so small that each asks for all of it at once."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from spillway import GoneError, Store, UnavailableError, offload
from spillway.client import prefetch
from spillway.offload.placed import Placed
from tests.support import sparse
from tests.support.rest import eventually
from tests.support.trees import assert_identical

STEPS, ENVS = 16, 8
ROWS = STEPS * ENVS


def replay(rows, step, _):
    return step + 1, {"obs": jax.tree.map(lambda x: x[step], rows)}


def collected(spill, seed, *names):
    """A rollout's tickets and its rows. From seed 1 on, it has misfits."""
    rows = {name: jnp.asarray(sparse.segment(seed, STEPS, ENVS)[name]) for name in names or ["grid"]}
    return spill.scan(Partial(replay, rows), 0, length=STEPS)[1]["obs"], rows


def looking(_, minibatch):
    return None, minibatch


def check_an_epoch(spill, tickets, rows, order):
    def minibatches(tree):
        return jax.tree.map(lambda x: x.reshape(ROWS, *x.shape[2:])[order.reshape(4, -1)], tree)

    assert_identical(spill.scan(looking, None, minibatches(tickets))[1], minibatches(rows))


def shuffle(seed):
    return np.random.default_rng(seed).permutation(ROWS)


@pytest.fixture
def reads(monkeypatch):
    """For each read that has ended, how many epochs it had in time order."""
    seen, fetch = [], Placed.fetch

    def noting(placed, steps, envs, names):
        try:
            return fetch(placed, steps, envs, names)
        finally:
            positions = steps * ENVS + envs
            first = ROWS // 2 if len(positions) == positions[0] == ROWS // 2 else 0  # an epoch may come in two halves
            is_in_order = np.array_equal(positions, (first + np.arange(len(positions))) % ROWS)
            seen.append(len(positions) / ROWS if is_in_order else 0)

    monkeypatch.setattr(Placed, "fetch", noting)
    return seen


def test_rows_that_were_read_ahead_come_in_the_order_asked_for_in_every_form(dataset, reads):
    spill, names = offload.Spill(dataset, pack=True), ("grid", "view", "counts", "noise")
    for seed in range(3):
        tickets, rows = collected(spill, seed, *names)
        for epoch in range(3):
            check_an_epoch(spill, tickets, rows, shuffle(10 * seed + epoch))
    assert sparse.packed_names(dataset) == ["obs.counts", "obs.grid", "obs.view"]
    assert sum(reads) == 2 * 2 * len(names)


def test_each_epoch_reads_the_store_once_and_later_ones_before_they_begin(dataset, reads):
    spill = offload.Spill(dataset)
    tickets, rows = collected(spill, 0)
    for epoch in range(3):
        check_an_epoch(spill, tickets, rows, shuffle(epoch))
    assert reads == [0] * 3  # until now, nobody knew how many epochs there are

    reads.clear()
    tickets, rows = collected(spill, 1)
    for epoch in range(3):
        check_an_epoch(spill, tickets, rows, shuffle(epoch))
        eventually(lambda: sorted(reads) == [0, 2])

    check_an_epoch(spill, tickets, rows, shuffle(3))  # one more than was expected
    assert reads[2:] == [0]


def test_the_first_epoch_and_the_later_ones_are_read_side_by_side(dataset, monkeypatch):
    spill = offload.Spill(dataset)
    tickets, rows = collected(spill, 0)
    for epoch in range(2):
        check_an_epoch(spill, tickets, rows, shuffle(epoch))

    both_have_begun, fetch = threading.Barrier(2, timeout=20), Placed.fetch

    def meeting(*arguments):
        both_have_begun.wait()
        return fetch(*arguments)

    monkeypatch.setattr(Placed, "fetch", meeting)
    tickets, rows = collected(spill, 1)
    for epoch in range(2):
        check_an_epoch(spill, tickets, rows, shuffle(epoch))


@pytest.mark.parametrize(
    ("rows_a_request", "expected"), [(2 * ROWS, [0, 2, 1]), (ROWS, [0, 1, 1, 1]), (ROWS // 2, [0, 0] + [0.5] * 6)]
)
def test_later_epochs_share_a_request_only_as_far_as_it_has_room(dataset, reads, monkeypatch, rows_a_request, expected):
    monkeypatch.setattr(prefetch, "_ROWS_A_REQUEST", rows_a_request)
    spill = offload.Spill(dataset, pack=True)
    for seed in range(2):
        reads.clear()
        tickets, rows = collected(spill, seed)
        for epoch in range(4):
            check_an_epoch(spill, tickets, rows, shuffle(epoch))
    assert sorted(reads, key=bool) == expected  # only the first epoch's reads, the zeros, may end at any time


def test_rows_read_ahead_are_not_given_for_another_rollout_or_for_a_draw_with_repeats(dataset):
    spill = offload.Spill(dataset, pack=True)
    first = collected(spill, 0)
    for epoch in range(3):
        check_an_epoch(spill, *first, shuffle(epoch))
    second = collected(spill, 1)
    check_an_epoch(spill, *second, shuffle(0))
    check_an_epoch(spill, *second, np.append(shuffle(1)[:-2], [0, 0]))  # row 0 is a misfit
    check_an_epoch(spill, *first, shuffle(2))


def test_rows_read_ahead_do_not_outlive_their_rollout(dataset):
    spill = offload.Spill(dataset, rollouts=1)
    for seed, epochs in enumerate([2, 1]):
        tickets, rows = collected(spill, seed)
        for epoch in range(epochs):
            check_an_epoch(spill, tickets, rows, shuffle(epoch))
    collected(spill, 2)
    with pytest.raises(GoneError, match=r"obs\.grid"):
        check_an_epoch(spill, tickets, rows, shuffle(1))


def test_a_failure_to_read_ahead_is_raised_once_by_the_epoch_that_needed_the_rows(proxy, name, monkeypatch):
    first_epoch_is_over, fetch = threading.Event(), Placed.fetch

    def late_if_in_time_order(placed, steps, envs, names):
        if np.array_equal(steps * ENVS + envs, np.arange(ROWS)):
            first_epoch_is_over.wait(20)
        return fetch(placed, steps, envs, names)

    monkeypatch.setattr(Placed, "fetch", late_if_in_time_order)
    with Store(proxy.url, timeout=4) as store:
        spill = offload.Spill(store.dataset(name))
        tickets, rows = collected(spill, 0)
        for epoch in range(2):
            check_an_epoch(spill, tickets, rows, shuffle(epoch))
        tickets, rows = collected(spill, 1)
        check_an_epoch(spill, tickets, rows, shuffle(0))
        proxy.fault = lambda method, path: "busy" if "gather" in path else None
        first_epoch_is_over.set()
        with pytest.raises(UnavailableError, match=r"obs\.grid"):
            check_an_epoch(spill, tickets, rows, shuffle(1))
        proxy.fault = lambda method, path: None
        check_an_epoch(spill, tickets, rows, shuffle(1))
