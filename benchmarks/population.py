"""Many CartPole agents under `vmap`, against the same agents one after another."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.measure import Figure, Worker, in_turns, ratio, scratch, store_process
from benchmarks.training import TRAINER, labelled, warm_up

_STORAGES = "device", "store"
_AGENTS = 1, 4, 16, 64, 256
_AGENTS_ON_A_GPU = 1, 16, 256, 2048


def run(rounds: int) -> Iterator[Figure]:
    """Agents that take turns run at one agent's speed on the device, with no start-up or compilation counted."""
    with scratch() as folder, store_process(folder) as (url, _), ExitStack() as stack:

        def trainer(storage: str, agents: int) -> Worker:
            settings = json.dumps({"env": "CartPole-v1", "num_seeds": agents, "total_steps": 10**9})
            return stack.enter_context(closing(Worker(TRAINER, storage, url, settings)))

        workers = {("device", 1): trainer("device", 1)}
        platform = workers["device", 1].call("platform")
        counts = _AGENTS_ON_A_GPU if platform == "gpu" else _AGENTS
        cases = [(storage, agents) for storage in _STORAGES for agents in counts]
        workers |= {case: trainer(*case) for case in cases if case not in workers}
        warm_up(workers.values())
        rates = in_turns(
            {case: partial(worker.call, "steps_a_second", max(1, 16 // case[1])) for case, worker in workers.items()},
            rounds,
        )
        codec = workers["store", 1].call("codec")
    table = labelled(f"CartPole agents at once, {platform}", codec)
    for storage, agents in cases:
        yield Figure(table, str(agents), f"{storage}, agent-steps/s", rates[storage, agents])
        yield ratio(table, str(agents), f"{storage} / in turn", rates[storage, agents], rates["device", 1])
