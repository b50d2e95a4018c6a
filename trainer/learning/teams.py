"""How one agent's code is run: as it is, for a population under `vmap`, on several devices, or with other processes."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from spillway import InvalidInputError

_AXIS, _DEVICE_AXIS = "process", "device"


class Team:
    """One agent, or `population` of them along a first axis, in this process alone."""

    rank = 0
    size = 1

    def __init__(self, population: int | None = None, devices: int = 1) -> None:
        self.population, self.devices = population, devices
        self._mesh = Mesh(np.array(_devices_of(self.rank, devices)), (_DEVICE_AXIS,))

    def placed(self, state: Any) -> Any:
        """A state on this process's devices. XLA then splits the work in the same way.

        A population's agents are split over them. Of one agent, the envs are, and each device has all the rest.
        """
        if self.devices == 1:
            return jax.device_put(state, self._mesh.devices[0])
        split, whole = (NamedSharding(self._mesh, spec) for spec in (PartitionSpec(_DEVICE_AXIS), PartitionSpec()))
        if self.population:
            return jax.device_put(state, split)
        by_env = state.actor.score.shape
        shardings = jax.tree.map(lambda leaf: split if leaf.shape[:1] == by_env else whole, state.actor)
        actor = jax.device_put(state.actor, shardings)
        return jax.device_put(state._replace(actor=None), whole)._replace(actor=actor)

    def kept_in_place(self, state: Any) -> Any:
        """XLA may have split an iteration's results in another way, and the next would then compile again."""
        return self.placed(state) if self.devices > 1 else state

    def compile_locally(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(jax.vmap(function) if self.population else function)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function may call `mean`."""
        return self.compile_locally(function)

    def mean(self, tree: Any) -> Any:
        """Over the processes."""
        return tree

    def all_gather(self, value: Any) -> np.ndarray:
        """Each process's array, along a new first axis. All must call this together."""
        return np.asarray(value)[None]

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        """Process 0's array. All must call this together, with one shape."""
        return array


class Processes(Team):
    """One agent on the devices of several `jax.distributed` processes. Each has its own envs and rows."""

    def __init__(self, devices: int) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        super().__init__(devices=devices)
        everywhere = [_devices_of(rank, devices) for rank in range(self.size)]
        self._whole_mesh = Mesh(np.array(everywhere), (_AXIS, _DEVICE_AXIS))

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Each process passes its own arrays, which for the call are the shards of arrays over all.

        Within a process XLA splits the work as the arguments are split, and every device gets the results.
        """
        mesh, spec = self._whole_mesh, PartitionSpec(_AXIS)

        def on_shard(*arguments: Any) -> Any:
            return _as_shards(function(*_from_shards(arguments)))

        by_process = jax.shard_map(
            on_shard, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={_AXIS}, check_vma=False
        )
        together = jax.jit(by_process, out_shardings=NamedSharding(mesh, spec))

        def call(*arguments: Any) -> Any:
            result = together(*jax.tree.map(self._over_all, _as_shards(jax.tree.map(self._on_mesh, arguments))))
            return _from_shards(jax.tree.map(self._own, result))

        return call

    def _on_mesh(self, leaf: Any) -> jax.Array:
        is_there = isinstance(getattr(leaf, "sharding", None), NamedSharding)
        return leaf if is_there else jax.device_put(leaf, NamedSharding(self._mesh, PartitionSpec()))

    def _over_all(self, own: Any) -> jax.Array:
        sharding = NamedSharding(self._whole_mesh, PartitionSpec(_AXIS, *own.sharding.spec[1:]))
        return jax.make_array_from_single_device_arrays((self.size, *own.shape[1:]), sharding, _parts(own))

    def _own(self, over_all: jax.Array) -> jax.Array:
        sharding = NamedSharding(self._mesh, PartitionSpec())
        return jax.make_array_from_single_device_arrays((1, *over_all.shape[1:]), sharding, _parts(over_all))

    def mean(self, tree: Any) -> Any:
        return jax.lax.pmean(tree, _AXIS)

    # These two send bytes, since JAX would cut 64-bit numbers.
    def all_gather(self, value: Any) -> np.ndarray:
        array = np.asarray(value)
        gathered = multihost_utils.process_allgather(array.flatten().view(np.uint8))
        return gathered.view(array.dtype).reshape(-1, *array.shape)

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        sent = multihost_utils.broadcast_one_to_all(array.flatten().view(np.uint8))
        return sent.astype(np.uint8).view(array.dtype).reshape(array.shape)


@cache
def team_of(population: int | None, devices: int, processes: int) -> Team:
    """The same object each time, so that what was compiled for it can be used again."""
    return Processes(devices) if processes > 1 else Team(population, devices)


def _devices_of(rank: int, count: int) -> list[Any]:
    devices = jax.local_devices(process_index=rank)
    if len(devices) < count:
        raise InvalidInputError(
            f"--devices is {count}, but JAX finds only {len(devices)} of type {devices[0].platform}"
        )
    return devices[:count]


def _parts(array: jax.Array) -> list[jax.Array]:
    return [shard.data for shard in array.addressable_shards]


@jax.jit
def _as_shards(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], tree)


@jax.jit
def _from_shards(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], tree)
