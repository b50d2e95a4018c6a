"""`spillway-train learner`."""

import sys
import time
from typing import Any

import jax
import numpy as np

from spillway.offload import Rollout
from trainer.actors.exchange import POLL_SECONDS, Bulletin, Exchange, policies_of
from trainer.ppo.acting import Acting
from trainer.ppo.state import KEPT, Boundary, State, Transition
from trainer.ppo.training import Ppo
from trainer.runs import loop
from trainer.runs.result import Result
from trainer.runs.run import Run
from trainer.settings.ppo import LearnerConfig

_PATIENCE_SECONDS = 15

player = Acting


def train(config: LearnerConfig, run: Run) -> Result:
    learner = RemotePpo(config, run)
    run.keep_sizes(micro_batch_size=learner.ppo.planned.micro_batch_size)
    result = loop.train(run, learner, learner.ppo.acting)
    learner.announce_the_end()
    return result


class RemotePpo:
    """PPO whose rollouts are other processes' segments, side by side."""

    compiling_iterations = 1

    def __init__(self, config: LearnerConfig, run: Run) -> None:
        assert run.dataset
        run.require_unused(policies_of(run.dataset.name))
        self.ppo = Ppo(config, run.envs, run.dataset, run.own)
        self.totals = self.ppo.totals
        self.totals |= {"segments_used": 0, "segments_skipped": 0, "total_policy_lag": 0, "max_policy_lag": 0}
        self._config, key = config, jax.random.key(0)
        self._exchange = Exchange(run.store, config, jax.eval_shape(self.ppo.acting.new_policy, key))
        obs = run.envs.obs_types
        self._example = Transition._make([obs, *[0] * len(KEPT), obs if config.store_final_obs else None])
        self._dataset = run.dataset
        # A resumed learner counts on far enough that all segments of the policies that it lost are stale.
        earlier = self._exchange.latest()
        version = earlier.version + config.max_lag + 1 if earlier else 0
        self._bulletin = Bulletin(earlier and earlier.policy, version, self._dataset.info()["next_segment"], False)
        self._is_published = False

    def init(self) -> State:
        return self.ppo.init()

    def iterate(self, state: State, iteration: int) -> tuple[State, dict[str, Any]]:
        if not self._is_published:
            self._publish(policy=state.learner.policy)
        records, totals, before = self._await_segments(), self.totals, self._bulletin
        rollout = Rollout.of_segments(self._dataset, records, self._example, keep=KEPT, fetch=["obs"])
        state, metrics = self.ppo.learn(state, rollout, self._boundary(records))
        self._publish(policy=state.learner.policy, version=before.version + 1, next_segment=records[-1]["id"] + 1)

        lags = [before.version - record["policy_version"] for record in records]
        totals["segments_used"] += len(records)
        totals["segments_skipped"] += self._bulletin.next_segment - before.next_segment - len(records)
        totals["total_policy_lag"] += sum(lags)
        totals["max_policy_lag"] = max(totals["max_policy_lag"], *lags)
        return state, metrics | {"policy_lag": lags}

    def announce_the_end(self) -> None:
        self._publish(finished=True)

    def _publish(self, **changes: Any) -> None:
        self._bulletin, self._is_published = self._bulletin._replace(**changes), True
        self._exchange.publish(self._bulletin)

    def _await_segments(self) -> list[dict[str, Any]]:
        began, has_complained = time.perf_counter(), False
        while len(records := self._exchange.usable(self._bulletin)) < self._config.num_segments:
            if not has_complained and (has_complained := time.perf_counter() - began > _PATIENCE_SECONDS):
                print(f"waiting for `spillway-train actor --dataset {self._dataset.name}`", file=sys.stderr, flush=True)
            time.sleep(POLL_SECONDS * (20 if has_complained else 1))
        self.totals["upload_wait_seconds"] += time.perf_counter() - began
        return records[: self._config.num_segments]

    def _boundary(self, records: list[dict[str, Any]]) -> Boundary:
        rows = np.concatenate([record["first_row"] + np.arange(record["envs"]) for record in records])
        names = [name for name in Boundary._fields if name != "memories" or self._config.recurrent]
        return Boundary(**{"memories": None} | self._dataset.gather(rows, fields=names).per_segment)
