"""Calls from a compiled program to the host."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from spillway.client.processes import at_exit, has_crashed, this_process
from spillway.offload.tickets import halves
from spillway.offload.tickets.spreading import manual_axes
from spillway.protocol.errors import detached

Shapes = Sequence[jax.ShapeDtypeStruct]
NUMBER = jax.ShapeDtypeStruct((), jnp.uint32)

_IO_EFFECTS = jax.make_jaxpr(lambda: io_callback(lambda: None, None))().effects
_call = Primitive("spillway_callback")
_call.multiple_results = True


def on_host(function: Callable[..., Sequence[Any]], results: Shapes, *arrays: Any, pure: bool = False) -> list[Any]:
    """As `io_callback`, or as `pure_callback`. `function` gets NumPy arrays, which it must copy to keep."""
    if not any(map(halves.has_64_bits, (*arrays, *results))):
        return _call.bind(*arrays, function=function, results=tuple(results), pure=pure)
    in_halves = halves.calling(function, arrays, results)
    values = on_host(in_halves, list(map(halves.shape_of, results)), *map(halves.split, arrays), pure=pure)
    return list(map(halves.joined, values, results))


def on_host_together(
    function: Callable[..., Sequence[Any]], results: Shapes, *arrays: Any, pure: bool = False
) -> list[Any]:
    """For a function that may fail. Under `shard_map` all devices then fail, or the others would wait for ever."""
    if not (axes := manual_axes()):
        return on_host(function, results, *arrays, pure=pure)
    latest = [Exception("spill.scan failed in another process")]

    def attempt(*values: np.ndarray) -> Sequence[Any]:
        try:
            return np.uint32(False), *function(*values)
        except Exception as error:
            latest[0] = detached(error)
            return np.uint32(True), *(np.zeros(result.shape, result.dtype) for result in results)

    def fail(_: np.ndarray) -> Sequence[Any]:
        raise detached(latest[0])

    has_failed, *values = on_host(attempt, [NUMBER, *results], *arrays, pure=pure)
    any_failed = jax.lax.pmax(has_failed, axes)
    return jax.lax.cond(any_failed, lambda: on_host(fail, results, any_failed, pure=pure), lambda: values)


def finish_programs_at_exit() -> None:
    """JAX waits for running programs too, but only after the threads and the store that callbacks need have ended."""
    _register_once(this_process())


@cache
def _register_once(process: object) -> None:
    def finish() -> None:
        if process is this_process() and not has_crashed():  # after a crash, the next callback fails and ends it
            with suppress(Exception):  # JAX's own wait reports it
                jax.effects_barrier()

    at_exit(finish)


def _call_now(*arrays: Any, function: Callable[..., Sequence[Any]], results: Shapes, pure: bool) -> list[Any]:
    return [jnp.asarray(value) for value in function(*map(np.asarray, arrays))]


def _shapes(*_: Any, function: Any, results: Shapes, pure: bool) -> tuple[list[Any], Any]:
    types = [jax.core.ShapedArray(one.shape, one.dtype) for one in results]
    if manual_axes():  # without a mesh in its type, a result cannot take the axis that a `vmap`'s agents are split over
        on_the_mesh = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
        types = [one.update(sharding=on_the_mesh) for one in types]
    return types, frozenset() if pure else _IO_EFFECTS


def _through_jax(*arrays: Any, function: Callable[..., Sequence[Any]], results: Shapes, pure: bool) -> Any:
    callback: Any = jax.pure_callback if pure else io_callback
    return callback(lambda *values: tuple(function(*map(np.asarray, values))), results, *arrays)


_lower_through_jax = mlir.lower_fun(_through_jax, multiple_results=True)


def _lower_directly(context: Any, *operands: Any, function: Any, results: Shapes, pure: bool) -> Any:
    """JAX's own callbacks first copy their arguments on XLA's threads.

    On the CPU, that deadlocks if each of those threads is in a callback. On a GPU, it is half of a callback's cost.
    """
    if getattr(context.module_context.axis_context, "num_devices", 1) > 1:  # JAX chooses one of them to make the call
        return _lower_through_jax(context, *operands, function=function, results=results, pure=pure)
    shapes = context.avals_in, context.avals_out
    return mlir.emit_python_callback(context, function, None, operands, *shapes, has_side_effect=not pure)[0]


_call.def_impl(_call_now)
_call.def_effectful_abstract_eval(_shapes)
mlir.register_lowering(_call, _lower_through_jax)
mlir.register_lowering(_call, _lower_directly, platform="cpu")
mlir.register_lowering(_call, _lower_directly, platform="cuda")
