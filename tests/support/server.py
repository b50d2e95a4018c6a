"""A real store process on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import httpx

BIN = Path(sys.executable).parent
STORE = [sys.executable, "-m", "store_server.cli"]  # the GPU's tests also run in a checkout that is not installed


class Server:
    def __init__(self, data, *flags, env=None, wrapper=(), verify=True):
        self.data, self._flags, self._env, self._wrapper, self._verify = Path(data), flags, env or {}, wrapper, verify
        self.log = self.data.with_name(f"{self.data.name}.log")
        self.port = 0
        self.start()

    def start(self):
        """Also for a restart, which keeps the port."""
        log = self.log.open("a")
        self.process = subprocess.Popen(
            [
                *self._wrapper,
                *STORE,
                "serve",
                "--data",
                self.data,
                "--port",
                str(self.port),
                *self._flags,
            ],
            env=os.environ | self._env,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        log.close()
        with self.process.stdout as output:
            announcement = output.readline()
        assert announcement, self.log.read_text()
        self.url = announcement.split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, trust_env=False, verify=self._verify, timeout=60)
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
