"""A whole PPO run: its dataset, its loop and its summary."""

import hashlib
import json
import os
import secrets
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from store_server.protocol.errors import ConflictError, SpillwayError
from trainer import Dataset, Retention, Store
from trainer.client.codecs import codec_for
from trainer.envs import make_envs
from trainer.ppo.algorithm import Ppo
from trainer.ppo.config import PpoConfig
from trainer.progress import progress


def train(config: PpoConfig) -> tuple[dict[str, Any], Path]:
    """The run's summary, and the file that it was written to."""
    envs = make_envs(config.env, config.num_envs)
    name = config.dataset or f"ppo-{config.env}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    out = (config.out or Path("runs", name)).expanduser()
    # Without the URL and the folder, which say where one machine keeps things and not what was run.
    settings = {key: value for key, value in asdict(config).items() if key not in ("store", "out")}
    summary: dict[str, Any] = dict.fromkeys(("dataset", "codec", "compression_ratio", "zarr_path"))

    with ExitStack() as stack:
        storage: Any = config.storage
        if storage == "store":
            url = config.store if config.store is not None else os.environ.get("SPILLWAY_URL") or None
            store = stack.enter_context(
                Store(url, data=out / "store" if url is None else None, timeout=config.store_timeout)
            )
            storage = _new_dataset(store, name, config, settings)
        out.mkdir(parents=True, exist_ok=True)  # now, so that a folder that cannot be written costs no training
        summary |= _loop(Ppo(config, envs, storage), config)
        if isinstance(storage, Dataset):
            info = storage.info()
            summary |= {key: info[key] for key in ("compression_ratio", "zarr_path")}
            summary |= {"dataset": name, "codec": codec_for(jax.local_devices()[0]).name}

    summary["config"] = settings
    path = out / "summary.json"
    path.write_text(json.dumps(summary, indent=2) + "\n")
    return summary, path


def _new_dataset(store: Store, name: str, config: PpoConfig, settings: dict[str, Any]) -> Dataset:
    if any(info["name"] == name and info["next_segment"] for info in store.datasets()):
        raise ConflictError(f"dataset {name!r} already has data, which this run would evict; choose another --dataset")
    retention = Retention(iterations=None if config.retain == "all" else config.retain)
    return store.dataset(name, attrs={"algorithm": "ppo", "config": settings}, retention=retention)


def _loop(ppo: Ppo, config: PpoConfig) -> dict[str, Any]:
    finished_at, mean_return = [], None
    with progress(config.iterations, config.rollout_rows) as report:
        state = ppo.init(jax.random.key(config.seed))
        for iteration in range(config.iterations):
            state = jax.block_until_ready(ppo.iterate(state))
            finished_at.append(time.perf_counter())
            returns = np.asarray(state.episodes.latest)
            mean_return = None if np.isnan(returns).all() else float(np.nanmean(returns))
            report(iteration + 1, mean_return)

    params = [np.asarray(leaf) for leaf in jax.tree.leaves(state.learner.params)]
    if not all(np.isfinite(leaf).all() for leaf in params):
        raise SpillwayError("training diverged: the parameters are not finite; try a lower --learning-rate")
    # The first iteration compiles, so the clock starts at its end.
    timed_steps, seconds = (config.iterations - 1) * config.rollout_rows, finished_at[-1] - finished_at[0]
    return {
        "final_return": mean_return,
        "final_returns": [mean_return],
        "steps": config.iterations * config.rollout_rows,
        "steps_per_second": timed_steps / seconds if timed_steps else None,
        "params_sha256": hashlib.sha256(b"".join(leaf.tobytes() for leaf in params)).hexdigest(),
        "peak_device_bytes": (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        "rows_fetched": ppo.rows_fetched,
    }
