import ast
import graphlib
import subprocess
import sys

import pytest

import spillway
import spillway.protocol
import trainer
from spillway import offload
from tests.support.manual import ROOT
from trainer import envs

PACKAGES = "spillway", "store_server", "trainer"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}
# Each layer, and the others that it may import.
LAYERS = {
    "spillway.protocol": "",
    "spillway.client": "spillway.protocol",
    "spillway.offload": "spillway.protocol spillway.client",
    "spillway.formats": "spillway.protocol spillway.client",
    "store_server.storage": "spillway.protocol",
    "store_server.zarr_codec": "spillway.protocol store_server.storage",
    "store_server.episodes": "spillway.protocol store_server.storage",
    "store_server.sampling": "spillway.protocol store_server.storage store_server.episodes",
    "store_server.monitoring": "spillway.protocol store_server.storage",
    "store_server.api": (
        "spillway.protocol store_server.storage store_server.episodes store_server.sampling store_server.monitoring"
    ),
    "store_server.connections": "",
    "store_server.settings": "spillway.protocol store_server.api",
    "store_server.serve": (
        "spillway.protocol store_server.storage store_server.api store_server.connections store_server.settings"
    ),
    "store_server.commands": "spillway store_server.storage store_server.api store_server.settings store_server.serve",
    "store_server.extra": "",
    "store_server.cli": "store_server.commands store_server.extra",
    "store_server.embedded": "store_server.commands store_server.settings store_server.serve store_server.extra",
    "trainer.offload": "spillway",
    "trainer.deferring": "",
    "trainer.cache_key": "",
    "trainer.interrupts": "",
    "trainer.envs": "spillway trainer.deferring trainer.cache_key",
    "trainer.settings": "spillway",
    "trainer.learning": "spillway trainer.settings",
    "trainer.ppo": "spillway trainer.cache_key trainer.envs trainer.settings trainer.learning",
    "trainer.dqn": "spillway trainer.envs trainer.settings trainer.learning",
    "trainer.registry": "trainer.settings trainer.learning",
    "trainer.runs": (
        "spillway trainer.deferring trainer.envs trainer.settings trainer.learning trainer.ppo trainer.dqn "
        "trainer.registry trainer.interrupts"
    ),
    "trainer.actors": (
        "spillway trainer.envs trainer.settings trainer.learning trainer.ppo trainer.runs trainer.interrupts"
    ),
    "trainer.library": "spillway trainer.settings trainer.interrupts trainer.learning trainer.registry trainer.runs",
    "trainer.compilation_cache": "",
    "trainer.cli": (
        "spillway trainer.settings trainer.registry trainer.runs trainer.actors trainer.library "
        "trainer.compilation_cache trainer.interrupts"
    ),
}


def imports_of(module):
    """Full dotted names, also those inside functions and those for type checkers."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
    return found


def within(names, *packages):
    return {name for name in names if any(f"{name}.".startswith(f"{package}.") for package in packages)}


def imports_under(package):
    return set().union(*map(imports_of, within(MODULES, package)))


def test_every_module_is_in_a_layer():
    assert MODULES.keys() - within(MODULES, *LAYERS) == set(PACKAGES)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    used = within(imports_under(layer), *PACKAGES)
    assert used == within(used, layer, *LAYERS[layer].split())


def test_no_modules_import_each_other_in_a_cycle():
    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {module: set(map(module_of, within(imports_of(module), *PACKAGES))) for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_no_module_imports_anothers_private_name():
    """Ruff's rule SLF001 holds the same for attributes."""
    names = within(set().union(*map(imports_of, MODULES)), *PACKAGES)
    assert not [name for name in names if name.rpartition(".")[2].startswith("_")]


def test_the_store_imports_no_jax_and_the_client_only_what_spillway_core_brings():
    assert not within(imports_under("store_server"), "jax", "flax", "optax", "httpx", "http.client")
    libraries = {name.partition(".")[0] for name in imports_under("spillway")} - sys.stdlib_module_names
    only_when_used = {"jax", "nvidia", "torch", "minari", "gymnasium"}
    assert libraries - only_when_used == {"spillway", "numpy", "ml_dtypes", "numcodecs", "xxhash", "zstandard"}
    program = "import spillway.formats, sys; print(*sys.modules)"
    assert not only_when_used & set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_the_trainer_uses_only_public_names_of_spillway():
    modules = spillway, offload, spillway.protocol
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__} | {"spillway.offload"}
    assert within(imports_under("trainer"), "spillway") <= public


def test_the_public_names():
    errors = (
        "Conflict Damaged Forbidden Gone InvalidInput NotFound NotReady StoreFull TooLarge Unauthorized Unavailable"
    )
    errors = {f"{name}Error" for name in (*errors.split(), "Spillway")}
    assert set(spillway.__all__) == errors | {"Batch", "Dataset", "Retention", "Store", "Writer"}
    assert all(issubclass(getattr(spillway, name), spillway.SpillwayError) for name in errors)
    assert all(getattr(trainer, name) is getattr(spillway, name) for name in spillway.__all__)
    assert set(trainer.__all__) - set(spillway.__all__) == {"PpoConfig", "train"}
    assert offload.__all__ == ["Plan", "Rollout", "Spill", "plan", "scan"]
    assert spillway.formats.__all__ == ["read"]
    assert envs.__all__ == ["Actions", "Envs", "Step", "make_envs"]


def test_offload_is_one_module_under_both_names():
    program = (
        "import spillway, trainer.offload; from trainer import offload; from trainer.offload import scan;"
        "assert offload is trainer.offload is spillway.offload and scan is offload.scan"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
