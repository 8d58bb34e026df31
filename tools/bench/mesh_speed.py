"""The mesh simulator's speed at several sizes and against SimPy, and its accuracy against live peers."""

from functools import partial
from statistics import fmean, median

import numpy as np

import hwctl
from hwctl.cli.display import print_table
from hwctl.core.config.rig import Rig
from hwctl.core.seeds import split_seed
from hwctl.core.support.formatting import format_metric
from hwctl.domains.mesh.demand import MeshWorkload
from hwctl.domains.mesh.simulation.radio import sample_trajectories
from tools.bench.baselines.simpy_mesh import MeshTask, simulate_mesh
from tools.bench.timing import time_call

LATENCY_METRIC = "mean_latency_s"
MAX_SIMPY_DEVICES = 300


def prepare_simpy_run(rig: Rig, duration_s: float, seed: int) -> partial[tuple[list[float], float]]:
    """Return a function that simulates `rig` in SimPy. That function returns the task latencies and the total energy.

    The tasks and the initial device positions match those of `hwctl.run` with the same seed. The velocities differ.
    """
    component_seeds = split_seed(seed)
    demand = rig.workload
    workload = MeshWorkload(demand, rig.system)
    workload.reset(component_seeds.workload)
    tasks = [
        MeshTask(arrival_s, device_index, relative_work * demand.mean_cycles, relative_size * demand.mean_bytes)
        for _, device_index, arrival_s, relative_work, relative_size in workload.take(duration_s).tolist()
    ]
    trajectories = sample_trajectories(rig.system, rig.system.devices, np.random.default_rng(component_seeds.system))
    initial_positions = (trajectories["start_x"] + 1j * trajectories["start_y"]).tolist()
    return partial(simulate_mesh, rig.system, initial_positions, tasks, seed)


def benchmark_mesh(device_count: int) -> list[str]:
    """Time hwctl and SimPy on a mesh of `device_count` devices, and return a table row.

    The row shows the tasks simulated per second, hwctl's speedup over SimPy, and the gossip records per second. SimPy
    is skipped if `device_count` exceeds `MAX_SIMPY_DEVICES`. The SimPy and speedup cells are then empty.
    """
    rig = hwctl.load_rig("mesh", {"system.devices": device_count})
    duration_s = 18_000 / device_count
    task_rates: dict[str, list[float]] = {"earliest-finish": [], "gan-rao": [], "SimPy": []}
    for seed in range(3):
        for agent_name in ("earliest-finish", "gan-rao"):
            hwctl.run(rig, agent=agent_name, steps=1)  # This loads the kernels.
            run, elapsed_s = time_call(partial(hwctl.run, rig, agent=agent_name, duration=duration_s, seed=seed))
            task_rates[agent_name].append(run.metrics["tasks"] / elapsed_s)
        if device_count <= MAX_SIMPY_DEVICES:
            (latencies_s, _), elapsed_s = time_call(prepare_simpy_run(rig, duration_s / 10, seed))
            task_rates["SimPy"].append(len(latencies_s) / elapsed_s)
    rate_cells = [
        f"{median(task_rate_samples):,.0f}" if task_rate_samples else "" for task_rate_samples in task_rates.values()
    ]
    speedup_cell = ""
    if task_rates["SimPy"]:
        speedup_cell = f"{median(task_rates['earliest-finish']) / median(task_rates['SimPy']):.0f}"
    return [str(device_count), *rate_cells, speedup_cell, f"{run.metrics['gossip_records_per_s']:.0f}"]


def measure_speed() -> None:
    headings = ("devices", "earliest-finish", "gan-rao", "SimPy", "ratio", "gossip records per second per device")
    rows = [benchmark_mesh(device_count) for device_count in (30, 300, 3000)]
    print_table("Tasks per second through hwctl.run", headings, rows)


def compare_with_simpy() -> None:
    static_rig = hwctl.load_rig("mesh", {"system.speed_m_per_s": [0, 0]})
    sim_latency_s = hwctl.run(static_rig, agent="earliest-finish").metrics[LATENCY_METRIC]
    run_simpy = prepare_simpy_run(static_rig, 60, 0)
    simpy_latencies_s, _ = run_simpy()
    print(f"With stationary devices, the mean latencies differ by {sim_latency_s / fmean(simpy_latencies_s) - 1:+.2%}")


def compare_with_live_peers() -> None:
    rows = []
    for seed in range(3):
        run_mesh = partial(hwctl.run, "mesh", seed=seed, duration=30, set={"system.devices": 10})
        simulated_metrics = run_mesh().metrics
        live_metrics = run_mesh(backend="zmq").metrics
        difference_cells = [
            f"{live_metrics[metric_name] / simulated_metrics[metric_name] - 1:+.1%}"
            for metric_name in (LATENCY_METRIC, "energy_per_task_j")
        ]
        completed_cell = f"{live_metrics['completed']} of {live_metrics['tasks']}"
        rows.append(
            [str(seed), completed_cell, format_metric(LATENCY_METRIC, live_metrics[LATENCY_METRIC]), *difference_cells]
        )
    print_table("Ten live peers under gan-rao", ("seed", "completed", "latency", "against sim", "energy"), rows)


if __name__ == "__main__":
    measure_speed()
    compare_with_simpy()
    compare_with_live_peers()
