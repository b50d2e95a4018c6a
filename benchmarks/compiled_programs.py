"""The programs of one PPO iteration, as a worker that compiles them for an H100."""

import json
from dataclasses import replace
from typing import Any

import jax
from jax.tree_util import Partial

from benchmarks import h100
from spillway.client.codecs import gpu_kernels
from spillway.client.packed_array import PackedArray, pack
from spillway.client.prefetch import rows_a_piece
from spillway.client.survey import best_packing
from spillway.offload.device_storage import put_segment
from spillway.offload.minibatches import scan_group
from spillway.offload.sizing import largest_divisor, tree_bytes
from spillway.offload.steps import named, scan_steps
from spillway.protocol.schema import Field
from trainer.envs.opening import open_envs
from trainer.ppo.planning import plan
from trainer.ppo.training import Ppo
from trainer.runs.packing import first_observations
from trainer.settings.ppo import PpoConfig

_GROUPS_ALIVE = 3
_FRAMES_SMALLER = 32  # about what zstd makes of Craftax's rows
_JAX_SHARE_OF_THE_CARD = 0.75


class Compiler:
    """A case's peak is that of its fullest moment: what the trainer holds then, and the running program's buffers."""

    def __init__(self, env: str) -> None:
        self._card, self._nvcomp = h100.H100(), h100.DriverlessNvcomp()
        self._memory = int(_JAX_SHARE_OF_THE_CARD * h100.MEMORY_BYTES)
        self._observations = obs = first_observations(PpoConfig(env=env))
        self._plain = Field.create("obs", obs.dtype.name, obs.shape[1:])
        self._packing = best_packing(self._plain, obs)

    def sizes(self, case: str, settings: str) -> dict[str, Any]:
        """In bytes: the plan, the peak, the observations' part of it, and each program's scratch and observations."""
        storage, _, packed = case.partition(", ")
        config = PpoConfig.of(**json.loads(settings), pack=bool(packed), total_steps=10**9)
        with open_envs(config.env, config.num_envs) as envs:
            ppo = Ppo(config, envs, "device")
        planned = plan(config, ppo.acting, self._memory, self._observations if packed else None)
        state = self._card.place(jax.eval_shape(ppo.init))
        self._field = replace(self._plain, packing=self._packing if packed else None)
        self._programs: dict[str, tuple[int, int]] = {}
        if case == "device":
            whole = self._compile("the whole iteration", config.rollout_rows, ppo.in_one_jit, state)
            moments = [(tree_bytes(state) + whole.outputs, whole.scratch)]
        else:
            kept, collecting = self._collecting(ppo, config, state, storage, planned.segment_steps)
            moments = collecting + self._learning(ppo, config, state, storage, kept, planned.micro_batch_size)
        return {
            "planned": planned.peak_bytes[storage],  # type: ignore[index]
            "peak": max(map(sum, moments)),
            "observations": max(for_observations for _, for_observations in moments),
            "programs": self._programs,
        }

    def _compile(self, name: str, rows: int, function: Any, *arguments: Any) -> Any:
        buffers = self._card.compile(function, *arguments)
        self._programs[name] = buffers.scratch, rows * self._field.row_bytes
        return buffers

    def _stored(self, *leading: int) -> Any:
        """Observations as they wait on the device."""
        if packing := self._field.packing:
            rows = self._card.place(jax.ShapeDtypeStruct((*leading, packing.row_bytes // 4), "uint32"))
            return PackedArray(packing, rows)
        return self._card.place(jax.ShapeDtypeStruct((*leading, *self._field.shape), self._field.dtype))

    def _collecting(self, ppo: Ppo, config: PpoConfig, state: Any, storage: str, steps: int) -> tuple[Any, list[Any]]:
        """The kept fields, and for each moment the bytes of all else and those for observations, scratch included."""
        field, rows, length = self._field, steps * config.num_envs, config.num_steps
        carry = state.learner.policy, state.learner.hyperparameters.discount, state.actor
        arguments = Partial(ppo.acting.step), carry, None, 0, steps, None, ()
        segment = self._card.place(scan_steps.eval_shape(*arguments)[1])
        kept = jax.tree.map(lambda leaf: leaf.update(shape=(length, *leaf.shape[1:])), segment._replace(obs=None))
        held, obs = tree_bytes((state, carry, kept)), tree_bytes(segment.obs)
        stepping = self._compile("stepping", rows, scan_steps, *arguments)
        in_place = self._stored(length, config.num_envs) if storage == "device" else None
        segments = tree_bytes(in_place) + 2 * obs
        moments = [(held + stepping.outputs - obs, segments + stepping.scratch)]
        if in_place:
            whole, packings = named(kept._replace(obs=in_place.rows))[0], (("obs", field.packing),)
            packing = self._compile("packing", rows, put_segment, packings, whole, named(segment)[0], 0)
            moments.append((held, segments + packing.outputs + packing.scratch))
        elif field.packing:
            packing = self._compile("packing", rows, pack, field.packing, segment.obs)
            moments.append((held, segments + packing.outputs + packing.scratch))
        elif storage == "store":
            arguments_of_call = self._nvcomp, segment.obs, field.row_bytes, 0, rows
            compressing = self._compile("compressing", rows, gpu_kernels.compress, *arguments_of_call)
            frames = self._card.place(gpu_kernels.compress.eval_shape(*arguments_of_call))
            compacting = self._compile("compacting", rows, gpu_kernels.compact, *frames, obs // _FRAMES_SMALLER)
            working = max(compressing.scratch, compacting.outputs + compacting.scratch)
            moments.append((held, obs + compressing.outputs + working))
        return kept, moments

    def _learning(self, ppo: Ppo, config: PpoConfig, state: Any, storage: str, kept: Any, size: int) -> list[Any]:
        field, card = self._field, self._card
        programs, actors = ppo.programs, (state.learner.policy, state.actor, state.actor)
        boundary = card.place(jax.eval_shape(programs.boundary, *actors))
        self._compile("the rollout's boundary", config.num_envs, programs.boundary, *actors)
        inputs = state.statistics, state.learner.hyperparameters, kept, boundary
        estimating = self._compile("advantages", 0, programs.advantages, *inputs)
        inputs = state.key, kept.value, kept.value, boundary  # advantages are shaped as values are
        shuffling = self._compile("shuffling", 0, programs.shuffle, *inputs)
        positions, targets, _ = card.place(jax.eval_shape(programs.shuffle, *inputs))
        held = tree_bytes((state, state.actor, kept)) + estimating.outputs + shuffling.outputs
        by_nvcomp = storage == "store"

        nothing, count = jax.tree.map(lambda _: None, kept), positions.shape[0]
        if storage == "device":
            on_device, fetched = kept._replace(obs=self._stored(config.num_steps, config.num_envs)), nothing
            waiting = tree_bytes(on_device.obs)
        else:
            rows = rows_a_piece([field], self._memory if by_nvcomp else None, leave_packed=True, shares_cores=False)
            count = largest_divisor(count, rows // size)
            on_device, fetched = kept, nothing._replace(obs=self._stored(count * size))
            waiting = _GROUPS_ALIVE * tree_bytes(fetched.obs)
        arguments = Partial(programs.updating.step), state.learner, on_device, fetched, positions, targets, 0, count
        learning = self._compile("learning", size, scan_group, *arguments)
        moments = [
            (held + max(estimating.scratch, shuffling.scratch), 0),
            (held + tree_bytes(state.learner) + learning.outputs, waiting + learning.scratch),
        ]
        if by_nvcomp:
            rows = count * size
            shapes = (
                jax.ShapeDtypeStruct((rows * field.row_bytes // _FRAMES_SMALLER,), "uint8"),
                jax.ShapeDtypeStruct((2, rows), "int32"),
            )
            (stored,) = jax.tree.leaves(fetched.obs)
            call = self._nvcomp, *card.place(shapes), stored.shape[1:], stored.dtype.name
            decoding = self._compile("decompressing", rows, gpu_kernels.decompress, *call)
            moments.append((held, waiting + decoding.scratch))
        return moments

    def close(self) -> None:
        """It holds only what the process takes with it."""
