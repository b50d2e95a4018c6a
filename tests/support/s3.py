"""SeaweedFS, a real S3-compatible server, on loopback."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.rest import eventually

BUCKET = "exports"
_KEY, _SECRET = "test-key", "test-secret"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def point_clients_at(endpoint, monkeypatch):
    """With an endpoint and keys of its own, a client looks nowhere else for either."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": _KEY, "SECRET_ACCESS_KEY": _SECRET, "REGION": "us-east-1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)


@contextmanager
def s3_server(folder, monkeypatch):
    """It has one empty bucket, and the environment leads clients to it."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`) is not on PATH")
    with ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in _PORTS}
    identity = {"name": "test", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = ports | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": "127.0.0.1",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.raftHashicorp": "true",  # the default takes many seconds to elect its only member
        "master.electionTimeout": "1s",
        "master.volumeSizeLimitMB": 64,
        "volume.minFreeSpace": 0,
        "dir": ".",
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        "s3.config": "s3.json",
    }
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    endpoint, filer = (f"http://127.0.0.1:{ports[name]}" for name in ("s3.port", "filer.port"))
    point_clients_at(endpoint, monkeypatch)
    log = folder / "weed.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as process,
        httpx.Client(trust_env=False, timeout=30) as http,
    ):

        def is_ready():
            assert process.poll() is None, log.read_text()
            try:
                return http.get(f"{endpoint}/healthz").is_success
            except httpx.TransportError:
                return False

        try:
            eventually(is_ready, 90)
            http.post(f"{filer}/buckets/{BUCKET}/").raise_for_status()
            yield
        finally:
            process.kill()
            for name in ("master", "volume", "filer", "s3"):  # no flag moves these
                Path(f"/tmp/seaweedfs-{name}-grpc-{ports[f'{name}.port.grpc']}.sock").unlink(missing_ok=True)
