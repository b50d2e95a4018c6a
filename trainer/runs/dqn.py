"""`spillway-train dqn`."""

from spillway import Writer
from trainer.dqn.algorithm import Dqn, QPlayer, Transition
from trainer.runs import loop
from trainer.runs.result import Result
from trainer.runs.run import Run
from trainer.settings.dqn import DqnConfig

player = QPlayer


def train(config: DqnConfig, run: Run) -> Result:
    dqn, example = Dqn(config, run.envs), Transition(run.envs.obs_types, 0, 0, 0, 0)

    def write_with(writer: Writer) -> None:
        assert run.dataset
        dqn.use_buffer(run.store.dataset(run.dataset.name, example=example), writer)

    return loop.train(run, dqn, player(config, run.envs), write_with)
