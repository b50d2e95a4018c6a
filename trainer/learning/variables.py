"""Which of a Flax network's variables are trained. The others, such as constants, stay as they were initialised."""

from typing import Any

import jax

from spillway import InvalidInputError

_TRAINABLE_DTYPES = "float32", "float64"  # narrower ones round Adam's steps away, and complex ones step the wrong way


def trained_variables(variables: Any) -> dict[str, Any]:
    return {collection: values for collection, values in variables.items() if _is_trained(collection)}


def trained_part(policy: Any) -> Any:
    """Of PPO's policy, which has a normaliser beside its variables, or of DQN's, which is its variables."""
    if hasattr(policy, "params"):
        return policy._replace(params=trained_variables(policy.params))
    return trained_variables(policy)


def require_trainable(variables: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(trained_variables(variables)):
        if leaf.dtype.name not in _TRAINABLE_DTYPES:
            raise InvalidInputError(
                f"the network's {jax.tree_util.keystr(path, simple=True, separator='.')} is {leaf.dtype}; expected "
                "float32. A layer may still compute in another dtype, and a constant belongs in another collection"
            )


def _is_trained(collection: str) -> bool:
    if collection == "params":
        return True
    from flax import nnx  # slow to import, and most networks have no other collection

    try:  # NNX gives each subclass of Param, such as LoRAParam, a collection of its own
        return issubclass(nnx.variable_type_from_name(collection), nnx.Param)
    except ValueError:  # it is one of Linen's
        return False
