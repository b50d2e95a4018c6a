"""Training in this process, and as the command."""

import contextlib
import io
import json
import subprocess
import sys
from unittest import mock

import jax
import psutil

from tests.support.manual import ROOT
from tests.support.server import BIN
from trainer import cli
from trainer.envs.opening import open_envs
from trainer.ppo.training import Ppo
from trainer.settings.ppo import PpoConfig

TOYS = "tests.support.toy_envs"


def envs_of(config):
    with open_envs(config.env, config.num_envs, config.mask_actions) as envs:
        return envs


def trained(storage="device", **settings):
    config = PpoConfig.of(**settings)
    config.check()
    ppo = Ppo(config, envs_of(config), storage)
    state = ppo.init()
    for iteration in range(config.iterations):
        state, _ = jax.block_until_ready(ppo.iterate(state, iteration))
    return ppo, state


def command(*arguments):
    """What `spillway-train` prints, without the seconds that a new process takes. A refusal is a SystemExit."""
    printed = io.StringIO()
    argv = ["spillway-train", *map(str, arguments)]
    with mock.patch.multiple(sys, argv=argv, unraisablehook=sys.unraisablehook), contextlib.redirect_stdout(printed):
        cli.main()
    return printed.getvalue()


def summary_in(out):
    return json.loads((out / "summary.json").read_text())


@contextlib.contextmanager
def started(*arguments, program=BIN / "spillway-train", **options):
    with subprocess.Popen([program, *map(str, arguments)], cwd=ROOT, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def own_store_of(trainer):
    """A trainer also has multiprocessing's resource tracker as a child."""
    (store,) = (child for child in psutil.Process(trainer.pid).children() if "store_server.embedded" in child.cmdline())
    return store
