"""Tests of daemons on virtual hosts, under load and faults."""

import time

import psutil
import pytest

import hwctl
from tests.support.fault_scenarios import NODES, generate_load, run_fault_scenario, start_cluster

pytestmark = [pytest.mark.full, pytest.mark.exclusive]


@pytest.mark.parametrize("domain", ["edge", "mesh"])
def test_cluster_under_faults_returns_results_exactly_once(domain):
    scenario_result = run_fault_scenario(domain)  # This also waits until each affected node executes tasks again.
    task_indices = range(len(scenario_result.tasks))
    returned_indices = [[response.task_index for response in task.responses] for task in scenario_result.tasks]
    assert returned_indices == [[task_index] for task_index in task_indices]
    assert scenario_result.execution_counts.keys() == set(task_indices)
    assert hwctl.load_run("run").metrics["completed"] > 0


def test_overload_on_slow_link_is_rejected_without_memory_growth_or_lost_nodes():
    with start_cluster("edge", run_s=0.15) as cluster:
        cluster.network.limit_bandwidth("a", mbit_per_s=16)
        with generate_load(rate_hz=200, block=False, retries=0) as load_generator:
            time.sleep(5)
            max_rss_bytes = max(psutil.Process(cluster.processes[node_id].pid).memory_info().rss for node_id in NODES)
    error_types = {type(response.error) for task in load_generator.tasks for response in task.responses}
    assert error_types == {type(None), hwctl.Overloaded}
    assert max_rss_bytes < 100e6
