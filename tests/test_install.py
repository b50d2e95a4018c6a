"""The project as others install it: from a wheel, from git, and as the store's image does."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib

import pytest
import yaml
import zarr

from spillway import Store
from tests.support.devices import run_with_four_devices
from tests.support.manual import PYTHON_VERSION, ROOT
from tests.support.rest import eventually, segment
from tests.support.server import BIN
from trainer.settings.loading import load
from trainer.settings.ppo import ActorConfig, LearnerConfig

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
CORES_PYTHONS = "3.11", "3.12", "3.13", "3.14", "3.15"


def instructions(dockerfile):
    lines = (ROOT / dockerfile).read_text().replace("\\\n", " ").splitlines()
    return [tuple(line.split(maxsplit=1)) for line in lines if line and not line.startswith("#")]


def new_environment(path, python=sys.executable):
    if not shutil.which(python) or subprocess.run([python, "--version"], capture_output=True).returncode:
        pytest.skip(f"{python} is not on PATH")  # pyenv has a program of that name for an inactive version too
    subprocess.run([python, "-m", "venv", path], check=True)
    return path / "bin"


def test_the_store_service_is_unprivileged_persistent_and_on_loopback():
    store, image = COMPOSE["services"]["store"], dict(instructions("store_server/Dockerfile"))
    assert [port.partition(":")[0] for port in store["ports"]] == ["127.0.0.1"]
    assert store["volumes"] == [f"data:{image['VOLUME']}"]
    assert image["USER"] == dict(instructions("trainer/Dockerfile"))["USER"] == "spillway"
    assert COMPOSE["services"]["trainer"]["profiles"] == ["trainer"]


def test_the_package_and_the_images_name_the_projects_python():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"] == f">={PYTHON_VERSION}"
    for folder in ("store_server", "trainer"):
        assert dict(instructions(f"{folder}/Dockerfile"))["FROM"] == f"python:{PYTHON_VERSION}-slim"


def test_make_names_the_python_that_it_needs_and_leaves_another_pythons_environment_alone(tmp_path):
    def complaint(python):
        result = subprocess.run(["make", f"PYTHON={python}", ".venv/created"], cwd=tmp_path, capture_output=True)
        assert result.returncode
        return result.stderr.decode()

    for name in ("Makefile", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    old = tmp_path / ".venv" / "bin" / "python"
    old.parent.mkdir(parents=True)
    old.write_text("#!/bin/sh\necho Python 3.11.7\n")
    old.chmod(0o755)
    assert f"needs Python {PYTHON_VERSION}" in complaint(old)
    assert f"needs Python {PYTHON_VERSION}" in complaint(tmp_path / "missing")
    assert "Move or delete it" in complaint(sys.executable)
    assert list(old.parent.iterdir()) == [old]


def test_every_dependency_is_pinned_and_the_images_are_among_them():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    assert all(re.fullmatch(r"[a-z0-9-]+==[\w.]+( ; [^/]+)?", pin) for pin in pins)
    wanted = [*project["dependencies"], *(one for extra in project["optional-dependencies"].values() for one in extra)]
    assert {re.match(r"[a-z0-9-]+", one)[0] for one in wanted} <= {pin.partition("==")[0] for pin in pins}


def test_both_distributions_name_the_same_libraries_and_entry_points():
    whole, core = (tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"] for folder in ("", "core"))

    def names(requirements):
        return {re.match(r"[a-z0-9-]+", one)[0] for one in requirements}

    assert names(core["dependencies"]) < names(whole["dependencies"])
    assert names(core["optional-dependencies"]["server"]) < names(whole["dependencies"])
    assert core["entry-points"] == whole["entry-points"]
    assert core["scripts"].items() < whole["scripts"].items()


@pytest.mark.parametrize(("service", "kind"), [("learner", LearnerConfig), ("actor", ActorConfig)])
def test_the_actors_profile_has_valid_commands(monkeypatch, service, kind):
    described = COMPOSE["services"][service]
    name, *flags = (re.sub(r"\$\{\w+:-(.*?)\}", r"\1", word) for word in described["command"])
    monkeypatch.setenv("SPILLWAY_URL", described["environment"]["SPILLWAY_URL"])
    assert (name, described["profiles"], load(kind, flags, name).dataset) == (service, ["actors"], "actors")


def test_the_gpu_file_gives_every_trainer_the_card_and_what_it_needs_for_it():
    services = yaml.safe_load((ROOT / "docker-compose.gpu.yml").read_text())["services"]
    assert services.keys() == COMPOSE["services"].keys() - {"store"}
    for service in services.values():
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
        assert "cuda" in service["build"]["args"]["EXTRAS"]


def test_compose_accepts_the_file():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and not subprocess.run([*command, "version"], capture_output=True).returncode:
            services = subprocess.check_output([*command, "--profile", "*", "config", "--services"], cwd=ROOT)
            assert set(services.split()) == {b"store", b"trainer", b"learner", b"actor"}
            files = "-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml"
            merged = yaml.safe_load(subprocess.check_output([*command, *files, "--profile", "*", "config"], cwd=ROOT))
            assert merged["services"]["actor"]["deploy"].keys() >= {"replicas", "resources"}
            return
    pytest.skip("Docker Compose is not installed")


def require_wheels(python, *wanted):
    """Building a library from its source takes headers and tools that a user is not asked to have."""
    command = BIN / "uv", "pip", "compile", "--quiet", "--only-binary", ":all:", "--python-version", python, *wanted
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.install
def test_what_make_installs_has_wheels():
    extras = [f"--extra={extra}" for extra in ("dev", "bench", "cuda")]
    require_wheels(PYTHON_VERSION, "pyproject.toml", "--constraint", "constraints.txt", *extras)


@pytest.mark.install
@pytest.mark.parametrize("python", CORES_PYTHONS)
def test_the_client_and_the_store_have_wheels(python):
    require_wheels(python, "core/pyproject.toml", "--extra=server", "--extra=s3")


@pytest.mark.install
def test_the_images_own_commands_give_a_healthy_store_without_jax(tmp_path):
    programs, source = new_environment(tmp_path / "venv"), tmp_path / "src"
    image = instructions("store_server/Dockerfile")
    for instruction, argument in image:
        words = shlex.split(argument)
        if instruction == "COPY":
            for name in words[:-1]:
                if (ROOT / name).is_dir():
                    shutil.copytree(ROOT / name, source / words[-1], symlinks=True, dirs_exist_ok=True)
                else:
                    (source / words[-1]).mkdir(parents=True, exist_ok=True)
                    shutil.copy(ROOT / name, source / words[-1])
        elif instruction == "RUN" and words[0] == "pip":
            subprocess.run([programs / "pip", *words[1:]], cwd=source, check=True)
    assert b"jax" not in subprocess.check_output([programs / "pip", "freeze", "--all"]).replace(bytes(tmp_path), b"")

    # Only the address and the data directory differ from the container's.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])

    def local(command):
        replaced = {"0.0.0.0": "127.0.0.1", "/data": str(tmp_path / "data")}
        return [programs / command[0], *(replaced.get(word, word).replace("8750", port) for word in command[1:])]

    def is_healthy():
        return not subprocess.run(local(service["healthcheck"]["test"][1:]), capture_output=True).returncode

    service = COMPOSE["services"]["store"]
    assert not is_healthy()
    with subprocess.Popen(local(json.loads(dict(image)["ENTRYPOINT"]) + service["command"]), cwd=tmp_path) as process:
        try:
            eventually(is_healthy, 60)
            with Store(f"http://127.0.0.1:{port}") as store:
                with store.dataset("d").writer() as writer:
                    writer.add(segment())
                assert store.dataset("d").gather([11]).data["tag"].tolist() == [302]
        finally:
            process.terminate()


@pytest.mark.install
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job_learns_outside_the_checkout(tmp_path, origin):
    programs = new_environment(tmp_path / "venv")
    package = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        subprocess.run([programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("spillway_rl-*.whl")
    subprocess.run([programs / "pip", "install", "--constraint", ROOT / "constraints.txt", package], check=True)
    subprocess.run([programs / "spillway-train", "ppo", "--total-steps", "200000"], cwd=tmp_path, check=True)
    (summary,) = tmp_path.glob("runs/*/summary.json")
    assert json.loads(summary.read_text())["final_return"] > 4


@pytest.mark.install
def test_the_oldest_libraries_allowed_train_resume_and_export(tmp_path):
    """pip keeps any version that a user already has, if it is allowed."""
    programs = new_environment(tmp_path / "venv")
    install = BIN / "uv", "pip", "install", "--python", programs / "python"
    oldest = "--resolution", "lowest-direct", "--only-binary", ":all:", "--requirement", ROOT / "pyproject.toml"
    subprocess.run([*install, *oldest], check=True)
    subprocess.run([*install, "--no-deps", ROOT], check=True)
    for line in (
        "spillway-train ppo --pack --total-steps 8192 --dataset old --out run",
        "spillway-train ppo --resume --total-steps 16384 --out run",
        "spillway-store export old exported --data run",
        "python -c 'import flax.nnx'",
    ):
        program, *arguments = shlex.split(line)
        subprocess.run([programs / program, *arguments], cwd=tmp_path, check=True)
    assert zarr.open_group(tmp_path / "exported", mode="r")["obs"][:].any()


@pytest.mark.install
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_client_fits_into_an_old_project(server, name, tmp_path, origin):
    programs = new_environment(tmp_path / "venv", "python3.11")
    package = f"git+{ROOT.as_uri()}#subdirectory=core"
    if origin == "wheel":
        subprocess.run([programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT / "core"], check=True)
        (package,) = tmp_path.glob("spillway_core-*.whl")
    subprocess.run([programs / "pip", "install", "numpy==1.26.*", package], check=True)
    installed = [
        one["name"] for one in json.loads(subprocess.check_output([programs / "pip", "list", "--format=json"]))
    ]
    assert (len(installed) <= 15, "jax" in installed) == (True, False)

    project = shutil.copytree(ROOT / "tests" / "support" / "old_project", tmp_path / "project")
    subprocess.run([programs / "python", project / "with_numpy.py", server.url, name], check=True)
    refusal = subprocess.run([programs / "spillway-store", "serve"], capture_output=True, text=True)
    assert (refusal.returncode, refusal.stderr.count("\n")) == (1, 1)
    assert "pip install 'spillway-core[server]'" in refusal.stderr

    subprocess.run([programs / "pip", "install", "numpy==1.26.*", "jax==0.4.38", "spillway-core[server]"], check=True)
    subprocess.run([programs / "python", project / "with_jax.py", "0.4.38", "1.26"], check=True)


@pytest.mark.install
@pytest.mark.parametrize(("python", "jax"), [("python3.11", "0.9.2"), ("python3.15", "0.12.2")], ids=["old", "new"])
def test_the_client_works_with_a_python_and_a_jax_that_the_trainer_does_not_allow(tmp_path, python, jax):
    programs = new_environment(tmp_path / "venv", python)
    subprocess.run([programs / "pip", "install", f"jax=={jax}", f"{ROOT / 'core'}[server]"], check=True)
    script = ROOT / "tests" / "support" / "old_project" / "with_jax.py"
    subprocess.run([programs / "python", "-W", "error::DeprecationWarning", script, jax, "2."], check=True)

    tools = "httpx", "hypothesis", "platformdirs", "psutil", "pytest"
    subprocess.run([programs / "pip", "install", "--constraint", ROOT / "constraints.txt", *tools], check=True)
    depending_on_jax = "tests/devices/check_client.py", "tests/devices/check_offload.py"
    depending_on_python = "tests/spillway/client/test_endings.py", "tests/spillway/client/test_processes.py"
    run_with_four_devices(*depending_on_jax, *depending_on_python, python=programs / "python")
