"""Tests of real mesh daemons on this machine, started by the `zmq` backend or from a deployment."""

import shutil
import subprocess
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import tomli_w

import hwctl
from hwctl.domains.mesh import Policy
from hwctl.domains.tasks.workloads import Task, Tasks
from tests.support.edge_rigs import make_constant_agent
from tests.support.mesh_rigs import make_line_mesh
from tests.support.processes import find_free_addresses, start_process, wait_until

RESULT_TIMEOUT_S = 30
pytestmark = pytest.mark.exclusive


@pytest.mark.full
def test_ten_live_peers_match_simulation():
    simulated_metrics = hwctl.run("mesh", backend="sim", duration=20, set={"system.devices": 10}).metrics
    live_metrics = hwctl.run("mesh", backend="zmq", duration=20, set={"system.devices": 10}).metrics
    assert live_metrics["tasks"] == simulated_metrics["tasks"]
    assert live_metrics["completed"] == live_metrics["tasks"]
    for metric_name in ("mean_latency_s", "energy_per_task_j", "gossip_records_per_s"):
        assert live_metrics[metric_name] == pytest.approx(simulated_metrics[metric_name], rel=0.25)


@pytest.mark.full
def test_killed_target_causes_retry_and_is_used_after_restart():
    rig = make_line_mesh(3, {"faults": [{"node": "c", "at_s": 1.5, "for_s": 6}], "system.period_s": 1})
    task_workload = Tasks([Task("a", at_s=1, work=10), Task("a", at_s=10)])
    agent = make_constant_agent(Policy("max-hops", {"hops": 1.0}))
    run = hwctl.run(rig, backend="zmq", agent=agent, workload=task_workload, out="run")
    assert run.metrics["completed"] == 2
    assert run.metrics["retries"] == 1
    assert [sum(record.metrics.served[device_index] for record in run.turns()) for device_index in range(3)] == [
        0,
        1,
        1,
    ]
    assert [event.kind for event in run.events()] == ["fault", "lost", "restored", "found"]


def test_expert_agent_is_rejected_before_peers_start():
    with pytest.raises(hwctl.InputError, match="needs the true state"):
        hwctl.run("mesh", backend="zmq", agent="expert")


@pytest.mark.full
def test_deployed_peers_balance_load_without_controller_or_torch_and_survive_crash():
    device_ids = ["a", "b", "c"]
    shutil.copy(Path(__file__).parents[2] / "support" / "handlers.py", ".")
    zmq_options = {
        "addresses": dict(zip(device_ids, find_free_addresses(3), strict=True)),
        "handlers": {"get_node_id": "handlers.py:get_node_id"},
    }
    system_table = {"devices": [{"id": device_id, "cpu_hz": 1e9} for device_id in device_ids], "period_s": 0.2}
    Path("rig.toml").write_text(
        tomli_w.dumps({"domain": "mesh", "system": system_table, "backend": {"zmq": zmq_options}})
    )
    hwctl.deploy("rig.toml")
    with ExitStack() as stack:
        processes = {}
        for device_id in device_ids:
            daemon_context = start_process(
                "hwctl", "daemon", f"deploy/nodes/{device_id}/daemon.toml", stderr=subprocess.DEVNULL
            )
            processes[device_id] = stack.enter_context(daemon_context)
        client = stack.enter_context(hwctl.Client("deploy/client/client.toml", connect_s=100))

        def submit_burst():
            return [client.submit("get_node_id", 0.05) for _ in range(30)]

        def count_tasks_by_device(futures):
            return Counter(future.result(RESULT_TIMEOUT_S) for future in futures)

        def is_load_balanced():
            task_counts = count_tasks_by_device(submit_burst())
            return min(task_counts[device_id] for device_id in device_ids) >= 5

        wait_until(is_load_balanced)
        assert "torch" not in Path(f"/proc/{processes['a'].pid}/maps").read_text()

        futures = submit_burst()
        futures[0].result(RESULT_TIMEOUT_S)
        processes["c"].kill()
        assert set(count_tasks_by_device(futures)) >= {"a", "b"}

        # A policy that a controller installs stays active after its run.
        run = hwctl.run("rig.toml", backend="zmq", agent="local", steps=1, set={"backend.zmq.connect_s": 1})
        assert run.metrics["tasks"] == 0
        assert set(count_tasks_by_device(submit_burst())) == {"a"}
