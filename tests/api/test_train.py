"""Tests of `hwctl.train`, of checkpoints, and of the pretrained quantum agents."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import hwctl
from hwctl.core.results.confidence_intervals import compute_crossed_interval
from tests.support.circuits import get_most_frequent_outcome, make_bitstring_circuit
from tests.support.processes import is_running, run_hwctl, start_process, wait_until

LEARNERS = ["ppo", "dqn", "a2c", "a3c"]
EXAMPLE_AGENT_PATH = Path(__file__).parents[2] / "examples/quantum/evolved.py"
SHORT_WORKLOAD_OVERRIDES = {"workload.tasks": 30}
OBJECTIVE = "weighted_success_rate"


def read_default_checkpoint(agent):
    return type(hwctl.build_agent("quantum", agent)).default_checkpoint.read_bytes()


@pytest.mark.full
def test_pretrained_agents_beat_tuned_heuristic_and_solve_paper_rig():
    [sweep_point] = hwctl.compare("quantum", agents=["value-density", *LEARNERS], seeds=40).points
    [paper_sweep_point] = hwctl.compare("quantum-paper", agents=LEARNERS, seeds=10).points
    for agent_name in LEARNERS:
        improvement_interval = sweep_point.differences[agent_name][OBJECTIVE]
        assert improvement_interval.mean > improvement_interval.ci95
        assert paper_sweep_point.agents[agent_name]["success_rate"].mean >= 0.99


@pytest.mark.full
def test_without_torch_run_succeeds_and_train_names_missing_extra():
    def run_without_torch(command):
        source_code = "import sys; sys.modules['torch'] = None; from hwctl.cli.main import main; main()"
        arguments = [sys.executable, "-c", source_code, *command.split()]
        return subprocess.run(arguments, capture_output=True, text=True, check=False)

    expected_install_command = "pip install '.[learn]'"
    run_result = run_without_torch("run quantum --agent dqn")
    assert run_result.returncode == 0, run_result.stderr
    assert expected_install_command not in run_result.stderr
    train_result = run_without_torch("train quantum --out file")
    assert train_result.returncode == 2, train_result.stderr
    assert expected_install_command in train_result.stderr


@pytest.mark.parametrize("agent", LEARNERS)
def test_pretrained_agent_generalises_to_other_fleets_and_real_circuits(agent):
    large_fleet_overrides = {
        "system.nodes": 40,
        "system.every_node.qubits": 12,
        "system.window": 50,
        "workload.rate": 6,
        "workload.tasks": 150,
    }
    single_node_overrides = {"system.nodes": 1, "system.window": 1, "workload.rate": 0.02, "workload.tasks": 40}
    for overrides in (large_fleet_overrides, single_node_overrides):
        assert hwctl.run("quantum-paper", agent=agent, set=overrides).metrics[OBJECTIVE] > 0.8
    bitstrings = ["01", "110"] * 2
    batch_result = hwctl.run_circuits(
        map(make_bitstring_circuit, bitstrings), fleet="fake_manila,fake_algiers", agent=agent
    )
    assert [get_most_frequent_outcome(result.counts) for result in batch_result.results] == bitstrings


@pytest.mark.full
def test_training_improves_is_reproducible_and_resumes():
    overrides = SHORT_WORKLOAD_OVERRIDES | {"agent.episodes": 32, "agent.batch": 512}
    set_options = [f"--set={key}={value}" for key, value in overrides.items()]
    command_result = run_hwctl("train", "quantum", "--steps", 60_000, "--out", "first", *set_options, "--json")
    scores = [evaluation["score"] for evaluation in json.loads(command_result.stdout)["curve"]]
    assert scores[-1] > max(scores[0], 0.82)
    assert len(scores) == 10
    assert command_result.stderr.count("score") == 10

    repeated_result = hwctl.train("quantum", steps=60_000, out="second", set=overrides)
    assert [evaluation.score for evaluation in repeated_result.curve] == scores

    resumed_result = hwctl.train(
        "quantum", steps=1, out="first", resume=True, set=overrides | {"agent.learning_rate": 1e-9}
    )
    assert len(resumed_result.curve) == 11
    evaluation_before_resume, evaluation_after_resume = resumed_result.curve[-2:]
    assert evaluation_after_resume.score == pytest.approx(evaluation_before_resume.score, abs=1e-3)
    assert evaluation_after_resume.steps > evaluation_before_resume.steps


@pytest.mark.full
@pytest.mark.parametrize(("agent", "signal_number"), [("dqn", signal.SIGINT), ("a3c", signal.SIGKILL)])
def test_interrupted_training_leaves_valid_checkpoint_and_no_workers(agent, signal_number):
    command = ["hwctl", "train", "quantum", "--agent", agent, "--minutes", 9, "--out", "checkpoint"]
    with start_process(*command, stderr=subprocess.DEVNULL) as process:
        wait_until(Path("checkpoint").exists)
        child_processes = psutil.Process(process.pid).children()
        process.send_signal(signal_number)
        process.wait(60)
    wait_until(lambda: not any(map(is_running, child_processes)))
    assert hwctl.run("quantum", agent=f"{agent}@checkpoint", set=SHORT_WORKLOAD_OVERRIDES).metrics["tasks"] == 30


def test_second_training_with_same_output_is_rejected():
    def start_second_training(_fraction):
        with pytest.raises(hwctl.InputError, match="another process is working on table"):
            hwctl.train("usb", out="table", steps=1, force=True)

    assert hwctl.train("usb", out="table", steps=3, progress=start_second_training).steps == 3
    assert list(Path().glob("*table*")) == [Path("table")]


def test_invalid_checkpoint_is_rejected_with_reason():
    weights = hwctl.build_agent("quantum", "ppo").weights
    checkpoint_identity = "the agent Ppo for a Fleet"
    save_file(weights, "newer", {"format": "2", "purpose": checkpoint_identity})
    save_file(
        weights | {"score.weight": np.full((1, 2), np.nan)}, "nan", {"format": "1", "purpose": checkpoint_identity}
    )
    Path("other-agent").write_bytes(read_default_checkpoint("dqn"))
    expected_messages = {
        "newer": "has format 2, and this hwctl reads up to 1",
        "nan": "not finite",
        "other-agent": "of the agent Dqn",
    }
    valid_content = read_default_checkpoint("ppo")
    for size_bytes in (5, 100, len(valid_content) - 1):
        Path(f"prefix-{size_bytes}").write_bytes(valid_content[:size_bytes])
        expected_messages[f"prefix-{size_bytes}"] = "truncated"
    for file_name, expected_message in expected_messages.items():
        with pytest.raises(hwctl.InputError, match=expected_message):
            hwctl.build_agent("quantum", f"ppo@{file_name}")


def test_save_preserves_transposed_weights_and_rejects_non_finite_weights():
    agent = hwctl.build_agent("quantum", "ppo")
    agent.weights["transposed"] = np.arange(6.0).reshape(2, 3).T
    agent.save(Path("checkpoint"))
    agent.weights["transposed"][0] = np.nan
    with pytest.raises(hwctl.AgentError, match="left as it was"):
        agent.save(Path("checkpoint"))
    assert hwctl.build_agent("quantum", "ppo@checkpoint").weights["transposed"].tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.full
def test_user_agent_can_be_trained_compared_and_retrained():
    shutil.copy(EXAMPLE_AGENT_PATH, "evolved.py")
    agent_spec = "evolved.py:Evolved"
    with pytest.raises(hwctl.InputError, match=f"run hwctl train quantum --agent {agent_spec} --out FILE"):
        hwctl.run("quantum", agent=agent_spec)

    hwctl.train("quantum", agent=agent_spec, steps=800_000, out="checkpoint")
    trained_agent_spec = f"{agent_spec}@checkpoint"
    [sweep_point] = hwctl.compare("quantum", agents=["random", trained_agent_spec], seeds=20).points
    assert sweep_point.differences[trained_agent_spec][OBJECTIVE].mean > 0.03

    [retrained_point] = hwctl.compare(
        "quantum",
        agents=["fifo", agent_spec, "ppo"],
        seeds=3,
        train_seeds=2,
        train_steps=1,
        set=SHORT_WORKLOAD_OVERRIDES,
    ).points
    [pretrained_point] = hwctl.compare("quantum", agents=["fifo", "ppo"], seeds=3, set=SHORT_WORKLOAD_OVERRIDES).points
    assert retrained_point.agents["fifo"][OBJECTIVE] == pretrained_point.agents["fifo"][OBJECTIVE]
    assert retrained_point.agents["ppo"][OBJECTIVE].mean < pretrained_point.agents["ppo"][OBJECTIVE].mean


def test_crossed_interval_covers_true_mean():
    rng = np.random.default_rng(0)
    coverage_flags = []
    for _ in range(400):
        training_effects = rng.normal(size=(4, 1))
        seed_effects = rng.normal(size=12)
        noise = rng.normal(size=(4, 12))
        confidence_interval = compute_crossed_interval((training_effects + seed_effects + noise).tolist())
        coverage_flags.append(abs(confidence_interval.mean) < confidence_interval.ci95)
    assert 0.94 < np.mean(coverage_flags) < 1
