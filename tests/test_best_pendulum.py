"""The bound that docs/results.md holds PPO's Pendulum against."""

import numpy as np
import pytest

from benchmarks.pendulum import best_returns


@pytest.mark.slow
def test_a_finer_grid_plays_better_and_predicts_each_episodes_return():
    coarse, _ = best_returns(1000, points=33, torques=3)
    played, predicted = best_returns(1000, points=257, torques=9)
    assert coarse.mean() < played.mean()
    assert np.abs(played - predicted).mean() < 3  # of returns that vary by 75
    assert played.mean() == pytest.approx(-138, abs=5)  # two standard errors
