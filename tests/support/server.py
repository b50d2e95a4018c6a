"""A real store process on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import httpx

BIN = Path(sys.executable).parent


class Server:
    def __init__(self, data, *flags, token=None):
        self.data, self._flags, self._token = Path(data), flags, token
        self.port = 0
        self.start()

    def start(self):
        """Also for a restart, which keeps the port."""
        self.process = subprocess.Popen(
            [BIN / "spillway-store", "serve", "--data", self.data, "--port", str(self.port), *self._flags],
            env=os.environ | {"SPILLWAY_TOKEN": self._token or ""},
            stdout=subprocess.PIPE,
            text=True,
        )
        with self.process.stdout as output:
            self.url = output.readline().split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self.http.get("/healthz").raise_for_status()

    def stop(self):
        self.http.close()
        self.process.terminate()
        return self.process.wait(30)

    def kill(self):
        self.http.close()
        self.process.kill()
        self.process.wait()


def run(*command, **options):
    """One of the project's commands, to its end."""
    program, *arguments = map(str, command)
    return subprocess.run([BIN / program, *arguments], capture_output=True, text=True, timeout=600, **options)
