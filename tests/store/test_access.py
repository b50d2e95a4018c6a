import pytest

from tests.support.rest import Rest, error_of, npz, segment
from tests.support.server import run
from trainer import Store, UnauthorizedError


def test_a_token_guards_all_data(start_server, monkeypatch):
    server = start_server(token="s3cret")
    error_of(Rest(server, "d").append(segment()), 401)
    monkeypatch.setenv("SPILLWAY_TOKEN", "s3cret")
    with Store(server.url) as store, store.dataset("d").writer() as writer:
        writer.add(segment())
    for path in ("/v1/datasets", "/v1/datasets/d/minibatch?size=1", "/zarr/d/zarr.json"):
        error_of(server.http.get(path), 401)
        error_of(server.http.get(path, headers={"Authorization": "Bearer wrong"}), 401)
        assert server.http.get(path, headers={"Authorization": "Bearer s3cret"}).status_code == 200
    with pytest.raises(UnauthorizedError, match="SPILLWAY_TOKEN"), Store(server.url, token="wrong") as store:
        store.datasets()


def test_another_sites_page_cannot_write_to_an_open_store(rest):
    body = npz(segment())
    error_of(rest.request("POST", "/segments", content=body, headers={"Origin": "https://example.com"}), 401)
    assert rest.request("POST", "/segments", content=body, headers={"Origin": rest.server.url}).status_code == 201


def test_listening_beyond_loopback_needs_a_token_or_a_flag(tmp_path):
    result = run("spillway-store", "serve", "--data", tmp_path / "data", "--host", "0.0.0.0", "--port", 0)
    assert result.returncode == 1
    assert "--allow-no-token" in result.stderr
    assert not (tmp_path / "data").exists()


def test_the_openapi_document_has_every_route_and_no_dangling_reference(server):
    reply = server.http.get("/openapi.json")
    document = reply.json()
    routes = {path.removeprefix("/v1/datasets/{name}") for path in document["paths"]}
    assert routes >= {"", "/segments", "/minibatch", "/gather", "/snapshots", "/zarr/{name}/{key}", "/healthz"}
    references = {part.partition('"')[0] for part in reply.text.split("#/components/schemas/")[1:]}
    assert references <= document["components"]["schemas"].keys()
