import gc
import os
import signal
import sys
import uuid

import pytest
from hypothesis import settings

from spillway import Store
from tests.support.proxy import Proxy
from tests.support.rest import Rest
from tests.support.server import Server

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# The developer's own store must not be touched, and child trainers need room on the GPU.
for variable in [name for name in os.environ if name.startswith("SPILLWAY_")]:
    del os.environ[variable]
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or its idle threads spin for a while in each of the many child processes
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many child processes would compile the project
os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children

if sys.version_info >= (3, 12):  # an older Python cannot read the trainer, and tests only spillway-core
    from trainer.compilation_cache import use_a_compilation_cache

    use_a_compilation_cache()  # workers, child trainers and later runs of the tests share what they compile


def pytest_collection_finish():
    """Imports and tracing make millions of objects, and searching them for cycles again and again is slow."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU's tests if there is none")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("store"))
    yield server
    server.stop()
    assert "Traceback" not in server.log.read_text(), server.log.read_text()


@pytest.fixture
def start_server(tmp_path):
    """For a test that needs a store of its own."""
    started = []

    def start(*flags, **options):
        started.append(Server(tmp_path / "data", *flags, **options))
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def rest(server, name):
    return Rest(server, name)


@pytest.fixture
def store(server):
    with Store(server.url) as store:
        yield store


@pytest.fixture
def dataset(store, name):
    return store.dataset(name)


@pytest.fixture
def proxy(server):
    proxy = Proxy(server)
    yield proxy
    proxy.close()


@pytest.fixture(scope="session")
def gpu(pytestconfig):
    import jax

    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        if pytestconfig.getoption("require_gpu"):
            raise
        pytest.skip("JAX has no NVIDIA GPU")
