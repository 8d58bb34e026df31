"""Tests of `hwctl.Client` against a local daemon."""

import asyncio
import os
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from itertools import chain
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.backends.net.protocol.messages import MAX_PAYLOAD_BYTES
from tests.support.edge_rigs import make_cluster, make_edge_rig

HANDLERS_PATH = Path(__file__).parents[2] / "support" / "handlers.py"
HANDLERS = {
    "echo": f"{HANDLERS_PATH}:echo",
    "get_node_id": f"{HANDLERS_PATH}:get_node_id",
    "trigger_failure": {"call": f"{HANDLERS_PATH}:trigger_failure", "timeout_s": 1.5},
}
MSGPACK_BIN_HEADER_BYTES = 5
serialisable_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda elements: st.lists(elements) | st.dictionaries(st.text(), elements),
    max_leaves=8,
)


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def client_config(request):
    worker_count = request.param
    rig = make_edge_rig(make_cluster({"a": (10, 0, worker_count)}), {"backend.zmq.handlers": HANDLERS})
    with hwctl.open_backend(rig, "zmq") as backend:
        backend.reset()
        yield backend.client_config


@pytest.fixture
def client(client_config):
    with hwctl.Client(client_config) as client:
        yield client


@given(serialisable_values)
def test_submit_round_trips_serialisable_values(client, payload):
    assert client.submit("echo", payload).result(30) == payload


def test_submit_returns_standard_future(client):
    async def await_result():
        return await asyncio.wrap_future(client.submit("echo", 5))

    assert type(client.submit("echo")) is Future
    assert asyncio.run(await_result()) == 5


def test_submit_from_threads_beyond_window_returns_matching_results(client):
    def run_burst(first_value):
        futures = [client.submit("echo", value) for value in range(first_value, first_value + 5000)]
        return [future.result(60) for future in futures]

    with ThreadPoolExecutor(4) as executor:
        results = list(chain.from_iterable(executor.map(run_burst, range(0, 20_000, 5000))))
    assert results == list(range(20_000))


def test_submit_accepts_maximum_payload_and_rejects_larger(client):
    payload = os.urandom(MAX_PAYLOAD_BYTES - MSGPACK_BIN_HEADER_BYTES)
    assert client.submit("echo", payload).result(60) == payload
    with pytest.raises(ValueError, match="over the limit"):
        client.submit("echo", payload + b"!")


@pytest.mark.parametrize(
    ("failure_mode", "expected_error", "expected_message"),
    [
        ("raise", hwctl.HandlerError, r"KeyError: 'missing key' \(handlers.py line \d+\)"),
        ("sys.exit", hwctl.HandlerError, "SystemExit"),
        ("return an object", hwctl.HandlerError, "must be serialisable data"),
        ("hang", hwctl.TaskTimeout, "timeout_s = 1.5 s"),
        ("os._exit", hwctl.WorkerDied, "exit status 3"),
        ("fork and exit", hwctl.WorkerDied, "exit status 4"),
        ("segfault", hwctl.WorkerDied, "signal 11"),
    ],
)
def test_handler_failure_affects_only_its_task(client, failure_mode, expected_error, expected_message):
    earlier_futures = [client.submit("echo", value) for value in range(20)]
    failing_future = client.submit("trigger_failure", failure_mode)
    later_futures = [client.submit("echo", value) for value in range(20, 40)]
    with pytest.raises(expected_error, match=expected_message):
        failing_future.result(30)
    assert [future.result(30) for future in earlier_futures + later_futures] == list(range(40))


def test_timeout_cancellation_and_full_window_raise_typed_errors_and_dequeue_tasks(client):
    blocking_futures = [client.submit("get_node_id", 0.5) for _ in range(2)]
    timed_out_future = client.submit("get_node_id", 600, timeout_s=0.05)
    cancelled_future = client.submit("get_node_id", 600)
    window_filling_future = client.submit("echo", bytes(7_900_000))
    assert isinstance(client.submit("echo", bytes(10**6), block=False).exception(0), hwctl.Overloaded)
    assert isinstance(client.submit("echo", bytes(10**6), timeout_s=0.01).exception(0), hwctl.Overloaded)
    assert cancelled_future.cancel()
    # The last task completes in time only if neither of the 600 s tasks was executed.
    assert not wait([*blocking_futures, timed_out_future, cancelled_future, window_filling_future], 30).not_done
    assert isinstance(timed_out_future.exception(), hwctl.TaskTimeout)
    with pytest.raises(CancelledError):
        cancelled_future.result()


def test_submit_runs_only_configured_handlers(client):
    with pytest.raises(hwctl.HandlerError, match='no handler "os:getcwd"'):
        client.submit("os:getcwd").result(30)
    with pytest.raises(TypeError, match="functions are never sent"):
        client.submit(print)


def test_close_waits_for_results_and_rejects_new_tasks(client_config):
    with hwctl.Client(client_config) as client:
        futures = [client.submit("echo", value) for value in range(500)]
    assert [future.result(0) for future in futures] == list(range(500))
    with pytest.raises(RuntimeError, match="closed"):
        client.submit("echo")
