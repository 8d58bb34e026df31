import pytest

import hwctl
from hwctl.domains.mesh.problem import TASKS_PER_DEVICE, OffloadingProblem


@pytest.mark.parametrize("device_count", [2, 200])
def test_episodes_have_tasks_if_demand_comes_only_from_one_arrival_rate(device_count):
    device_tables = [{"id": f"d{index}"} for index in range(device_count)]
    device_tables[0]["arrival_rate"] = 50.0
    rig = hwctl.load_rig("mesh", {"system.devices": device_tables, "workload.calm_load": 0, "workload.burst_load": 0})
    problem = OffloadingProblem(rig, episodes=12)
    assert len(problem.reset(0)) == 12
    for episode in problem.episodes:
        assert len(episode.arrivals) == TASKS_PER_DEVICE * len(episode.sim.views)
