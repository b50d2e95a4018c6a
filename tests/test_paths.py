"""Paths as people type them, in every command and function that takes one."""

import sys

import pytest

from spillway import InvalidInputError, NotFoundError, Store, UnavailableError, formats
from store_server import cli
from tests.spillway.client.test_episodes import DONE, STEP, written
from tests.support.server import run
from tests.support.training import command
from trainer import PpoConfig, train

# Each way to start a path with a tilde, and where a shell takes it to be. No user is called "runs".
TILDES = pytest.mark.parametrize(("typed", "meant"), [("~/runs", "home/runs"), ("~runs", "~runs")])


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@TILDES
def test_the_trainer_reads_a_tilde_as_a_shell_does(tmp_path, typed, meant):
    (tmp_path / meant).mkdir(parents=True)
    (tmp_path / meant / "tiny.toml").write_text('env = "Breakout-MinAtar"\ntotal_steps = 8192')
    command("ppo", "--config", f"{typed}/tiny.toml", "--out", typed)
    command("render", typed, "--out", f"{typed}/best.gif")
    assert {"summary.json", "store", "best.gif"} <= {path.name for path in (tmp_path / meant).iterdir()}
    assert PpoConfig.of(resume=True, out=typed).total_steps == 8192
    with pytest.raises(SystemExit, match="missing is not the --out folder of a run"):
        command("eval", f"{typed}/missing")


@TILDES
def test_the_store_reads_a_tilde_as_a_shell_does(tmp_path, monkeypatch, capsys, typed, meant):
    def printed(*words):
        monkeypatch.setattr(sys, "argv", ["spillway-store", *words])
        cli.main()
        return capsys.readouterr().out

    with Store(data=f"{typed}/data") as store:
        written(store, "first", {"done": DONE, "obs": STEP, "action": STEP})
        printed("export", "first", f"{typed}/backup", "--store", store.url)
        printed("export", "first", f"{typed}/minari-v0", "--format", "minari", "--store", store.url)
        printed("import", f"{typed}/backup", "--dataset", "second", "--store", store.url)
        printed("import", f"{typed}/minari-v0", "--dataset", "third", "--store", store.url)
    assert {path.name for path in (tmp_path / meant).iterdir()} == {"data", "backup", "minari-v0"}
    assert {"first", "second", "third"} <= set(printed("ls", "--data", f"{typed}/data").split())
    with pytest.raises(NotFoundError, match=f"nothing at .*{meant}/missing"):
        formats.read(f"{typed}/missing")


def test_a_file_in_the_place_of_a_folder_is_named_and_kept(tmp_path):
    (tmp_path / "notes").write_text("mine")
    complaint = "notes is a file; expected a folder"
    with pytest.raises(InvalidInputError, match=complaint):
        train(PpoConfig.of(out="notes"))
    with pytest.raises(SystemExit, match=complaint):
        command("dqn", "--out", "notes")
    with pytest.raises(UnavailableError, match=complaint):
        Store(data="notes")
    assert complaint in run("spillway-store", "serve", "--data", "notes", "--port", 0).stderr
    for name in ("eval", "render"):
        with pytest.raises(SystemExit, match="notes is not the --out folder of a run"):
            command(name, "notes")
    assert (tmp_path / "notes").read_text() == "mine"
