"""The compiled half of reading a rollout: minibatches from fetched rows and from those that stayed on the devices."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from spillway.client.packed_array import is_packed, unpacked
from spillway.client.shardings import part_count

Split = NamedSharding | None
"""How the agents of a population, or else the rows of a minibatch, are split over devices."""


def fetch_order(positions: np.ndarray, count: int, split: Split) -> np.ndarray:
    """`[groups, parts, rows]`, where a part is an agent's, or else a device's, and a group has `count` minibatches."""
    *agents, total, _ = positions.shape
    if agents:
        return positions.reshape(agents[0], total // count, -1).swapaxes(0, 1)
    parts = part_count(split) if split else 1
    return positions.reshape(total // count, count, parts, -1).swapaxes(1, 2).reshape(total // count, parts, -1)


@partial(jax.jit, static_argnums=(7, 8))
def scan_group(
    f: Any,
    carry: Any,
    on_device: Any,
    fetched: Any,
    positions: jax.Array,
    xs: Any,
    start: int,
    count: int,
    split: Split = None,
) -> tuple[Any, Any]:
    def one_agent(minibatch: Any, positions: jax.Array, fetched: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        def body(carry: Any, inputs: tuple[Any, Any, Any]) -> tuple[Any, Any]:
            rows, chosen, x = inputs
            return f(carry, minibatch(rows, chosen) if xs is None else (minibatch(rows, chosen), x))

        group = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count), (positions, xs))
        return jax.lax.scan(body, carry, (fetched, *group))

    return _for_each_agent(one_agent, on_device, positions, fetched, count, split, carry, xs)


@partial(jax.jit, static_argnums=(5, 6))
def pick(on_device: Any, fetched: Any, positions: jax.Array, start: int, index: int, count: int, split: Split) -> Any:
    def one_agent(minibatch: Any, positions: jax.Array, fetched: Any) -> Any:
        return minibatch(jax.tree.map(lambda rows: rows[index], fetched), positions[start + index])

    return _for_each_agent(one_agent, on_device, positions, fetched, count, split)


def _for_each_agent(
    function: Callable[..., Any],
    on_device: Any,
    positions: jax.Array,
    fetched: Any,
    count: int,
    split: Split,
    *rest: Any,
) -> Any:
    """Call `function`, under `vmap` if there is a population.

    It gets a way to make a minibatch of fetched rows and their positions, then its agent's positions, the fetched
    rows as `[count, size, ...]`, and the rest.
    """
    *agents, _, size = positions.shape
    if not agents:
        parts = part_count(split) if split else 1
        fetched = jax.tree.map(lambda rows: rows.reshape(parts, count, size // parts, *rows.shape[1:]), fetched)
        fetched = jax.tree.map(lambda rows: jax.lax.collapse(rows.swapaxes(0, 1), 1, 3), fetched)
        take = partial(_take_across_devices, split) if split and parts > 1 else _take
        return function(partial(_minibatch, take, on_device), positions, fetched, *rest)

    fetched = jax.tree.map(lambda rows: rows.reshape(*agents, count, size, *rows.shape[1:]), fetched)
    if split:  # each agent is given only its own envs, so that no row has to cross between devices
        own = _each_array(lambda whole: by_agent(whole, agents[0]), on_device)
        axes = jax.tree.map(_axes_of_agents, own, is_leaf=is_packed)

        def with_own(own: Any, arguments: tuple[Any, ...]) -> Any:
            return function(partial(_minibatch, _take, own), *arguments)

        return jax.vmap(with_own, (axes, 0))(own, (positions, fetched, *rest))

    def one_agent(agent: jax.Array, *arguments: Any) -> Any:
        def take(whole: jax.Array, chosen: jax.Array) -> jax.Array:
            step, env = jnp.divmod(chosen, num_envs := whole.shape[1] // agents[0])
            return whole[step, agent * num_envs + env]

        return function(partial(_minibatch, take, on_device), *arguments)

    return jax.vmap(one_agent)(jnp.arange(agents[0]), positions, fetched, *rest)


def by_agent(whole: jax.Array, population: int) -> jax.Array:
    """The array that `lax.scan` would have given under `vmap`."""
    steps, envs, *row = whole.shape
    return whole.reshape(steps, population, envs // population, *row).swapaxes(0, 1)


def _axes_of_agents(node: Any) -> Any:
    """For `vmap`. All agents share the misfits of a packed field."""
    return replace(jax.tree.map(lambda _: 0, node), misfits=None) if is_packed(node) else 0


def _each_array(change: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
    return jax.tree.map(lambda node: node.select(change) if is_packed(node) else change(node), tree, is_leaf=is_packed)


def _minibatch(take: Callable[..., jax.Array], on_device: Any, fetched: Any, chosen: jax.Array) -> Any:
    taken = _each_array(lambda whole: take(whole, chosen), on_device)

    def either(one: Any, other: Any) -> Any:
        return other if one is None else one  # each leaf is None in one of the two trees

    return unpacked(jax.tree.map(either, taken, fetched, is_leaf=lambda node: node is None or is_packed(node)))


def _take(whole: jax.Array, chosen: jax.Array) -> jax.Array:
    return jax.lax.collapse(whole, 0, 2)[chosen]


def _take_across_devices(split: NamedSharding, whole: jax.Array, chosen: jax.Array) -> jax.Array:
    """Each device's part of the minibatch goes round the devices, and each of them fills in the rows that it has.

    XLA's own gather would make the whole minibatch on every device.
    """
    axis, parts = split.spec[0], part_count(split)
    onwards = [(part, (part + 1) % parts) for part in range(parts)]

    def on_one_device(own: jax.Array, chosen: jax.Array) -> jax.Array:
        this, width, rows = jax.lax.axis_index(axis), own.shape[1], None
        for passes_left in reversed(range(parts)):
            step, env = jnp.divmod(chosen.reshape(parts, -1)[(this + passes_left) % parts], parts * width)
            is_here, found = (env // width == this).reshape(-1, *[1] * (own.ndim - 2)), own[step, env % width]
            rows = found if rows is None else jnp.where(is_here, found, jax.lax.ppermute(rows, axis, onwards))
        assert rows is not None
        return rows

    specs: dict[str, Any] = {"in_specs": (PartitionSpec(None, axis), PartitionSpec()), "out_specs": split.spec}
    return jax.shard_map(on_one_device, mesh=split.mesh, **specs)(whole, chosen)
