import ast
from pathlib import Path

import pytest

import trainer
from trainer import envs, offload

ROOT = Path(__file__).parent.parent


def imports_under(folder):
    found = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert found
    return found


def within(names, *packages):
    return {name for name in names if any(f"{name}.".startswith(f"{package}.") for package in packages)}


def test_the_server_imports_neither_jax_nor_the_trainer():
    assert not within(imports_under("store_server"), "jax", "flax", "optax", "trainer")


@pytest.mark.parametrize(
    ("folder", "package", "allowed"),
    [
        ("trainer", "store_server", ["protocol"]),
        ("store_server/protocol", "store_server", ["protocol"]),
        ("store_server/storage", "store_server", ["protocol", "storage"]),
        ("store_server/sampling", "store_server", ["protocol", "storage", "sampling"]),
        ("store_server/monitoring", "store_server", ["protocol", "storage", "monitoring"]),
        ("store_server/api", "store_server", ["protocol", "storage", "sampling", "monitoring", "api"]),
        ("trainer/client", "trainer", ["client"]),
        ("trainer/offload", "trainer", ["client", "offload"]),
        ("trainer/envs", "trainer", ["envs"]),
        ("trainer/settings", "trainer", ["settings"]),
        ("trainer/learning", "trainer", ["offload", "settings", "learning"]),
    ],
)
def test_a_layer_imports_only_those_below_it(folder, package, allowed):
    used = within(imports_under(folder), package)
    assert used == within(used, *(f"{package}.{layer}" for layer in allowed))


def test_the_public_names():
    errors = [
        "Conflict",
        "Damaged",
        "Forbidden",
        "Gone",
        "InvalidInput",
        "NotFound",
        "NotReady",
        "StoreFull",
        "TooLarge",
        "Unauthorized",
    ]
    errors = {f"{name}Error" for name in (*errors, "Unavailable", "Spillway")}
    assert set(trainer.__all__) == errors | {"Batch", "Dataset", "Retention", "Store", "Writer"}
    assert all(issubclass(getattr(trainer, name), trainer.SpillwayError) for name in errors)
    assert offload.__all__ == ["Plan", "Rollout", "plan", "scan"]
    assert envs.__all__ == ["Actions", "Envs", "Step", "make_envs"]
