"""Tests that need several devices. JAX fixes their number at its start, so these run in a process of their own."""

import os
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import AxisType

from tests.support.manual import ROOT


def run_with_four_devices(*arguments, python=sys.executable):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1500)
    assert result.returncode == 0, result.stdout + result.stderr


def mesh_of(count, kind="automatic"):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    return jax.sharding.Mesh(np.array(jax.devices()[:count]), ("data",), axis_types=(axis_type,))


def shard_shape(array):
    return array.sharding.shard_shape(array.shape)
