"""Tests of the controller against deployed daemons: plans, metrics, status and health checks."""

from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import hwctl
from hwctl.domains.edge import Plan
from hwctl.domains.tasks.workloads import Task, Tasks
from tests.support.deployed_daemons import CLIENT_CONFIG_PATH, deploy_two_nodes
from tests.support.processes import wait_until


@pytest.fixture
def start_daemon():
    with deploy_two_nodes() as start_daemon:
        yield start_daemon


def find_doctor_errors(overrides=None):
    diagnostics = hwctl.doctor("rig.toml", set=overrides)
    return [diagnostic.detail for diagnostic in diagnostics if diagnostic.verdict == "problem"]


def test_client_tasks_follow_plan_are_measured_and_run_after_controller_exits(start_daemon):
    start_daemon("b")
    daemon_a = start_daemon("a")
    assert any('reached node "b", which is ready' in line for line in daemon_a.stderr)
    with hwctl.Client(CLIENT_CONFIG_PATH) as client:
        with hwctl.open_backend("rig.toml", "zmq") as backend:
            backend.reset()
            wait_until(lambda: all(backend.step().observation.up))
            # Deployed daemons get no generated load unless the rig sets `generate`.
            assert backend.step(Plan({"a": {"b": 0.5}})).metrics.tasks == 0
            futures = [client.submit("get_node_id", 0.005) for _ in range(200)]
            counts_by_node = Counter(future.result(30) for future in futures)
            step_metrics = backend.step().metrics
        assert 60 < counts_by_node["b"] < 140
        assert step_metrics.tasks == 200
        assert step_metrics.forwarded == counts_by_node["b"]
        assert step_metrics.served == [counts_by_node["a"], counts_by_node["b"]]
        assert sum(step_metrics.busy_s) >= 200 * 0.0045
        assert {client.submit("get_node_id", 0).result(30) for _ in range(40)} == {"a", "b"}


def test_watch_reports_running_node_and_cause_of_unreachable_node(start_daemon):
    start_daemon("a")
    with hwctl.Client(CLIENT_CONFIG_PATH) as client, closing(hwctl.watch("rig.toml")) as status_updates:
        next(status_updates)
        futures = [client.submit("get_node_id", 0.3) for _ in range(8)]
        status_a, status_b = next(status_updates)
        for future in futures:
            future.cancel()
    assert status_a.state == "ready"
    assert status_a.plan == "100% here"
    assert status_a.queue > 0
    assert status_a.p99_latency_s > status_a.mean_latency_s > 0.3
    assert status_b.state == "down"
    assert "is it running?" in status_b.problem


def test_run_counts_client_tasks_that_were_pending_at_start(start_daemon):
    start_daemon("a")
    start_daemon("b")
    with hwctl.Client(CLIENT_CONFIG_PATH) as client:
        futures = [client.submit("get_node_id", 0.3) for _ in range(4)]
        with hwctl.open_backend("rig.toml", "zmq") as backend:
            backend.reset()
            futures[-1].result(30)
            metrics = backend.step().metrics.summary()
    assert metrics["completed"] > 0
    assert metrics["tasks"] == metrics["completed"]


def test_run_starts_with_one_node_down_but_not_with_all_down(start_daemon):
    with pytest.raises(hwctl.BackendError, match=r'(?s)node "a".*node "b".*is it running'):
        hwctl.run("rig.toml", backend="zmq")
    start_daemon("a")
    with hwctl.open_backend("rig.toml", "zmq") as backend:
        _, is_b_up = backend.reset().up
        assert not is_b_up
        start_daemon("b")
        wait_until(lambda: all(backend.step().observation.up))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"backend.zmq.generate": True}, "deployed without generate = true"),
        (
            {"system.nodes": [{"id": node_id, "service_rate": 1, "arrival_rate": 0, "workers": 8} for node_id in "ab"]},
            "1 of its 8",
        ),
        ({"backend.zmq.addresses.a": "localhost"}, 'addresses.a is "localhost"; expected host:port'),
        ({"faults": [{"node": "a", "at_s": 1}]}, "daemons that hwctl did not start"),
        ({"backend.zmq.deployment": "missing"}, "run `hwctl deploy`"),
    ],
)
def test_run_with_rig_that_mismatches_deployment_reports_cause(start_daemon, overrides, expected_message):
    start_daemon("a")
    with pytest.raises(hwctl.HwctlError, match=expected_message):
        hwctl.run("rig.toml", backend="zmq", set=overrides)


def test_doctor_reports_deployment_errors_and_calibrate_measures_link_delay(start_daemon):
    start_daemon("a")
    controller_key_path = Path("deploy/controller/secret.key")
    controller_key_path.chmod(0o644)
    key_error, node_error, handler_error, *_ = find_doctor_errors({"backend.zmq.handlers.new": "handlers.py:echo"})
    assert "chmod 600" in key_error
    assert "start its daemon" in node_error
    assert 'without the handler "new"' in handler_error

    controller_key_path.chmod(0o600)
    start_daemon("b")
    wait_until(lambda: not find_doctor_errors())

    workload = Tasks(Task("a", index / 50, "get_node_id", 0.002) for index in range(50))
    hwctl.calibrate(hwctl.run("rig.toml", backend="zmq", workload=workload, out="run"), out="fitted.toml")
    # The rig declares a delay of 0.01 s, but the link is loopback.
    assert hwctl.load_rig("fitted.toml").system.links[0].delay_s < 0.008
