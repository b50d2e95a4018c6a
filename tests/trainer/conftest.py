import jax
import pytest


@pytest.fixture
def on_the_cpu():
    if jax.default_backend() != "cpu":
        pytest.skip("only the CPU promises the same bits")
