"""Tests of `hwctl.compare`: statistics, sweeps, resuming and parallel execution."""

import csv
import json
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from scipy import stats

import hwctl
from hwctl.execution.sweep import local_executor
from hwctl.execution.sweep.trial import Trial
from tests.support.processes import find_free_addresses, run_hwctl, start_process, wait_until
from tests.support.user_project import write_project

IDLE_AGENT_SOURCE = """
import hwctl

class Idle(hwctl.Agent):
    def act(self, observation):
        return None
"""


def read_csv_rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_compare_interval_matches_t_interval_of_single_runs():
    latencies_s = [hwctl.run("edge", agent="rule", seed=seed, steps=5).metrics["mean_latency_s"] for seed in range(4)]
    latency_interval = hwctl.compare("edge", seeds=4, steps=5).points[0].agents["rule"]["mean_latency_s"]
    expected_interval = stats.ttest_1samp(latencies_s, 0).confidence_interval()
    assert latency_interval.mean - latency_interval.ci95 == pytest.approx(expected_interval.low)
    assert latency_interval.mean + latency_interval.ci95 == pytest.approx(expected_interval.high)


def test_compare_in_process_pool_matches_sequential_results(monkeypatch):
    Path("idle.py").write_text(IDLE_AGENT_SOURCE)
    sequential_comparison = hwctl.compare("edge", agents=["solver", "idle.py:Idle"], seeds=4, steps=5)
    monkeypatch.setattr(local_executor, "_PARALLEL_THRESHOLD_S", 0)
    assert hwctl.compare("edge", agents=["solver", "idle.py:Idle"], seeds=4, steps=5) == sequential_comparison


def test_compare_applies_override_only_to_agents_with_that_option():
    default_metrics = hwctl.compare("edge", seeds=1, set={}).points[0].agents
    overridden_metrics = hwctl.compare("edge", seeds=1, set={"agent.busy": 0.5}).points[0].agents
    assert default_metrics["solver"] == overridden_metrics["solver"]
    assert default_metrics["rule"] != overridden_metrics["rule"]
    with pytest.raises(hwctl.InputError, match=r"agent\.bussy"):
        hwctl.compare("edge", set={"agent.bussy": 0.5})


def test_sweep_runs_every_combination_and_writes_tables():
    sweep = {"workload.scale": [0.5, 1], "agent.busy": [0.4, 0.8]}
    comparison = hwctl.compare("edge", agents=["rule", "local"], seeds=2, steps=3, sweep=sweep, out="out")
    assert [tuple(point.set.values()) for point in comparison.points] == [(0.5, 0.4), (0.5, 0.8), (1, 0.4), (1, 0.8)]

    single_run = hwctl.run("edge", agent="rule", seed=1, steps=3, set={"workload.scale": 1, "agent.busy": 0.4})
    [run_row] = [row for row in read_csv_rows("out/runs.csv") if list(row.values())[:4] == ["1", "0.4", "rule", "1"]]
    assert float(run_row["mean_latency_s"]) == single_run.metrics["mean_latency_s"]
    assert float(read_csv_rows("out/means.csv")[0]["tasks_ci95"]) == comparison.points[0].agents["rule"]["tasks"].ci95
    assert "A sweep on edge" in Path("out/report.html").read_text()
    with pytest.raises(hwctl.InputError, match="--resume"):
        hwctl.compare("edge", out="out")


def test_resume_runs_only_missing_and_stale_trials(monkeypatch):
    rig_path = write_project(Path("project"))
    compare_options = {"agents": ["custom.py:Custom", "local"], "seeds": 3, "steps": 2}
    started_agents = []
    original_run = Trial.run

    def run_or_interrupt_trial(trial):
        started_agents.append(trial.config.agent)
        if len(started_agents) == 5:
            raise KeyboardInterrupt
        return original_run(trial)

    expected_comparison = hwctl.compare(rig_path, **compare_options)
    monkeypatch.setattr(Trial, "run", run_or_interrupt_trial)
    with pytest.raises(KeyboardInterrupt) as exception_info:
        hwctl.compare(rig_path, **compare_options, out=True)
    assert "4 of 6 runs" in exception_info.value.__notes__[0]

    [output_directory] = Path("runs").iterdir()
    with (output_directory / "trials.jsonl").open("a") as file:
        file.write('{"key": "truncated')
    assert hwctl.compare(rig_path, **compare_options, resume=True).points == expected_comparison.points
    assert len(started_agents) == 7

    Path("project/share.txt").write_text("0.2")
    assert (
        hwctl.compare(rig_path, **compare_options, resume=True, out=output_directory).points
        != expected_comparison.points
    )
    assert started_agents[7:] == ["custom.py:Custom"] * 3


def test_compare_isolates_modules_of_two_project_copies():
    rig_path = write_project(Path("old"))
    write_project(Path("new"))
    Path("new/sibling.py").write_text("def scale_share(share): return 0")
    agent_specs = ["old/custom.py:Custom", "new/custom.py:Custom"]
    [sweep_point] = hwctl.compare(rig_path, agents=agent_specs, seeds=2, steps=3).points
    assert [metrics["forwarded"].mean > 0 for metrics in sweep_point.agents.values()] == [True, False]


def test_csv_tables_escape_formula_in_agent_name():
    agent_class = type("=1+1", (hwctl.Agent,), {"act": lambda *_: None})
    hwctl.compare("edge", agents=[agent_class], seeds=1, steps=1, out="out")
    assert read_csv_rows("out/runs.csv")[0]["agent"] == "'=1+1"
    assert read_csv_rows("out/means.csv")[0]["agent"] == "'=1+1"


def test_compare_rejects_dask_with_real_backend():
    with pytest.raises(hwctl.InputError, match="one run at a time"):
        hwctl.compare("edge", backend="zmq", dask="tcp://127.0.0.1:1")


@pytest.mark.full
def test_dask_matches_local_results_without_shared_files_after_worker_loss():
    project_directory = Path("project").absolute()
    rig_path = write_project(project_directory)
    checkpoint_path = project_directory / "weights.safetensors"
    shutil.copy(hwctl.build_agent("edge", "tdb-ec").default_checkpoint, checkpoint_path)
    agents_argument = f"custom.py:Custom,tdb-ec@{checkpoint_path},solver"
    compare_arguments = [
        "compare",
        rig_path,
        "--agents",
        agents_argument,
        "--sweep",
        "workload.scale=0.5,1",
        "--seeds",
        8,
        "--json",
    ]
    run_count = 3 * 2 * 8  # agents * points * seeds

    [scheduler_address] = find_free_addresses(1)
    Path("dask-directory").mkdir()
    subprocess_options = {"cwd": "dask-directory", "stderr": subprocess.DEVNULL}
    # Each worker runs in its own mount namespace, in which the project directory is empty.
    worker_command = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs none "{project_directory}" && exec "$@"', "sh"]
    worker_command += ["dask", "worker", scheduler_address, "--nthreads", 2, "--no-nanny", "--no-dashboard"]
    worker_command += ["--host", "127.0.0.1"]
    trials_path = Path("out/trials.jsonl")
    with ExitStack() as exit_stack:
        exit_stack.enter_context(
            start_process("dask", "scheduler", "--host", scheduler_address, "--no-dashboard", **subprocess_options)
        )
        first_worker = exit_stack.enter_context(start_process(*worker_command, **subprocess_options))
        compare_process = exit_stack.enter_context(
            start_process(
                "hwctl", *compare_arguments, "--dask", scheduler_address, "--out", "out", stdout=subprocess.PIPE
            )
        )
        wait_until(lambda: compare_process.poll() or (trials_path.exists() and trials_path.read_text()))
        first_worker.kill()
        assert trials_path.read_text().count("\n") < run_count
        exit_stack.enter_context(start_process(*worker_command, **subprocess_options))
        dask_output, _ = compare_process.communicate(timeout=120)
    local_output = run_hwctl(*compare_arguments).stdout
    assert json.loads(dask_output)["points"] == json.loads(local_output)["points"]
