"""Tests of `hwctl.replay`, and of analysing a run whose process was killed."""

import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import hwctl
from hwctl.domains.edge import Plan
from tests.support.edge_rigs import make_cluster, make_constant_agent, make_edge_rig
from tests.support.processes import is_running, run_hwctl, start_process, wait_until

BASELINE_AGENTS = {"edge": "rule", "mesh": "local", "quantum": "random", "usb": "fcfs"}


@pytest.mark.parametrize(("domain", "baseline"), BASELINE_AGENTS.items())
def test_replay_agrees_for_recorded_agent_and_disagrees_for_baseline(domain, baseline):
    run = hwctl.run(domain, steps=40, seed=3, out="run")
    recorded_result = hwctl.replay("run", agent=run.agent, show=2)
    assert recorded_result.steps == 40
    assert recorded_result.disagreements == 0
    assert recorded_result.largest == []

    baseline_result = hwctl.replay("run", agent=baseline, show=2)
    assert baseline_result.disagreements > 10
    assert baseline_result.refused == 0
    assert len(baseline_result.largest) == 2


def test_replay_uses_recorded_options_unless_overridden():
    hwctl.run("edge", agent="rule", set={"agent.busy": 0.4}, steps=5, out="run")
    assert hwctl.replay("run", agent="rule").disagreements == 0
    assert hwctl.replay("run", agent="rule", set={"agent.busy": 0.8}).disagreements == 5


def test_replay_ignores_recorded_device_option():
    hwctl.run("quantum", agent="vqc-ppo", steps=3, out="run")
    metadata = json.loads(Path("run/run.json").read_text())
    metadata["rig"]["agent"]["device"] = "missing.py:Device"
    Path("run/run.json").write_text(json.dumps(metadata))
    assert hwctl.replay("run", agent="vqc-ppo").disagreements == 0


def test_edge_plan_difference_is_fraction_of_rerouted_tasks():
    rig = make_edge_rig(make_cluster({"a": (50, 30), "b": (50, 10)}, [("a", "b", 0.1)]))
    hwctl.run(rig, agent=make_constant_agent(Plan({"a": {"b": 0.5}})), steps=1, out="run")
    [disagreement] = hwctl.replay("run", agent=make_constant_agent(Plan({"a": {"b": 0.1}}, {"b": 0.2}))).largest
    assert disagreement.size == pytest.approx((0.4 * 30 + 0.2 * 10) / 40)
    assert disagreement.done == "a: 50% here, 50% to b"
    assert hwctl.replay("run", agent=make_constant_agent(Plan({"a": {"c": 1}}))).refused == 1


@pytest.mark.parametrize(
    ("domain", "baseline"),
    [
        pytest.param(domain, baseline, marks=() if domain == "usb" else pytest.mark.full)
        for domain, baseline in BASELINE_AGENTS.items()
    ],
)
def test_killed_run_can_be_analysed_and_its_shadow_exits(domain, baseline):
    command = ["hwctl", "run", domain, "--steps", 300_000, "--shadow", baseline, "--out", "run"]
    steps_path = Path("run/steps.jsonl")
    with start_process(*command, stderr=subprocess.DEVNULL) as run_process:
        wait_until(lambda: Path("run/shadow.json").exists() and steps_path.stat().st_size > 100_000)
        [shadow_process] = psutil.Process(run_process.pid).children()
        run_process.send_signal(signal.SIGKILL)
    with steps_path.open("a") as file:
        file.write('{"step": 9')  # A truncated last line.

    step_count = hwctl.load_run("run").steps
    assert step_count > 0
    assert json.loads(run_hwctl("replay", "run", "--agent", baseline, "--json").stdout)["steps"] == step_count
    assert hwctl.calibrate("run", out="fitted.toml").steps == min(step_count, 5000)
    assert "killed" in hwctl.report("run", out="page.html").read_text()
    wait_until(lambda: not is_running(shadow_process))
