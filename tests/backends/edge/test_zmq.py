"""Tests of the edge domain's `zmq` backend, with real daemons on this machine."""

import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import hwctl
from hwctl.domains.edge import Plan
from hwctl.domains.tasks.workloads import Task, Tasks
from tests.support.edge_rigs import make_cluster, make_constant_agent, make_edge_rig
from tests.support.processes import is_running, start_process, wait_until

HANDLERS_PATH = Path(__file__).parents[2] / "support" / "handlers.py"
TWO_NODE_CLUSTER = make_cluster({"a": (12, 12), "b": (8, 3, 2)}, [("a", "b", 0.15)], period_s=0.5)
pytestmark = pytest.mark.exclusive


@pytest.mark.parametrize("duration_s", [6, pytest.param(20, marks=pytest.mark.full)])
def test_builtin_rig_matches_simulation(duration_s):
    simulated_run = hwctl.run("edge", backend="sim", duration=duration_s)
    live_run = hwctl.run("edge", backend="zmq", duration=duration_s)
    assert simulated_run.figures == "modelled"
    assert live_run.figures == "measured"
    assert live_run.metrics["tasks"] == simulated_run.metrics["tasks"]
    assert live_run.metrics["completed"] == live_run.metrics["tasks"]
    assert live_run.metrics["mean_latency_s"] == pytest.approx(simulated_run.metrics["mean_latency_s"], rel=0.2)


@pytest.mark.full
def test_node_outage_emits_same_events_as_simulation():
    rig = make_edge_rig(TWO_NODE_CLUSTER, {"faults": [{"node": "b", "at_s": 1.2, "for_s": 1.5}]})
    agent = make_constant_agent(Plan({"a": {"b": 0.5}}))
    simulated_run = hwctl.run(rig, backend="sim", agent=agent, duration=6, out="sim")
    live_run = hwctl.run(rig, backend="zmq", agent=agent, duration=6, out="zmq")
    for run in (simulated_run, live_run):
        assert [event.kind for event in run.events()] == ["fault", "lost", "restored", "found"]
        assert run.metrics["failed"] == 0
        assert run.metrics["unfinished"] == 0
        assert list(run.turns())[-1].action.shares == {"a": {"b": 0.5}}
    assert live_run.metrics["tasks"] == simulated_run.metrics["tasks"]


@pytest.mark.full
def test_killed_daemon_fails_no_task():
    def kill_daemon_after_first_step(progress_fraction):
        if progress_fraction == 0.25:
            next(child for child in psutil.Process().children() if "daemon" in child.cmdline()).kill()

    metrics = hwctl.run("edge", backend="zmq", steps=4, progress=kill_daemon_after_first_step).metrics
    assert metrics["tasks"] > 1000
    assert metrics["completed"] == metrics["tasks"]


def test_task_list_runs_real_handlers_across_delayed_link():
    rig = make_edge_rig(TWO_NODE_CLUSTER, {"backend.zmq.handlers": {"root": "math:sqrt"}})
    task_workload = Tasks(Task("a", at_s=0.3, handler="root", payload=square) for square in (4, 81, -1))
    hwctl.run(rig, backend="zmq", agent=make_constant_agent(Plan({"a": {"b": 1}})), workload=task_workload)
    *valid_results, invalid_result = task_workload.results
    assert [result.answer for result in valid_results] == [2, 9]
    assert isinstance(invalid_result.answer, hwctl.HandlerError)
    assert min(result.latency_s for result in task_workload.results) >= 0.15


@pytest.mark.parametrize(
    ("handler_spec", "expected_message"),
    [
        ("broken.py:work", "ZeroDivisionError.*broken.py line 1"),
        ("math:sqr", 'did you mean "sqrt"'),
        ("no.py:f", "no such file"),
        (f"{HANDLERS_PATH}:Model", "could not be built: TypeError.*load_s"),
    ],
    ids=["import_raises", "unknown_function", "missing_file", "constructor_raises"],
)
def test_handler_load_error_aborts_start_and_cleans_up(handler_spec, expected_message):
    Path("broken.py").write_text("1 / 0")
    initial_processes = set(psutil.Process().children(recursive=True))
    with pytest.raises(hwctl.InputError, match=expected_message):
        hwctl.run(make_edge_rig(TWO_NODE_CLUSTER, {"backend.zmq.handlers.job": handler_spec}), backend="zmq", out=True)
    assert set(psutil.Process().children(recursive=True)) <= initial_processes
    assert not list(Path().glob("runs/*"))


def test_diagnose_reports_cluster_too_large_for_one_machine():
    [error_message] = hwctl.open_backend("edge", "zmq", set={"system.nodes": 300}).diagnose()
    assert "600 processes" in error_message


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda value: value.name
)
def test_signal_leaves_readable_run_and_no_process(stop_signal, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = "hwctl run edge --backend zmq --set system.nodes=3 --set system.period_s=0.2 --out run"
    steps_path = Path("run/steps.jsonl")
    with start_process(*command.split(), stderr=subprocess.PIPE) as process:
        wait_until(lambda: steps_path.exists() and steps_path.stat().st_size)
        descendant_processes = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop_signal)
        _, stderr = process.communicate(timeout=60)
        assert "Traceback" not in stderr
    assert len(descendant_processes) == 6
    wait_until(lambda: not any(map(is_running, descendant_processes)))
    run = hwctl.load_run("run")
    assert run.steps > 0
    if stop_signal == signal.SIGKILL:
        assert run.status == "running"
    else:
        assert run.status == "interrupted"
        assert not list(tmp_path.rglob("*.key"))
