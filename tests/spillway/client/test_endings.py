"""Uploads that are held back or cannot be stored, while their program goes on or ends."""

import math
from contextlib import suppress

import numpy as np
import pytest

from spillway import ConflictError, Store
from tests.support.proxy import Proxy
from tests.support.rest import Rest, eventually, segment
from tests.support.scripts import assert_succeeds, script

NOISE = {"x": np.random.default_rng(0).integers(0, 256, (1, 1, 60_000), np.uint8)}


@pytest.fixture(params=["ratio", "quota"])
def holding(request, start_server):
    """A store behind a proxy, whose dataset "d" has one segment and holds the next back until `let_through`."""
    rest = Rest(start_server("--quota-bytes", "100000" if request.param == "quota" else "10000000"), "d")
    proxy = Proxy(rest.server)
    if request.param == "ratio":
        rest.request("PUT", "/ratio", json={"samples_per_insert": 1})
    rest.add(NOISE)
    proxy.rest = rest
    proxy.let_through = lambda: rest.request("DELETE", "/ratio" if request.param == "ratio" else "/segments/0")
    yield proxy
    proxy.close()


def count(proxy, route):
    return sum(method == "POST" and route in path for method, path in proxy.requests)


def test_a_held_body_is_sent_once(holding):
    with Store(holding.url, timeout=math.inf) as store, store.dataset("d").writer() as writer:
        receipt = writer.add(NOISE)
        eventually(lambda: count(holding, "/held") >= 2)
        holding.let_through()
        assert store.dataset("d").gather(receipt.rows()[0]).data["x"].tobytes() == NOISE["x"].tobytes()
    assert count(holding, "/segments") == 1


def test_held_uploads_with_one_key_are_not_taken_for_each_other(holding):
    with Store(holding.url) as store:
        values = [NOISE["x"], NOISE["x"][..., ::-1]]
        writers = [store.dataset("d").writer() for _ in values]
        receipts = [writer.add({"x": x}, key="k") for writer, x in zip(writers, values, strict=True)]
        eventually(lambda: count(holding, "/held") >= 4)
        holding.let_through()
        outcomes = []
        for writer, receipt, x in zip(writers, receipts, values, strict=True):
            with suppress(ConflictError), writer:
                outcomes.append(store.dataset("d").gather(receipt.rows()[0]).data["x"].tobytes() == x.tobytes())
    assert outcomes == [True]


def test_a_held_body_that_the_store_has_lost_is_sent_again(holding):
    with Store(holding.url) as store, store.dataset("d").writer() as writer:
        writer.add(NOISE)
        eventually(lambda: count(holding, "/held"))
        holding.rest.server.kill()
        holding.rest.server.start()
        holding.let_through()
    assert holding.rest.info()["next_segment"] == 2


def test_deleting_does_not_wait_for_a_held_upload(holding):
    with Store(holding.url, timeout=math.inf) as store:
        store.dataset("d").writer().add(NOISE)
        eventually(lambda: count(holding, "/held"))
        store.dataset("d").delete()
        assert store.datasets() == []


CRASHING = """
import numpy as np
store.dataset("d").writer().add({"x": np.random.randint(0, 256, (1, 1, 60_000), "uint8")})
raise KeyError("mine")
"""
IN_A_WORKER = """
worker = multiprocessing.get_context({!r}).Process(target=exec, args=(work, {{"store": store}}))
worker.start(), worker.join(), sys.exit(worker.exitcode)
"""
PLACES = {
    "in a with block": "with store: exec(work)",
    "bare": "exec(work)",
    **{f"in a worker by {method}": IN_A_WORKER.format(method) for method in ("fork", "forkserver", "spawn")},
}


@pytest.mark.parametrize("place", PLACES)
def test_an_exception_does_not_wait_for_a_held_upload(holding, place):
    program = "store, work = Store(sys.argv[1], timeout=300), sys.argv[2]\n" + PLACES[place]
    result = script(program, holding.url, CRASHING)
    assert result.returncode == 1
    assert "KeyError: 'mine'" in result.stderr
    assert "could not store all its segments" in result.stderr


REFUSED = """
import atexit
atexit.register(print, "an earlier handler")
store = Store(sys.argv[1])
dataset = store.dataset(sys.argv[2], retention=Retention(iterations=1))  # so a segment without one is refused
def write():
    dataset.writer().add(segment())
"""


@pytest.mark.parametrize(
    "ending",
    [
        "write()",
        "write(); sys.exit(0)",
        "with store:\n    write(); sys.exit(0)",
        "worker = multiprocessing.get_context('fork').Process(target=write)\n"
        "worker.start(), worker.join(), sys.exit(worker.exitcode)",
    ],
)
def test_a_script_that_loses_segments_does_not_exit_with_0(server, name, ending):
    result = script(REFUSED + ending, server.url, name)
    assert (result.returncode, result.stdout) == (1, "an earlier handler\n")
    assert "needs an iteration" in result.stderr


def test_a_script_that_has_handled_the_failure_keeps_its_status(server, name):
    handled = "writer = dataset.writer()\ntry: writer.add(segment()); writer.flush()\nexcept InvalidInputError: pass"
    result = script(REFUSED + handled, server.url, name)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("timeout", [math.inf, 1e300])
def test_an_endless_timeout_rides_out_faults(proxy, name, timeout):
    to_come = proxy.fail("/segments", "drop request", "busy")
    with Store(proxy.url, timeout=timeout) as store, store.dataset(name).writer() as writer:
        assert writer.add(segment()).records()[0]["id"] == 0
        assert len(store.dataset(name).sample(3).rows) == 3
    assert not to_come


def test_an_endless_timeout_waits_for_a_store_to_start(proxy, caplog, monkeypatch):
    monkeypatch.setattr("spillway.client.store._FIRST_CONTACT_SECONDS", 0.1)
    proxy.fault = lambda method, path: None if caplog.messages else "drop request"
    Store(proxy.url, timeout=math.inf).close()
    assert "Still waiting" in caplog.text


def test_a_script_may_end_in_the_middle_of_its_loops(server, rest):
    rest.add(segment())
    assert_succeeds(
        """
        dataset = Store(sys.argv[1]).dataset(sys.argv[2])
        epochs, samples = dataset.minibatches(1, epochs=1000), dataset.samples(1)
        next(epochs), next(samples)
        """,
        server.url,
        rest.name,
    )


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_segment_is_stored_if_the_exit_begins_as_it_is_handed_to_a_thread(server, rest, moment):
    assert_succeeds(
        """
        import faulthandler, threading
        from concurrent.futures import ThreadPoolExecutor

        faulthandler.dump_traceback_later(60, exit=True)
        writer = Store(sys.argv[1]).dataset(sys.argv[2]).writer()
        submit, is_handing_over = ThreadPoolExecutor.submit, threading.Event()

        def await_the_exit():
            is_handing_over.set()
            while not sys.modules["concurrent.futures.thread"]._shutdown:
                time.sleep(0.01)

        def slow_submit(*arguments):
            if sys.argv[3] == "before":
                await_the_exit()
            future = submit(*arguments)
            await_the_exit()
            return future

        ThreadPoolExecutor.submit = slow_submit
        threading.Thread(target=writer.add, args=({"x": np.ones((2, 3))},)).start()
        is_handing_over.wait()
        """,
        server.url,
        rest.name,
        moment,
    )
    assert rest.info()["rows"] == 6
