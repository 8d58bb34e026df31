"""Tests of deployed daemons: termination, draining, worker restarts and flow control."""

import re
import signal
import time
from concurrent.futures import wait
from itertools import islice
from pathlib import Path

import psutil
import pytest

import hwctl
from tests.support.deployed_daemons import CLIENT_CONFIG_PATH, deploy_two_nodes
from tests.support.processes import is_running, run_hwctl, wait_until


@pytest.fixture
def start_daemon():
    with deploy_two_nodes() as start_daemon:
        yield start_daemon


@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], ids=lambda signal_number: signal_number.name
)
def test_lost_daemon_fails_tasks_without_retries_and_new_tasks_wait_for_restart(start_daemon, signal_number):
    daemon = start_daemon("a")

    def get_worker_and_subprocess():
        descendant_processes = psutil.Process(daemon.pid).children(recursive=True)
        return descendant_processes if len(descendant_processes) == 2 else None

    with hwctl.Client(CLIENT_CONFIG_PATH, retries=0) as client:
        running_future = client.submit("trigger_failure", "hang in subprocess")
        descendant_processes = wait_until(get_worker_and_subprocess)
        daemon.send_signal(signal_number)
        assert isinstance(running_future.exception(30), hwctl.NodeLost)
        daemon.kill()
        daemon.wait()
        waiting_future = client.submit("echo", 1)
        wait_until(lambda: not any(map(is_running, descendant_processes)))
        start_daemon("a")
        assert waiting_future.result(30) == 1


def test_sigterm_finishes_accepted_tasks_and_redirects_new_tasks(start_daemon):
    daemon = start_daemon("a")
    start_daemon("b")
    with hwctl.Client(CLIENT_CONFIG_PATH, retries=0) as client:
        wait_until(lambda: client.submit("get_node_id", 0).result(30) == "a")
        accepted_futures = [client.submit("get_node_id", 0.2) for _ in range(3)]
        accepted_futures[0].result(30)
        daemon.terminate()
        later_futures = []
        for _ in range(100):
            time.sleep(0.005)
            later_futures.append(client.submit("get_node_id", 0))
    assert {future.result() for future in accepted_futures} == {"a"}
    assert later_futures[-1].result() == "b"
    assert daemon.wait(30) == 0
    assert not any(future.exception() for future in later_futures)


@pytest.mark.full
def test_task_waits_during_drain_of_only_node_and_retried_task_is_counted_once(start_daemon):
    hwctl.deploy("rig.toml", set={"backend.zmq.drain_s": 60})
    daemon = start_daemon("a")
    with hwctl.Client(CLIENT_CONFIG_PATH) as client, hwctl.open_backend("rig.toml", "zmq") as backend:
        dispatcher = client._io_thread._dispatcher
        dispatcher._assignment_timeout_s = 0.5
        backend.reset()
        client.submit("echo").result(30)
        client.submit("get_node_id", 600)
        merged_metrics = backend.step().metrics + backend.step().metrics
        daemon.terminate()
        wait_until(lambda: dispatcher.heartbeats["a"].state == "draining")
        waiting_future = client.submit("echo", 1)
        assert not wait([waiting_future], 2.2).done
        dispatcher._assignment_timeout_s = 30
        daemon.kill()
        merged_metrics += backend.step().metrics + backend.step().metrics
        assert merged_metrics.tasks == 1
        assert merged_metrics.summary()["unfinished"] == 0
        client.close(wait=False)


def test_full_window_overflows_to_another_node_unless_node_is_specified(start_daemon):
    start_daemon("a")
    start_daemon("b")
    with hwctl.Client(CLIENT_CONFIG_PATH) as client:
        wait_until(lambda: [client.submit("get_node_id", 0, node=node_id).result(30) for node_id in "ab"] == ["a", "b"])
        client.submit("get_node_id", 0.5)
        client.submit("echo", bytes(7_999_000))  # This fills the window of "a" while the previous task runs.
        unpinned_future = client.submit("get_node_id", 0, block=False)
        pinned_future = client.submit("get_node_id", 0, node="a", block=False)
    assert unpinned_future.result() == "b"
    assert type(pinned_future.exception()) is hwctl.Overloaded


def test_handler_class_loads_once_and_failing_worker_restarts_with_backoff(start_daemon):
    handler_config = {"call": "handlers.py:Model", "options": {"load_s": 0.3, "log_path": "model.log"}}
    hwctl.deploy("rig.toml", set={"backend.zmq.nodes.a.handlers.model": handler_config})
    daemon = start_daemon("a")
    node_directory = Path("deploy/nodes/a")
    with hwctl.Client(CLIENT_CONFIG_PATH, "b") as client:
        assert [client.submit("model", [task_index]).result(30) for task_index in range(3)] == [
            [0, "a"],
            [1, "a"],
            [2, "a"],
        ]
        assert (node_directory / "model.log").read_text().split() == ["load", "0", "1", "2"]

        backup_path = (node_directory / "handlers.py").rename(node_directory / "handlers.bak")
        worker_process = psutil.Process(daemon.pid).children()[0]
        worker_process.kill()
        log_matches = (re.search(r"replacing a worker in (\S+) s", line) for line in daemon.stderr)
        restart_delay_texts = [match[1] for match in islice(filter(None, log_matches), 3)]
        assert restart_delay_texts == ["0", "0.5", "1"]

        backup_path.rename(node_directory / "handlers.py")
        assert client.submit("model", [3]).result(30) == [3, "a"]


@pytest.mark.full
def test_large_results_for_slow_client_do_not_accumulate_in_daemon(start_daemon):
    daemon = psutil.Process(start_daemon("a").pid)
    rss_samples_bytes = [daemon.memory_info().rss]

    def sample_memory_and_stall_once(future):
        rss_samples_bytes.append(daemon.memory_info().rss)
        if len(rss_samples_bytes) == 3:
            time.sleep(1.5)

    with hwctl.Client(CLIENT_CONFIG_PATH) as client:
        futures = [client.submit("make_zeros", 10**6) for _ in range(300)]
        for future in futures:
            future.add_done_callback(sample_memory_and_stall_once)
    assert {len(future.result(0)) for future in futures} == {10**6}
    assert max(rss_samples_bytes) < 60e6


def test_daemon_with_port_in_use_reports_error(start_daemon):
    start_daemon("a")
    second_daemon = run_hwctl("daemon", "deploy/nodes/a/daemon.toml", expected_status=1)
    assert "Address already in use" in second_daemon.stderr
