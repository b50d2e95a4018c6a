"""Both images, built from their Dockerfiles and run as docker-compose.yml says, with no container engine.

It needs root, Debian's `buildah`, `mmdebstrap` and `iproute2`, and the project's Python outside /usr.
If the tests' own is inside, name another as IMAGE_PYTHON.
No registry is asked: the base image is a stand-in, made of a minimal Debian and that Python.
"""

import json
import os
import ssl
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.support.manual import PYTHON_VERSION, ROOT
from tests.support.rest import eventually

pytestmark = pytest.mark.images

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
PYTHONS_LIBRARIES = "ca-certificates,libbz2-1.0,libexpat1,libffi8,liblzma5,libsqlite3-0,libssl3,libstdc++6,libuuid1"


class Buildah:
    def __init__(self, folder):
        self._program = ["buildah", "--root", folder / "root", "--runroot", folder / "run", "--storage-driver", "vfs"]
        self._environment = os.environ | {"BUILDAH_ISOLATION": "chroot"}

    def __call__(self, *words):
        return subprocess.check_output([*self._program, *words], cwd=ROOT, env=self._environment, text=True).strip()

    def start(self, network, container, command, variables=(), **options):
        flags = [f"--env={variable}" for variable in variables]
        run = [*self._program, "run", *flags, container, "--", *command]
        ending_with_it = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        return subprocess.Popen([*network, *ending_with_it, *run], env=self._environment, text=True, **options)

    def entrypoint(self, container):
        return json.loads(self("inspect", container))["OCIv1"]["config"]["Entrypoint"]


def make_base_image(buildah, folder):
    python = os.environ.get("IMAGE_PYTHON", sys.executable)
    prefix = subprocess.check_output([python, "-c", "import sys; print(sys.base_prefix)"], text=True).strip()
    assert prefix != "/usr", "IMAGE_PYTHON must have a folder of its own, as pyenv's and uv's do"
    release = dict(line.split("=", 1) for line in Path("/etc/os-release").read_text().splitlines())["VERSION_CODENAME"]
    debian = ["mmdebstrap", "--variant=apt", f"--include={PYTHONS_LIBRARIES},passwd", release, folder / "debian.tar"]
    subprocess.run(debian, check=True)
    base = buildah("from", "scratch")
    buildah("add", base, folder / "debian.tar", "/")
    buildah("copy", base, prefix, "/usr/local")
    buildah("copy", base, ssl.get_default_verify_paths().cafile, "/etc/host-certificates.pem")  # for a pip mirror
    buildah(
        "config",
        "--env",
        "PATH=/usr/local/bin:/usr/sbin:/usr/bin",
        "--env",
        "PIP_CERT=/etc/host-certificates.pem",
        base,
    )
    name = f"python{PYTHON_VERSION}"
    only_pip = f"rm -r /usr/local/lib/{name}/site-packages/* && {name} -m ensurepip --default-pip"
    buildah("run", base, "--", "sh", "-c", f"ldconfig && ln -sf {name} /usr/local/bin/python && {only_pip}")
    return buildah("commit", "--rm", "--quiet", base, "stand-in")


@contextmanager
def loopback_only():
    """The start of a command that runs in a new network namespace, which ends with this block or this process."""
    holding = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && cat"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


def test_the_trainers_image_learns_through_the_stores(tmp_path):
    buildah, containers = Buildah(tmp_path), {}
    base = make_base_image(buildah, tmp_path)
    for name, arguments in {"store": [], "trainer": ["--build-arg", "EXTRAS=[atari,craftax]"]}.items():
        build = SERVICES[name]["build"]
        recipe = "--from", base, "--file", build["dockerfile"], *arguments
        buildah("build", "--pull-never", *recipe, "--tag", name, build["context"])
        containers[name] = buildah("from", "--pull-never", "--add-host", "store:127.0.0.1", name)
    store, trainer = containers.values()
    installed = buildah("run", store, "--", "pip", "freeze")
    assert ("spillway-core" in installed, "jax" in installed) == (True, False)
    assert buildah("run", store, "--", "id", "-un") == buildah("run", trainer, "--", "id", "-un") == "spillway"
    for env in ("Craftax-Classic-Pixels-v1", "ALE/Pong-v5"):
        buildah("run", trainer, "--", "python", "-c", f"from trainer.envs import make_envs; make_envs({env!r}, 1)")

    def output_of(container, *command, variables=()):
        running = buildah.start(network, container, command, variables, stdout=subprocess.PIPE)
        output = running.communicate()[0]
        return None if running.returncode else output

    serve = [*buildah.entrypoint(store), *SERVICES["store"]["command"]]
    with loopback_only() as network, buildah.start(network, store, serve) as serving:
        try:
            eventually(lambda: output_of(store, *SERVICES["store"]["healthcheck"]["test"][1:]) is not None, 120)
            url = [f"SPILLWAY_URL={SERVICES['trainer']['environment']['SPILLWAY_URL']}"]
            flags = "--env", "Breakout-MinAtar", "--pack", "--total-steps", "200000", "--out", "runs/one"
            assert output_of(trainer, *buildah.entrypoint(trainer), "ppo", *flags, variables=url)
            summary = json.loads(output_of(trainer, "cat", "runs/one/summary.json"))
            (dataset,) = json.loads(output_of(store, "spillway-store", "ls", "--json"))
        finally:
            serving.kill()
    assert (summary["final_return"] > 4, summary["packed"]) == (True, True)
    assert (dataset["name"], dataset["zarr_path"]) == (summary["dataset"], f"/data/zarr/{summary['dataset']}")
