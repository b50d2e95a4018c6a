"""The policy and value networks.

Each takes observations `[N, ...]` to its outputs, values `[N]`, and the next memory if there is one. The outputs are
logits, or for continuous actions a pair of means and logarithms of deviations.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from spillway import InvalidInputError
from trainer.envs import Actions
from trainer.envs.interface import cleared
from trainer.envs.masks import by_choice, without_minus_infinity
from trainer.learning.networks import Encoder, Gru, Mlp
from trainer.learning.variables import require_trainable
from trainer.ppo.distributions import Categorical, Distribution, Gaussian, MultiCategorical
from trainer.settings.ppo import PpoConfig


class ActorCritic(nn.Module):
    actions: Actions
    config: PpoConfig

    @nn.compact
    def __call__(
        self, obs: Any, memory: jax.Array | None = None, ended: jax.Array | None = None
    ) -> tuple[Any, jax.Array, jax.Array | None]:
        config, size = self.config, self.actions.outputs
        x = Encoder(config.network)(obs)
        if memory is not None:
            x, memory = Gru()(x, memory, jnp.zeros(len(x), bool) if ended is None else ended)
        outputs = Mlp(config.hidden_sizes, config.activation, size, 0.01, name="policy")(x)
        value = Mlp(config.hidden_sizes, config.activation, 1, name="value")(x)[:, 0]
        if not self.actions.continuous:
            return outputs, value, memory
        log_std = self.param("log_std", nn.initializers.zeros, (size,))
        return (outputs, jnp.broadcast_to(log_std, outputs.shape)), value, memory


class UsersNetwork:
    """Checks what a user's module gives, and runs a recurrent one, which knows single steps, over sequences."""

    def __init__(self, module: Any, actions: Actions) -> None:
        self._module, self._actions = module, actions

    def init(self, key: jax.Array, obs: Any, memory: jax.Array | None) -> Any:
        variables = self._module.init(key, obs) if memory is None else self._module.init(key, obs, memory)
        require_trainable(variables)
        return variables

    def apply(self, params: Any, obs: Any, memory: Any, ended: jax.Array | None) -> tuple[Any, jax.Array, Any]:
        if memory is None or ended is None:
            return self._step(params, obs, memory)

        def step(memory: jax.Array, inputs: tuple[Any, jax.Array]) -> tuple[jax.Array, Any]:
            outputs, value, memory = self._step(params, inputs[0], memory)
            return cleared(inputs[1], memory), (outputs, value)

        by_sequence = len(memory), len(ended) // len(memory)
        by_time = jax.tree.map(lambda rows: rows.reshape(*by_sequence, *rows.shape[1:]).swapaxes(0, 1), (obs, ended))
        memory, results = jax.lax.scan(step, memory, by_time)
        outputs, value = jax.tree.map(lambda steps: jax.lax.collapse(steps.swapaxes(0, 1), 0, 2), results)
        return outputs, value, memory

    def _step(self, params: Any, obs: Any, memory: Any) -> tuple[Any, jax.Array, Any]:
        result = self._module.apply(params, obs) if memory is None else self._module.apply(params, obs, memory)
        self._check(result, len(jax.tree.leaves(obs)[0]), memory)
        outputs, value = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), tuple(result[:2]))
        if self._actions.continuous:
            outputs = outputs[0], jnp.broadcast_to(outputs[1], outputs[0].shape)
        else:
            outputs = without_minus_infinity(outputs)
        return outputs, value.reshape(-1), None if memory is None else result[2].astype(memory.dtype)

    def _check(self, result: Any, rows: int, memory: Any) -> None:
        size, is_continuous = self._actions.outputs, self._actions.continuous
        outputs: list[Any] = [([rows, size], [rows, size]), ([rows, size], [size])] if is_continuous else [[rows, size]]
        memories = [] if memory is None else [list(memory.shape)]
        allowed = [(one, value, *memories) for one in outputs for value in ([rows], [rows, 1])]
        if (given := jax.tree.map(lambda leaf: list(jnp.shape(leaf)), result)) not in allowed:
            names = ["(mean, log_std)" if is_continuous else "logits", "value", *["memory" for _ in memories]]
            raise InvalidInputError(f"the network gives shapes {given}; expected {', '.join(names)} as {allowed[0]}")


def distribution(outputs: Any, actions: Actions) -> Distribution:
    if actions.continuous:
        return Gaussian(*outputs)
    if isinstance(actions.size, tuple):
        return MultiCategorical([Categorical(nn.log_softmax(logits)) for logits in by_choice(outputs, actions)])
    return Categorical(nn.log_softmax(outputs))
