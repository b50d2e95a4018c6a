"""`with jax.enable_x64(True)` holds for one thread, and rows pass through others."""

from itertools import islice

import jax
import numpy as np
import pytest

from spillway import offload
from tests.support.groups import limit_groups
from tests.support.sixty_four_bits import POSITIONS, ROWS, replay, spilled
from tests.support.trees import assert_identical, rows_of


@pytest.fixture(params=["host", "store"])
def storage(request):
    return request.getfixturevalue("dataset") if request.param == "store" else request.param


@pytest.mark.parametrize("pack", [False, True])
def test_a_rollout_comes_back_with_all_its_bits(storage, pack, monkeypatch):
    limit_groups(monkeypatch, 1)
    with jax.enable_x64(True):
        _, rollout = offload.scan(replay, None, ROWS, storage=storage, pack=pack, segment_steps=2)
        assert_identical(rollout.scan(replay, None, POSITIONS)[1], rows_of(ROWS, POSITIONS))


@pytest.mark.parametrize("pack", [False, True])
def test_a_spill_gives_back_all_bits(storage, pack):
    spill = offload.Spill(storage, fields=list(ROWS), pack=pack, segment_steps=2)
    assert_identical(spilled(spill), rows_of(ROWS, POSITIONS))


@pytest.mark.parametrize("read", ["minibatches", "samples"])
def test_batches_that_are_read_ahead_have_all_their_bits(dataset, read):
    with dataset.writer() as writer:
        first_row = writer.add(ROWS).rows().min()
    with jax.enable_x64(True):
        batches = list(islice(getattr(dataset, read)(4, device="cpu"), 4))
    assert len(batches) == 4
    for batch in batches:
        assert_identical(batch.data, rows_of(ROWS, np.asarray(batch.rows) - first_row))
