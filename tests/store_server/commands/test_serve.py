import os
import re
import subprocess
import sys
from dataclasses import fields
from datetime import datetime

import httpx
import pytest

from spillway import Store, TooLargeError
from store_server import cli
from store_server.api.limits import Limits
from store_server.settings import Serve
from tests.support.rest import Rest, segment
from tests.support.server import BIN


@pytest.fixture
def parse(monkeypatch):
    """The options that `serve` would be given."""

    def parse(*flags, **variables):
        given = []
        monkeypatch.setattr("store_server.serve.serve", given.append)
        monkeypatch.setattr(sys, "argv", ["spillway-store", "serve", *flags])
        for name, value in variables.items():
            monkeypatch.setenv(f"SPILLWAY_{name}", value)
        cli.main()
        return given[0]

    return parse


def test_variables_set_options_and_flags_win(parse):
    variables = {"PORT": "not a port", "MAX_ROWS": "5", "MAX_FIELDS": "5", "QUOTA_BYTES": " 7\n", "HOST": ""}
    options = parse("--port=8750", "--max-rows", "9", **variables, ALLOW_NO_TOKEN="true", SSL_CERTFILE="a.pem")
    assert (options.port, options.host, options.allow_no_token) == (8750, "127.0.0.1", True)
    assert (options.limits.max_rows, options.limits.max_fields, options.limits.quota_bytes) == (9, 5, 7)
    assert options.ssl_certfile.name == "a.pem"
    assert parse("--port", "0", ALLOW_NO_TOKEN="0").allow_no_token is False


@pytest.mark.parametrize(
    ("name", "value"),
    [("PORT", "http"), ("PORT", "65536"), ("MAX_ROWS", "0"), ("ALLOW_NO_TOKEN", "maybe"), ("LOG_LEVEL", "loud")],
)
def test_a_bad_value_names_its_variable(parse, name, value):
    with pytest.raises(SystemExit, match=f"SPILLWAY_{name} is '{value}'"):
        parse(**{name: value})


def test_so_does_one_that_fails_in_use(monkeypatch, tmp_path):
    monkeypatch.setenv("SPILLWAY_SSL_CERTFILE", str(tmp_path / "absent.pem"))
    monkeypatch.setattr(sys, "argv", ["spillway-store", "serve", "--data", str(tmp_path), "--port", "0"])
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    with pytest.raises(SystemExit, match="SPILLWAY_SSL_CERTFILE"):
        cli.main()


def test_the_help_names_every_variable(parse, capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    names = {f"SPILLWAY_{field.name.upper()}" for field in (*fields(Serve), *fields(Limits))} - {"SPILLWAY_LIMITS"}
    assert names <= set(re.findall(r"\w+", capsys.readouterr().out))


def test_a_store_runs_on_variables_alone_and_loads_no_commands_libraries(tmp_path):
    variables = {"SPILLWAY_DATA": str(tmp_path / "data"), "SPILLWAY_PORT": "0", "PYTHONPROFILEIMPORTTIME": "1"}
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            [BIN / "spillway-store", "serve"], env=os.environ | variables, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            first = process.stdout.readline()
            assert first.startswith(f"Serving {tmp_path / 'data'} at http://127.0.0.1:")
            httpx.put(f"{first.split()[-1]}/v1/datasets/run", trust_env=False, timeout=60).raise_for_status()
        finally:
            process.terminate()
    assert libraries_in((tmp_path / "log").read_text()) == {"uvicorn", "tyro"}
    assert " INFO " in (tmp_path / "log").read_text()


@pytest.mark.parametrize(("level", "shown"), [("debug", {"DEBUG", "INFO", "WARNING"}), ("warning", {"WARNING"})])
def test_the_log_has_times_and_heeds_its_level(start_server, level, shown):
    rest = Rest(start_server("--log-level", level, "--max-rows", "1"), "run")
    rest.add(segment())
    assert rest.gather([0, 1]).status_code == 413
    rest.server.stop()
    lines = rest.server.log.read_text().splitlines()
    assert {line.split()[1] for line in lines} == shown
    assert all(datetime.fromisoformat(line.split()[0]).tzinfo for line in lines)


def libraries_in(import_times):
    return set(re.findall(r"\| +(zarr|httpx|rich|obstore|tyro|uvicorn)$", import_times, re.MULTILINE))


def test_the_embedded_store_takes_limits_but_not_where_to_listen(monkeypatch, tmp_path, server, capsys):
    elsewhere = {"HOST": "::1", "PORT": server.port, "DATA": tmp_path / "no", "ALLOW_NO_TOKEN": "maybe"}
    for name, value in (elsewhere | {"SSL_CERTFILE": "no.pem", "SSL_KEYFILE": "no.pem", "MAX_ROWS": 2}).items():
        monkeypatch.setenv(f"SPILLWAY_{name}", str(value))
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with Store(data=tmp_path / "data") as store:
        with store.dataset("run").writer() as writer:
            writer.add(segment())
        with pytest.raises(TooLargeError):
            store.dataset("run").gather([0, 1, 2])
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    said = capsys.readouterr().err
    assert (libraries_in(said), " INFO " in said) == ({"uvicorn"}, False)
