import numpy as np
import pytest
from scipy import stats

import hwctl
from hwctl.domains.quantum.demand import draw_outages, draw_tasks

NODE_COUNT = 5


def draw_rig_tasks(task_count, overrides=None):
    demand = hwctl.load_rig("quantum", overrides).workload
    return draw_tasks(demand, task_count, NODE_COUNT, np.random.default_rng(0))


def test_draw_tasks_matches_rig_distributions():
    tasks = draw_rig_tasks(100_000, {"workload.work_range_s": [1e-6, 1e6]})
    assert len(tasks) / tasks["arrival_s"][-1] == pytest.approx((0.5 * 40 + 2 * 20) / 60, rel=0.03)
    assert stats.kstest(np.log(tasks["work_s"] / 5) / 0.9, "norm").pvalue > 0.01
    _, width_counts = np.unique(tasks["width"], return_counts=True)
    expected_width_counts = np.array([25, 25, 15, 15, 12, 8]) * 1000
    assert stats.chisquare(width_counts, expected_width_counts).pvalue > 0.01
    assert np.isfinite(tasks["cancel_s"]).mean() == pytest.approx(0.02, rel=0.1)


def test_draw_tasks_with_larger_count_keeps_prefix():
    assert (draw_rig_tasks(50) == draw_rig_tasks(5000)[:50]).all()


def test_draw_outages_matches_rig_intervals():
    tasks = draw_rig_tasks(200_000)
    outages = draw_outages(hwctl.load_rig("quantum").system, tasks, np.random.default_rng(0))
    _, (error_count, maintenance_count) = np.unique([outage.state for outage in outages], return_counts=True)
    total_node_s = NODE_COUNT * tasks["arrival_s"][-1]
    assert total_node_s / error_count == pytest.approx(1510, rel=0.1)
    assert total_node_s / maintenance_count == pytest.approx(900, rel=0.01)


def test_run_horizon_overrides_rig_task_count():
    assert hwctl.run("quantum-paper", duration="1h").metrics["tasks"] == pytest.approx(1800, rel=0.1)
    assert hwctl.run("quantum-paper", steps=700).steps == 700
    assert hwctl.run("quantum-paper", duration="1ms").metrics["tasks"] == 0
