import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import hwctl
from hwctl.domains.edge.demand import Demand, TracePoint
from hwctl.domains.edge.workloads import GeneratedClusterWorkload
from hwctl.domains.tasks.workloads import Task, Tasks
from tests.support.edge_rigs import make_cluster, make_edge_rig

TWO_NODE_CLUSTER = make_cluster({"a": (10, 30), "b": (10, 10)}, service_scv=0.5)


def make_workload(**demand_options):
    workload = GeneratedClusterWorkload(Demand(**demand_options), TWO_NODE_CLUSTER)
    workload.reset(0)
    return workload


def test_workload_has_poisson_arrivals_and_gamma_service_times():
    tasks = make_workload().take(1000)
    for node_index, arrival_rate in enumerate((30, 10)):
        interarrival_times_s = np.diff(tasks["time_s"][tasks["node"] == node_index])
        assert stats.kstest(interarrival_times_s, stats.expon(scale=1 / arrival_rate).cdf).pvalue > 0.01
    assert stats.kstest(tasks["work"], stats.gamma(2, scale=0.5).cdf).pvalue > 0.01


@given(split_times_s=st.lists(st.floats(0, 300)), pattern=st.sampled_from(["steady", "drift", "bursts"]))
def test_workload_is_independent_of_time_slicing(split_times_s, pattern):
    workload = make_workload(pattern=pattern)
    task_batches = [workload.take(time_s) for time_s in [*sorted(split_times_s), 300.0]]
    assert np.array_equal(np.concatenate(task_batches), make_workload(pattern=pattern).take(300.0))


def test_trace_changes_arrival_rate_at_its_times():
    tasks = make_workload(pattern="trace", trace=[TracePoint(100, "a", 0), TracePoint(200, "a", 80)]).take(300)
    task_counts, _ = np.histogram(tasks["time_s"][tasks["node"] == 0], [0, 100, 200, 300])
    assert task_counts.tolist() == pytest.approx([3000, 0, 8000], rel=0.06)


def test_task_list_has_analytic_latencies():
    tasks = Tasks([Task("a", 0.05, work=2), Task("a", 0, work=1), Task("b", 7, work=50)])
    run = hwctl.run(make_edge_rig(TWO_NODE_CLUSTER), agent="local", workload=tasks)
    assert [result.latency_s for result in tasks.results] == pytest.approx([0.25, 0.1, 5])
    assert run.steps == 4
