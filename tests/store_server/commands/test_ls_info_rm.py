import json
import os
import re
import socket
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.rest import Rest, segment
from tests.support.server import run

HOSTILE = "[bold red]x[/] :smile: \x1b]0;title\x07\x9b2J\u202e\n"
SHOWN = r"[bold red]x[/] :smile: \x1b]0;title\x07\x9b2J\u202e\n"


@pytest.fixture
def filled(rest):
    for tag in range(3):
        rest.add(segment(tag), iteration=tag // 2, writer="ab"[tag % 2])
    return rest


def row_of(table, first):
    (row,) = [line.split() for line in table.splitlines() if line.split()[:1] == [first]]
    return row


def test_asking_a_running_store_does_not_wait_for_the_servers_libraries(server, filled):
    result = run("spillway-store", "ls", "--store", server.url, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +([\w.]+)$", result.stderr, re.MULTILINE))
    assert filled.name in result.stdout
    assert imported & {"tyro", "fastapi", "uvicorn"} == {"tyro"}


def test_ls_and_info_give_tables_and_json(command, filled, server):
    empty = Rest(server, f"{filled.name}-{'long' * 25}")
    empty.declare()
    assert row_of(command("ls"), filled.name)[1:3] == ["3", "36"]
    assert row_of(command("ls"), empty.name)[1:3] == ["0", "0"]
    assert filled.info() in json.loads(command("ls", "--json"))
    assert row_of(command("ls", filled.name), "2")[:7] == ["2", "a", "-", "4", "3", "1", "-"]
    assert [one["id"] for one in json.loads(command("ls", filled.name, "--writer", "a", "--json"))] == [0, 2]
    assert (command("ls", empty.name), command("ls", empty.name, "--json")) == ("No segments.\n", "[]\n")

    assert json.loads(command("info", filled.name, "--json")) == filled.info()
    assert row_of(command("info", filled.name), "obs") == ["obs", "float32", "(8,", "10)", "320", "bytes", "wide"]
    assert row_of(command("info", empty.name), "Rows") == ["Rows", "0"]
    assert "no dataset" in command("info", "absent", fails=True)


def test_info_shows_statistics_on_request(command, rest):
    rest.declare()
    assert json.loads(command("info", rest.name, "--statistics", "--json"))["statistics"] == []
    rest.add({"reward": np.array([[1.0, 4.0, np.nan]])})
    last = command("info", rest.name, "--statistics").splitlines()[-1]
    assert last.split()[:9] == ["reward", "1", "4", "2.5", "1.5", "1", "3", "of", "3"]
    assert json.loads(command("info", rest.name, "--statistics", "--json"))["statistics"][0]["mean"] == 2.5


def test_users_text_stays_text(command, rest):
    rest.declare(attrs={HOSTILE: HOSTILE})
    rest.add({"[link=x]a[/link]": np.ones((1, 1))}, writer=HOSTILE)
    info, listing = command("info", rest.name), command("ls", rest.name)
    assert (SHOWN in info, "[link=x]a[/link]" in info, SHOWN in listing) == (True, True, True)
    as_json, complaint = command("info", rest.name, "--json"), command("import", HOSTILE, fails=True)
    assert json.loads(as_json)["attrs"] == {HOSTILE: HOSTILE}
    assert SHOWN in complaint
    assert (info + listing + as_json + complaint).replace("\n", "").isprintable()


def test_rm_deletes_what_was_chosen(command, filled):
    assert "Deleted 1 of the 3 segments" in command("rm", filled.name, "--iteration", 0, "--writer", "b", "--yes")
    assert json.loads(command("rm", filled.name, "--segments", 0, "--yes", "--json"))["segments"] == 1
    assert filled.segment_ids() == [2]
    command("rm", filled.name, "--yes")
    assert filled.request("GET").status_code == 404


@pytest.mark.parametrize(
    "words",
    [
        ["{}"],
        ["{}", "--segments", "--yes"],
        ["{}", "--yes", "--iteration"],
        ["{}", "--iteration", "--yes"],
        ["{}", "--iteration", "None", "--yes"],
        ["{}", "--segments", "None", "--yes"],
        ["{}", "--writer", "None", "--yes"],
        ["{}", "--writer", "", "--yes"],
        ["{}", "--segments", "0", "9", "--yes"],
        ["{}", "0", "--yes"],
        ["{}/segments/0", "--yes"],
        ["{}?", "--yes"],
        ["", "--yes"],
    ],
    ids=" ".join,
)
def test_a_slip_deletes_nothing(command, filled, words):
    command("rm", *(word.format(filled.name) for word in words), fails=True)
    assert filled.segment_ids() == [0, 1, 2]


def test_on_a_terminal_rm_asks_for_the_name(on_terminal, filled):
    declined = on_terminal("rm", filled.name, typed="y\n")
    assert (declined.status, "with its 3 segments" in declined.shown, filled.segment_ids()) == (1, True, [0, 1, 2])
    assert on_terminal("rm", filled.name, typed=f"{filled.name}\n").status == 0
    assert filled.request("GET").status_code == 404


def test_progress_shows_only_on_a_terminal(on_terminal, command, filled, tmp_path, monkeypatch):
    assert "100%" in on_terminal("export", filled.name, tmp_path / "a").shown
    assert "100%" in on_terminal("import", tmp_path / "a", "--dataset", f"{filled.name}-copy").shown
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b" not in command("export", filled.name, tmp_path / "b")


def test_tokens_proxies_and_verifys_progress(command, on_terminal, start_server, monkeypatch, tmp_path):
    guarded = start_server(env={"SPILLWAY_TOKEN": "writes", "SPILLWAY_READ_TOKEN": "reads"})
    guarded.http.headers["Authorization"] = "Bearer writes"
    Rest(guarded, "run").add(segment())
    assert "set SPILLWAY_TOKEN" in command("ls", store=guarded, fails=True)
    monkeypatch.setenv("SPILLWAY_DATA", str(guarded.data))
    assert "Checking run" in on_terminal("verify").shown

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nowhere = SimpleNamespace(url=f"http://127.0.0.1:{unused.getsockname()[1]}")
        assert f"no answer from a store at {nowhere.url}" in command("ls", store=nowhere, fails=True)
        variables = {"SPILLWAY_TOKEN": "reads\n", "SPILLWAY_URL": nowhere.url, "http_proxy": nowhere.url}
        for variable, value in (variables | {"no_proxy": "", "NO_PROXY": ""}).items():
            monkeypatch.setenv(variable, value)
        command("export", "run", tmp_path / "out", store=guarded)
        assert "can only read" in command("rm", "run", "--yes", store=guarded, fails=True)
    with_secret = SimpleNamespace(url=guarded.url.replace("//", "//me:secret@"))
    assert "secret" not in command("ls", store=with_secret, fails=True)
