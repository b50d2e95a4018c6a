import json
import os
import shutil
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import zarr

from store_server.api import npz as npz_bodies
from store_server.storage.catalog import Catalog
from store_server.storage.data_directory import DataDirectory
from store_server.storage.reader import CacheBudget
from store_server.storage.records import Origin
from tests.support.rest import Rest, assert_rows_are_whole, error_of, npz, segment
from tests.support.server import run


def test_what_was_acknowledged_survives_a_kill(start_server):
    rest = Rest(start_server(), "d")
    rest.declare(attrs={"a": 1}, retention={"segments": 3})
    records = [rest.add(segment(tag), key=f"k{tag}") for tag in range(5)]
    snapshot = rest.minibatch(size=1).headers["Spillway-Snapshot"]
    rest.server.kill()
    for document in rest.zarr_path.rglob("zarr.json"):
        document.write_bytes(b"")  # derived files are not synced, so a power cut may do this
    # What a kill in the middle of the next commit leaves:
    leftovers = [rest.zarr_path / "obs/c.5.0.0.0.0", rest.server.data / "spillway.tmp/half-written"]
    for path in leftovers:
        path.write_bytes(b"partial")

    rest.server.start()
    assert not any(path.exists() for path in leftovers)
    group = zarr.open_group(rest.zarr_path, mode="r")
    assert group["segment_present"][...].tolist() == [False, False, True, True, True]
    np.testing.assert_array_equal(group["obs"][4], segment(4)["obs"])
    assert rest.request("GET", "/segments").json()["segments"] == records[2:]
    assert_rows_are_whole(rest.everything(snapshot=snapshot))
    assert rest.append(segment(0), key="k0").status_code == 200
    assert (rest.add(segment(5))["id"], rest.info()["attrs"]) == (5, {"a": 1})


def test_an_append_syncs_files_then_names_then_commits(tmp_path, monkeypatch):
    """A kill cannot show a missing sync, so this watches the calls."""
    upload = npz_bodies.read_upload(np.frombuffer(npz(segment()), np.uint8), [], (), 2**20)
    directory = DataDirectory(tmp_path, CacheBudget(2**20), 60)
    directory.append("d", upload, Origin())
    events = []

    def watch(owner, name, describe):
        original = getattr(owner, name)

        def watched(*arguments):
            result = original(*arguments)
            events.append(describe(*arguments))
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(os, "fsync", lambda descriptor: ("sync", os.fstat(descriptor).st_ino))
    watch(Path, "replace", lambda source, target: ("rename", target))
    watch(Catalog, "commit", lambda *_: "commit")
    directory.append("d", upload, Origin())
    before_commit = events[: events.index("commit")]
    synchronous = directory._resources.catalog._connection.execute("PRAGMA synchronous").fetchone()
    directory.close()

    shards = list(tmp_path.glob("zarr/d/*/c.1.*"))
    assert (len(shards), synchronous) == (3, (2,))
    for shard in shards:
        renamed = before_commit.index(("rename", shard))
        assert ("sync", shard.stat().st_ino) in before_commit[:renamed]
        assert ("sync", shard.parent.stat().st_ino) in before_commit[renamed:]


def test_each_shard_carries_its_segments_record(rest):
    record = rest.add(segment(), writer="w", iteration=2, first_step=8, key="k")
    shards = list(rest.zarr_path.glob("*/c.0.0.0*"))
    assert len(shards) == 3
    for shard in shards:
        content = shard.read_bytes()
        stored = json.loads(content[-12 - int.from_bytes(content[-12:-8], "little") : -12])
        assert stored.items() <= record.items()
        assert stored.keys() >= {"writer", "incarnation", "first_step", "iteration", "idempotency_key", "steps", "envs"}
        assert content[-8:].hex() == record["checksums"][shard.parent.name]


def test_a_damaged_shard_is_an_error_and_the_rest_is_readable(start_server):
    rest = Rest(start_server(), "d")
    for tag in range(6):
        rest.add(segment(tag))
    rest.server.stop()
    obs = [rest.zarr_path / f"obs/c.{index}.0.0.0.0" for index in range(6)]
    flipped = bytearray(obs[0].read_bytes())
    flipped[230] ^= 1
    obs[0].write_bytes(flipped)
    obs[1].unlink()
    obs[2].write_bytes(b"")
    shutil.copy(obs[5], obs[3])
    os.truncate(rest.zarr_path / "tag/c.4.0.0", 40)
    rest.server.start()

    for index in range(5):
        assert f"segment {index} of dataset 'd' is damaged" in error_of(rest.gather([index * 12]), 500)["message"]
    error_of(rest.server.http.get("/zarr/d/obs/c.1.0.0.0.0"), 500)
    assert_rows_are_whole(rest.everything(segments=5))


def test_an_interrupted_delete_is_finished_at_start(start_server):
    rest = Rest(start_server(), "d")
    rest.add(segment())
    rest.server.stop()
    with closing(sqlite3.connect(rest.server.data / "catalog.sqlite")) as sql, sql:
        sql.execute("UPDATE datasets SET deleted = 1")
    rest.server.start()
    error_of(rest.request("GET"), 404)
    assert not rest.zarr_path.exists()


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda data: (data / "spillway.json").write_text('{"format": 2}'), "has format 2"),
        (lambda data: (data / "catalog.sqlite").unlink(), "no catalog.sqlite"),
        (lambda data: (data / "zarr/d/tag/c.7.0.0").write_text("newer"), "catalog is older"),
    ],
)
def test_a_directory_that_cannot_be_trusted_is_refused_untouched(start_server, spoil, complaint):
    rest = Rest(start_server(), "d")
    rest.add(segment())
    rest.server.stop()
    spoil(rest.server.data)
    before = {path: path.read_bytes() for path in rest.server.data.rglob("*") if path.is_file()}
    result = run("spillway-store", "serve", "--data", rest.server.data, "--port", 0)
    assert (result.returncode, complaint in result.stderr) == (1, True), result.stderr
    assert {path: path.read_bytes() for path in rest.server.data.rglob("*") if path.is_file()} == before


def test_a_directory_or_port_in_use_is_refused(server, tmp_path):
    assert "another store is using" in run("spillway-store", "serve", "--data", server.data, "--port", 0).stderr
    assert "cannot listen on" in run("spillway-store", "serve", "--data", tmp_path, "--port", server.port).stderr


def test_sigterm_ends_the_store_despite_a_stalled_upload(start_server):
    server = start_server()
    with socket.create_connection(("127.0.0.1", server.port)) as stalled:
        stalled.sendall(b"POST /v1/datasets/d/segments HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 99\r\n\r\nabc")
        server.http.get("/healthz")
        assert server.stop() == 0
