"""`spillway-train dqn`."""

from trainer.dqn.algorithm import Dqn, QPlayer, Transition
from trainer.runs import loop
from trainer.runs.result import Result
from trainer.runs.run import Run
from trainer.settings.dqn import DqnConfig

player = QPlayer


def train(config: DqnConfig, run: Run) -> Result:
    assert run.dataset
    dataset = run.store.dataset(run.dataset.name, example=Transition(run.envs.obs_types, 0, 0, 0, 0))
    dqn = Dqn(config, run.envs, dataset)
    return loop.train(run, dqn, player(config, run.envs), dqn.write_with)
