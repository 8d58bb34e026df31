"""Tests of the hybrid schedulers, whose network contains a variational circuit."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import hwctl
from hwctl.agents.vqc.executors.qiskit import QiskitExecutor
from hwctl.domains.quantum.problem import Scheduling
from tests.support.fake_ibm_service import serve_fake_ibm_service

HYBRID_AGENTS = ["vqc-ppo", "vqc-dqn", "vqc-a2c", "vqc-a3c"]
NOISY_EXECUTOR_OVERRIDES = {"agent.executor": "qiskit", "agent.device": "fake_guadalupe"}


def example_choices(episode_count=30):
    """Run `episode_count` quantum scheduling episodes for 20 steps, always selecting the first candidate action.

    Return the resulting `Choices`, which holds each episode's state and candidate actions.
    """
    problem = Scheduling(hwctl.load_rig("quantum"), episode_count)
    candidate_batch = problem.reset(0)
    for _ in range(20):
        candidate_batch = problem.step(np.zeros_like(candidate_batch.counts)).choices
    return candidate_batch


def load_torch_network(agent, choices):
    network = agent.build_network(choices)
    network.load_state_dict({name: torch.tensor(agent.weights[name]) for name in network.state_dict()})
    return network


def test_circuit_runs_once_per_decision_and_is_only_path_from_state():
    candidate_batch = example_choices()
    agent = hwctl.build_agent("quantum", "vqc-ppo")
    network = load_torch_network(agent, candidate_batch)
    output_shapes = []
    network.circuit.register_forward_hook(lambda _, inputs, outputs: output_shapes.append(outputs.shape))
    scores, value_estimates = network(candidate_batch)
    assert output_shapes == [(len(candidate_batch), 10)]
    assert agent.choose(candidate_batch).tolist() == candidate_batch.best(scores.detach().numpy()).tolist()
    for network_output in scores, value_estimates:
        [weight_gradient] = torch.autograd.grad(network_output.sum(), network.circuit.weights, retain_graph=True)
        assert weight_gradient.abs().max() > 0
    network.circuit.register_forward_hook(lambda _, inputs, outputs: torch.ones_like(outputs))
    outputs_with_states = network(candidate_batch)
    candidate_batch.states[:] = 0
    assert all(map(torch.equal, outputs_with_states, network(candidate_batch), strict=True))


@pytest.mark.parametrize("agent", HYBRID_AGENTS)
def test_default_checkpoint_succeeds_on_paper_rig(agent):
    assert hwctl.run("quantum-paper", agent=agent).metrics["success_rate"] >= 0.98


@pytest.mark.full
def test_vqc_ppo_outperforms_value_density():
    [sweep_point] = hwctl.compare("quantum", agents="value-density,vqc-ppo", seeds=20).points
    success_gain_interval = sweep_point.differences["vqc-ppo"]["weighted_success_rate"]
    assert success_gain_interval.mean - success_gain_interval.ci95 > 0


@pytest.mark.parametrize(
    "agent", [HYBRID_AGENTS[0], *(pytest.param(name, marks=pytest.mark.full) for name in HYBRID_AGENTS[1:])]
)
def test_training_is_exact_updates_weights_and_stores_circuit_shape(agent):
    small_workload_overrides = {"workload.tasks": 10, "agent.episodes": 16}
    circuit_shape_overrides = {"agent.qubits": 3, "agent.layers": 2, "agent.encoding": "yz"}
    hwctl.train(
        "quantum",
        agent=agent,
        out="file",
        steps=1000,
        set=small_workload_overrides | circuit_shape_overrides | NOISY_EXECUTOR_OVERRIDES,
    )
    first_weights = hwctl.build_agent("quantum", f"{agent}@file").weights["circuit.weights"]
    hwctl.train("quantum", agent=agent, out="file", steps=1000, set=small_workload_overrides, resume=True)
    trained_agent = hwctl.build_agent("quantum", f"{agent}@file")
    circuit_config = trained_agent.executor.config
    assert circuit_config.n_qubits == 3
    assert circuit_config.n_layers == 2
    assert circuit_config.encoding == "yz"
    assert not np.allclose(first_weights, trained_agent.weights["circuit.weights"])
    with pytest.raises(hwctl.InputError, match="is a checkpoint of the agent Vqc"):
        hwctl.build_agent("quantum", f"{agent.removeprefix('vqc-')}@file")


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sim", "qiskit"])
def test_agent_schedules_with_noisy_circuit(backend, monkeypatch):
    row_counts = []
    original_compute = QiskitExecutor.compute_expectations

    def compute_and_record(executor, angles):
        row_counts.append(len(angles))
        return original_compute(executor, angles)

    monkeypatch.setattr(QiskitExecutor, "compute_expectations", compute_and_record)
    metrics = hwctl.run(
        "quantum", agent="vqc-ppo", backend=backend, set=NOISY_EXECUTOR_OVERRIDES | {"workload.tasks": 5}
    ).metrics
    assert metrics["success_rate"] >= 0.6
    assert set(row_counts) == {1}


@pytest.mark.full
def test_real_device_requires_budget_shared_by_comparison_runs(monkeypatch):
    real_device_overrides = {"agent.executor": "qiskit", "agent.device": "ibm_manila"}
    hwctl.train("quantum", agent="vqc-a2c", out="file", steps=1, set={"agent.qubits": 2, "workload.tasks": 5})
    with serve_fake_ibm_service(monkeypatch) as service:
        with pytest.raises(hwctl.InputError, match="is a real device; set max_qpu_s"):
            hwctl.run("quantum", agent="vqc-a2c@file", set=real_device_overrides)
        with pytest.raises(hwctl.AgentError, match=r"max_qpu_s leaves 2\.0 s"):
            hwctl.compare("quantum", agents="vqc-a2c@file", seeds=3, set=real_device_overrides | {"agent.max_qpu_s": 6})
        assert not service.jobs


@pytest.mark.full
def test_inference_imports_neither_torch_nor_qiskit():
    python_source = (
        "import hwctl, sys; hwctl.run('quantum', agent='vqc-dqn'); print({'torch', 'qiskit'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", python_source], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"agent.device": "fake_guadalupe"}, 'need the executor "qiskit"'),
        ({"agent.executor": "qiskit", "agent.device": "fake_manila"}, "has 10 qubits, but fake_manila has only 5"),
        ({"agent.qubits": 4}, "has 10 qubits, 3 layers .* train"),
    ],
)
def test_invalid_option_raises_before_run(overrides, message):
    with pytest.raises(hwctl.InputError, match=message):
        hwctl.build_agent(hwctl.load_rig("quantum", overrides), "vqc-ppo")
