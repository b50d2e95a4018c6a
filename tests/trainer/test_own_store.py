"""A run's own store starts in the background."""

import threading

import psutil
import pytest

from spillway import InvalidInputError, Store, UnavailableError
from tests.support.training import TOYS
from trainer import PpoConfig, train
from trainer.dqn.algorithm import Dqn
from trainer.ppo.training import Ppo
from trainer.runs import own_store
from trainer.settings.dqn import DqnConfig

SIZES = {"env": f"{TOYS}:Corridor", "num_envs": 4, "num_steps": 8, "total_steps": 96}


def embedded_stores():
    children = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return {child.pid for child in children if "store_server.embedded" in child.cmdline()}


@pytest.mark.parametrize(
    ("algorithm", "config"),
    [(Ppo, PpoConfig.of(**SIZES)), (Dqn, DqnConfig.of(**SIZES, min_rows=32))],
    ids=["ppo", "dqn"],
)
def test_the_first_state_does_not_wait_for_the_store(monkeypatch, algorithm, config):
    has_first_state, init = threading.Event(), algorithm.init

    def noted_init(self):
        state = init(self)
        has_first_state.set()
        return state

    def late_store(**options):
        assert has_first_state.wait(120)
        return Store(**options)

    monkeypatch.setattr(algorithm, "init", noted_init)
    monkeypatch.setattr(own_store, "Store", late_store)
    assert train(config).summary["rows_fetched"] > 0


def test_a_run_that_is_refused_while_its_store_starts_leaves_no_process():
    before = embedded_stores()
    with pytest.raises(InvalidInputError, match="DQN needs discrete actions"):
        train(DqnConfig.of(env="Pendulum-v1"))
    assert embedded_stores() <= before


def test_a_store_that_cannot_start_ends_the_run_with_its_reason(tmp_path):
    with Store(data=tmp_path / "store"), pytest.raises(UnavailableError, match="another store is using"):
        train(PpoConfig.of(**SIZES, out=tmp_path))
    assert not (tmp_path / "settings.json").exists()
