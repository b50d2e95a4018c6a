"""A user's own network, as researchers write them."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from spillway import InvalidInputError
from tests.support.trees import assert_identical
from trainer import PpoConfig, train

SMALL = {"env": "CartPole-v1", "num_envs": 4, "num_steps": 32, "total_steps": 256, "epochs": 1, "storage": "device"}


def moved(network):
    """For each collection, whether training changes it."""
    still, trained = (train(PpoConfig.of(**SMALL, learning_rate=rate), network=network) for rate in (0, 0.1))
    equal = jax.tree.map(lambda before, after: bool((before == after).all()), still.params, trained.params)
    return {collection: not all(jax.tree.leaves(variables)) for collection, variables in equal.items()}


class WithConstants(nn.Module):
    @nn.compact
    def __call__(self, obs):
        def constant(name, make):
            return self.variable("constants", name, make).value

        frequencies = constant("frequencies", lambda: jax.random.normal(self.make_rng("params"), (4, 3)))
        order = constant("order", lambda: jnp.array([2, 0, 1]))
        attention_bias = constant("attention_bias", lambda: jnp.array([0, 0, -jnp.inf]))
        noise = constant("scale", lambda: 0.1) * jax.random.normal(constant("key", lambda: jax.random.key(0)), (3,))
        features = jnp.sin(nn.BatchNorm(use_running_average=True)(obs) @ frequencies)[:, order]
        features = nn.softmax(features + noise + attention_bias)
        return nn.Dense(2)(features), nn.Dense(1)(features)


def test_only_the_params_collection_is_trained():
    assert moved(WithConstants()) == {"params": True, "constants": False, "batch_stats": False}


def test_a_population_with_constants_resumes_exactly(tmp_path):
    settings = SMALL | {"num_seeds": 2, "micro_batch_size": 16, "anneal": False}
    whole = train(PpoConfig.of(**settings), network=WithConstants())
    train(PpoConfig.of(**settings | {"total_steps": 128}, out=tmp_path), network=WithConstants())
    resumed = train(PpoConfig.of(**settings, out=tmp_path, resume=True), network=WithConstants())
    assert_identical(resumed.params, whole.params)
    assert [agent["diverged"] for agent in resumed.summary["agents"]] == [False, False]


class Scale(nnx.Variable):
    pass


class Adapted(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.scale = nnx.LoRALinear(4, 3, lora_rank=1, rngs=rngs), Scale(jnp.ones(4))

    def __call__(self, obs):
        outputs = self.linear(obs * self.scale[...])
        return outputs[:, :2], outputs[:, 2]


def test_of_an_nnx_network_every_kind_of_param_is_trained_and_nothing_else():
    assert moved(nnx.bridge.to_linen(Adapted)) == {"params": True, "LoRAParam": True, "Scale": False}


class Forbidding(nn.Module):
    """It rules out the first of three actions."""

    forbid: Callable

    @nn.compact
    def __call__(self, obs):
        return self.forbid(nn.Dense(3)(obs), jnp.array([False, True, True])), nn.Dense(1)(obs)


@pytest.mark.parametrize(
    "forbid",
    [lambda logits, allowed: jnp.where(allowed, logits, -jnp.inf), lambda logits, allowed: logits + jnp.log(allowed)],
    ids=["chosen", "added"],
)
def test_a_logit_of_minus_infinity_rules_an_action_out(forbid):
    result = train(PpoConfig.of(**SMALL | {"env": "Acrobot-v1"}), network=Forbidding(forbid))
    assert ((result.curves["entropy"] > 0) & (result.curves["entropy"] <= np.log(2))).all()
    assert set(result.act(np.zeros((500, 6)), key=jax.random.key(0))[0].tolist()) == {1, 2}


class WithParameterOf(nn.Module):
    dtype: str

    @nn.compact
    def __call__(self, obs):
        gain = self.param("gain", nn.initializers.ones, (), self.dtype)
        return nn.Dense(2)(obs * gain.real), nn.Dense(1)(obs)


@pytest.mark.parametrize("dtype", ["bfloat16", "int32", "complex64"])
def test_parameters_that_adam_would_train_wrongly_are_refused(dtype):
    with pytest.raises(InvalidInputError, match=f"params.gain is {dtype}; expected float32"):
        train(PpoConfig.of(**SMALL), network=WithParameterOf(dtype))
