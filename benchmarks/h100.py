"""XLA's GPU compiler, aimed at an H100 that need not be there. It needs the `cuda` extra, and can run nothing."""

from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
from jax._src import compiler
from jax.experimental import topologies
from jax.interpreters import mlir
from jax.sharding import make_single_device_sharding

from spillway.client.codecs import limits
from spillway.client.codecs.nvcomp import Nvcomp

MEMORY_BYTES = 84_929_347_584
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY_BYTES,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


@dataclass(frozen=True)
class Buffers:
    """What XLA assigned to a program, in bytes."""

    outputs: int
    scratch: int
    program: str
    """As text, after XLA has optimised it."""


class H100:
    """Make it with JAX_PLATFORMS=cpu, or JAX's CUDA plug-in would look for a driver."""

    def __init__(self) -> None:
        facts = " ".join(f"{name}: {value}" for name, value in _CARD.items())
        target = (
            'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
            "dnn_version_info { major: 9 minor: 7 } "
            f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {facts} }}"
        )
        jax.devices()  # which finds the plug-in
        (device,) = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices
        self._sharding = make_single_device_sharding(device)
        self._compiled: dict[str, Buffers] = {}

    def place(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._sharding), tree)

    def compile(self, function: Any, *arguments: Any) -> Buffers:
        """`function` is jitted, and its arrays are `place`d."""
        # Lowering a Python callback asks for the GPU's backend, and then makes no use of it.
        with mock.patch.object(mlir.ModuleContext, "get_backend", return_value=jax.devices()[0].client):
            lowered, load = function.lower(*arguments), compiler.backend_compile_and_load

        def without_callbacks(*given: Any) -> Any:
            return load(*given[:4], ())  # with no device, XLA has nowhere to register them

        if (text := lowered.as_text()) not in self._compiled:
            with mock.patch.object(compiler, "backend_compile_and_load", without_callbacks):
                compiled = lowered.compile()
            sizes = compiled.memory_analysis()
            outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            self._compiled[text] = Buffers(outputs, sizes.temp_size_in_bytes, compiled.as_text())
        return self._compiled[text]


class DriverlessNvcomp(Nvcomp):
    """The real library's sizes, except the scratch for compressing: that it gives only on a GPU."""

    def __init__(self) -> None:
        from nvidia.libnvcomp import load_library

        calls = "cuInit", "cuLibraryLoadData", "cuLibraryGetKernel"
        super().__init__(load_library(), mock.Mock(**{f"{name}.return_value": 0 for name in calls}))

    def scratch_bytes(self, direction: str, count: int, row_bytes: int) -> int:
        if direction == "Compress":
            return limits.expected_scratch(direction, count, row_bytes)
        return super().scratch_bytes(direction, count, row_bytes)
