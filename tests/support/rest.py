"""A dataset as a user with only an HTTP client and NumPy sees it."""

import io
import time
import zipfile

import numpy as np


def npz(arrays):
    body = io.BytesIO()
    with zipfile.ZipFile(body, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as entry:
                np.save(entry, array)
    return body.getvalue()


def arrays_of(response):
    assert response.status_code == 200, response.text
    return dict(np.load(io.BytesIO(response.content)))


def error_of(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]


def segment(tag=0, steps=4, envs=3):
    """A wide field and two narrow ones. Each row's values say which segment, step and env it is."""
    ids = (tag * 10_000 + np.arange(steps)[:, None] * 100 + np.arange(envs)).astype(np.int32)
    return {"obs": obs_for(ids), "tag": ids, "done": ids % 2 == 0}


def obs_for(tags):
    return (np.asarray(tags)[..., None, None] + np.arange(80).reshape(8, 10) % 7).astype(np.float32)


def assert_rows_are_whole(arrays):
    np.testing.assert_array_equal(arrays["obs"], obs_for(arrays["tag"]))
    np.testing.assert_array_equal(arrays["done"], arrays["tag"] % 2 == 0)


def add_steps(rest, writer, first_step, steps=4, envs=3, **origin):
    """A segment whose tags are `ord(writer) * 10_000 + step * 100 + env`, so a sequence's tags rise by 100."""
    tags = segment(ord(writer), steps, envs)["tag"] + np.int32(100 * first_step)
    arrays = {"obs": obs_for(tags), "tag": tags, "done": tags % 2 == 0}
    return rest.add(arrays, writer=writer, first_step=first_step, **origin)


def starts_of(arrays):
    """Each sequence's writer, first step and env, after checking that it is whole."""
    assert_rows_are_whole(arrays)
    assert (np.diff(arrays["tag"]) == 100).all()
    return [(chr(tag // 10_000), tag // 100 % 100, tag % 100) for tag in arrays["tag"][:, 0].tolist()]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Rest:
    def __init__(self, server, name):
        self.server, self.name = server, name
        self.path = f"/v1/datasets/{name}"
        self.zarr_path = server.data / "zarr" / name
        self.zarr_url = f"{server.url}/zarr/{name}"

    def request(self, method, path="", **options):
        return self.server.http.request(method, self.path + path, **options)

    def declare(self, **settings):
        return self.request("PUT", json=settings)

    def append(self, arrays, key=None, **query):
        headers = {"Idempotency-Key": key} if key else {}
        return self.request("POST", "/segments", content=npz(arrays), params=query, headers=headers)

    def add(self, arrays, **options):
        response = self.append(arrays, **options)
        assert response.status_code == 201, response.text
        return response.json()

    def resume(self, writer, first_step, key=None):
        headers = {"Idempotency-Key": key} if key else {}
        return self.request("POST", "/resume", params={"writer": writer, "first_step": first_step}, headers=headers)

    def info(self):
        return self.request("GET").raise_for_status().json()

    def segment_ids(self, **query):
        return [one["id"] for one in self.request("GET", "/segments", params=query).json()["segments"]]

    def gather(self, rows, **query):
        return self.request("POST", "/gather", json={"rows": list(map(int, rows))}, params=query)

    def minibatch(self, **query):
        return self.request("GET", "/minibatch", params=query)

    def sample(self, **query):
        return self.request("GET", "/sample", params=query)

    def epoch(self, size, **query):
        count = int(self.minibatch(size=size, **query).headers["Spillway-Minibatches"])
        return [arrays_of(self.minibatch(size=size, index=index, **query)) for index in range(count)]

    def everything(self, **query):
        """All rows, ordered by id."""
        arrays = arrays_of(self.minibatch(size=1_000_000, **query))
        return {name: array[np.argsort(arrays["_row"])] for name, array in arrays.items()}

    def files(self):
        self.request("GET")
        return contents(self.zarr_path)
