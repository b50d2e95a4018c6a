"""What a run and an evaluation ask of an algorithm."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from trainer.settings.run import RunConfig


class Own(NamedTuple):
    """What Python code gave to `train`, in place of the built-in parts."""

    envs: Any = None
    network: Any = None
    loss: Any = None
    loss_params: Any = None

    def names(self) -> list[str]:
        return [name for name, part in self._asdict().items() if part is not None]


NOTHING_OWN = Own()


def no_traffic() -> dict[str, float]:
    """The totals that every algorithm keeps."""
    return {"rows_fetched": 0, "upload_wait_seconds": 0.0, "fetch_wait_seconds": 0.0}


class Algorithm(Protocol):
    """A state is a NamedTuple with a `learner.policy`, the latest `returns`, and an `actor` with the envs' state."""

    totals: dict[str, float]
    """What the run has counted so far, such as rows fetched. Every name is there from the start."""
    compiling_iterations: int
    """How many iterations at the start are left out of the speed."""

    def init(self) -> Any: ...

    def iterate(self, state: Any, iteration: int) -> tuple[Any, dict[str, Any]]:
        """The next state, and this iteration's metrics. Those of a population have a first axis of agents."""


class Player(Protocol):
    def new_policy(self, key: jax.Array) -> Any: ...

    def no_memory(self, *shape: int) -> Any: ...

    def choose(self, policy: Any, obs: Any, memory: Any, key: jax.Array | None) -> tuple[jax.Array, Any]:
        """The actions, which are the likeliest if there is no key, and the next memory."""


def optimiser(config: RunConfig, learning_rate: Any, max_grad_norm: Any, updates: int) -> Any:
    """The two rates may be traced, so that they can differ between the agents of a population."""
    remaining = optax.linear_schedule(1.0, 0.0 if config.anneal else 1.0, updates)
    return optax.chain(
        optax.clip_by_global_norm(max_grad_norm), optax.adam(lambda count: learning_rate * remaining(count), eps=1e-5)
    )


def settled[State](build: Callable[..., State]) -> Callable[..., State]:
    """Makes first states placed and typed as later ones will be, or the second iteration would compile again."""

    @jax.jit
    def strongly_typed(*arguments: Any) -> State:
        return jax.tree.map(_without_weak_type, build(*arguments))

    return lambda *arguments: jax.device_put(strongly_typed(*arguments), jax.local_devices()[0])


def _without_weak_type(leaf: Any) -> jax.Array:
    """Other leaves are left alone, since a PRNG key has no `astype` under `jax.disable_jit`."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array
