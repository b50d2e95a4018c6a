import importlib.util
import os
import subprocess
import sys

import pytest

from tests.support.manual import ROOT
from trainer.deferring import deferring

DRAWING_PONG = """
import sys

import trainer.envs
import gymnax
import jax

assert "seaborn" not in sys.modules
env, params = gymnax.make("Pong-misc")
image = env.render(env.reset(jax.random.key(0), params)[1], params)
assert image.get_array().size and sys.modules["seaborn"].__file__
"""


def test_seaborn_is_loaded_only_when_gymnax_draws_with_it():
    result = subprocess.run([sys.executable, "-c", DRAWING_PONG], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def test_writing_metrics_loads_neither_pytorch_nor_a_cloud_client(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was loaded')")
    script = (
        "import pathlib, sys, numpy, trainer.runs.metrics as metrics;"
        "log = metrics.MetricsLog(pathlib.Path(), [{}], 0); log.write(1, 1, numpy.ones(1), {}, {}); log.close();"
        "assert 'google.cloud.storage' not in sys.modules"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT]))}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True, timeout=120)
    (events,) = (tmp_path / "tensorboard").iterdir()
    assert b"return" in events.read_bytes()


@pytest.fixture
def slow_module(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    yield "slow_module"
    sys.modules.pop("slow_module", None)


def test_a_module_that_is_used_at_once_is_imported_and_stays(slow_module):
    with deferring(slow_module):
        assert __import__(slow_module).VALUE == 7
    assert sys.modules[slow_module].__file__.endswith("slow_module.py")


def test_a_module_that_was_there_before_is_left_alone(slow_module):
    real = __import__(slow_module)
    with deferring(slow_module):
        assert __import__(slow_module) is real
    assert sys.modules[slow_module] is real


def test_others_can_still_tell_whether_a_module_is_installed(slow_module):
    with deferring(slow_module), deferring("absent_module"), deferring("absent_package.module"):
        assert importlib.util.find_spec(slow_module).origin.endswith("slow_module.py")
        with pytest.raises(ModuleNotFoundError):
            __import__("absent_module")
    assert slow_module not in sys.modules
