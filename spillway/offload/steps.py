"""Running a step function for a few steps, and what its outputs look like."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from spillway.client import pytree
from spillway.offload.sizing import tree_bytes
from spillway.protocol.errors import InvalidInputError, require_int
from spillway.protocol.schema import WIDE_ROW_BYTES, Field, field_name, select_names

Names = str | Sequence[str]


@dataclass(frozen=True)
class Layout:
    length: int
    num_envs: int
    population: int | None

    @property
    def width(self) -> int:
        """The envs of all agents."""
        return self.num_envs * (self.population or 1)


@dataclass(frozen=True)
class Outputs:
    """The shapes of one step's outputs by field name, as `[1, envs of all agents, ...]`."""

    layout: Layout
    structure: pytree.Structure
    shapes: dict[str, jax.ShapeDtypeStruct]
    kept: dict[str, jax.ShapeDtypeStruct]
    away: dict[str, jax.ShapeDtypeStruct]
    dropped: tuple[str, ...]

    @property
    def fields(self) -> list[Field]:
        """Good for sizes and for packing, but not for a dataset: they lack their paths and their keys' generators."""
        return [_field_of(name, shape) for name, shape in self.shapes.items()]


def describe(
    step: Any,
    init: Any,
    xs: Any,
    length: int | None,
    population: int | None,
    keep: Names,
    record_only: Names,
    drop: Names,
    *,
    is_concrete: bool = False,
) -> Outputs:
    """A repeat is quicker if `is_concrete`: the arguments are real arrays, and not tracers or shapes."""
    population = None if population is None else require_int("population", population, 1)
    length, dropped = length_of(xs, length, time_axis=int(population is not None)), _listed(drop)
    one_step = (_remembered_step if is_concrete else _trace_one_step)(step, init, xs, population, dropped)
    shapes = one_step.shapes
    kept, unread = (select_names(list(shapes), _listed(names)) for names in (keep, record_only))
    return Outputs(
        Layout(length, _width(shapes) // (population or 1), population),
        one_step.structure,
        shapes,
        {name: shape for name, shape in shapes.items() if name in kept},
        {name: shape for name, shape in shapes.items() if name not in kept | unread},
        dropped,
    )


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _OneStep:
    shapes: dict[str, jax.ShapeDtypeStruct]
    structure: pytree.Structure


def _trace_one_step(step: Any, init: Any, xs: Any, population: int | None, dropped: tuple[str, ...]) -> _OneStep:
    return _OneStep(*named(scan_steps.eval_shape(step, init, xs, 0, 1, population, dropped)[1]))


# An empty program, for the sake of `jit`'s cache: a repeated `eval_shape` keeps the device idle for a millisecond.
_remembered_step = jax.jit(_trace_one_step, static_argnums=(3, 4))


@partial(jax.jit, static_argnums=(4, 5, 6))
def scan_steps(
    f: Any, carry: Any, xs: Any, start: int, steps: int, population: int | None, dropped: tuple[str, ...]
) -> tuple[Any, Any]:
    """The outputs are `[steps, envs, ...]`, with the agents of a population side by side along the env axis."""

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        carry, y = f(carry, x)
        return carry, _without(dropped, y)

    def one_agent(carry: Any, xs: Any) -> tuple[Any, Any]:
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, steps), xs)
        carry, ys = jax.lax.scan(step if dropped else f, carry, part, steps)
        _width(named(ys)[0])
        return carry, ys

    if population is None:
        return one_agent(carry, xs)
    carry, ys = jax.vmap(one_agent, out_axes=(0, 1), axis_size=population)(carry, xs)
    return carry, jax.tree.map(lambda y: jax.lax.collapse(y, 1, 3), ys)


def _field_of(name: str, stacked: Any) -> Field:
    is_keys = jax.dtypes.issubdtype(stacked.dtype, jax.dtypes.prng_key)
    data = jax.eval_shape(jax.random.key_data, stacked) if is_keys else stacked
    wide = tree_bytes(data) >= WIDE_ROW_BYTES * data.shape[1]
    return Field(name, data.dtype.name, data.shape[2:], (name,), wide, key_impl="keys" if is_keys else None)


def _without(dropped: tuple[str, ...], tree: Any) -> Any:
    by_name, structure = named(tree)
    unwanted = select_names(list(by_name), dropped)
    return structure.fill({name: leaf for name, leaf in by_name.items() if name not in unwanted})


def _listed(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def named(tree: Any) -> tuple[dict[str, Any], pytree.Structure]:
    leaves, structure = pytree.flatten(tree)
    by_name = {}
    for path, leaf in leaves:
        if (name := field_name(path, False)) in by_name:
            raise InvalidInputError(f"two fields are named {name!r}; rename one", field=name)
        by_name[name] = leaf
    return by_name, structure


def length_of(xs: Any, length: int | None, time_axis: int) -> int:
    lengths = {jnp.shape(x)[time_axis : time_axis + 1] for x in jax.tree.leaves(xs)}
    if length is not None:
        lengths.add((require_int("length", length, 1),))
    if len(lengths) != 1 or lengths == {()}:
        raise InvalidInputError(f"length and the time axes of xs must give one number of steps, not {sorted(lengths)}")
    return require_int("length", lengths.pop()[0], 1)


def _width(stacked: dict[str, Any]) -> int:
    """The number of envs, which all leaves must share."""
    if not stacked:
        raise InvalidInputError("f gives no outputs; expected a pytree of [num_envs, ...] arrays")
    widths = [leaf.shape[1:2] for leaf in stacked.values()]
    usual = max(widths, key=lambda width: (bool(width), widths.count(width)))
    for (name, leaf), width in zip(stacked.items(), widths, strict=True):
        if not width or width != usual:
            raise InvalidInputError(
                f"field {name!r} has shape {leaf.shape[1:]} at each step; expected [{usual[0] if usual else 'num_envs'}"
                ", ...], with a row for each env",
                field=name,
            )
    return usual[0]
