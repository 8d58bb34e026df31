"""Tests of the Qiskit and PennyLane executors, compared with PennyLane's backpropagation."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pennylane as qml
import pytest
import torch
from qiskit.providers.basic_provider import BasicSimulator
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime.fake_provider import FakeJakartaV2

import hwctl
from hwctl.agents.vqc import VQC
from hwctl.agents.vqc.executors import parameter_shift
from hwctl.qpu.device import Device
from hwctl.qpu.device_lookup import find_device
from hwctl.qpu.jobs import job_queue
from tests.support.fake_ibm_service import serve_fake_ibm_service
from tests.support.vqc_reference import (
    assert_tensors_close,
    differentiate_layer,
    differentiate_with_pennylane,
    make_test_case,
)

PROJECT_ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("shape", "device"),
    [
        ((1, 1, 1), None),
        ((4, 3, 3, "yz"), qml.device("default.qubit", wires=["a", "b", "c", "d", "e"])),
        ((3, 2, 2), "lightning.qubit"),
    ],
)
def test_pennylane_parameter_shift_matches_backpropagation(shape, device, monkeypatch):
    monkeypatch.setattr(parameter_shift, "_MAX_VALUES_PER_CALL", 10_000)
    test_case = make_test_case(*shape, dtype=torch.float64, executor="pennylane", device=device)
    assert_tensors_close(differentiate_layer(*test_case), differentiate_with_pennylane(*test_case), 1e-12)


@pytest.mark.parametrize(("shape", "device"), [((1, 2, 2), None), ((4, 3, 1, "yz"), None), ((2, 2, 1), BasicSimulator)])
def test_qiskit_parameter_shift_matches_backpropagation(shape, device):
    test_case = make_test_case(*shape, executor="qiskit", device=device, shots=4000, seed=0)
    assert_tensors_close(differentiate_layer(*test_case), differentiate_with_pennylane(*test_case), 0.08)


def test_qiskit_transpiles_once_and_runs_one_job_per_pass(monkeypatch):
    called_method_names = []

    def record_calls(cls, method_name):
        original_method = getattr(cls, method_name)

        def call_and_record(*args, **kwargs):
            called_method_names.append(method_name)
            return original_method(*args, **kwargs)

        monkeypatch.setattr(cls, method_name, call_and_record)

    record_calls(Device, "compile_circuit")
    record_calls(AerSimulator, "run")
    layer, inputs, output_gradient = make_test_case(11, 3, 20, executor="qiskit", shots=2000, seed=0, std=0.2)
    expected_outputs, _, _ = differentiate_with_pennylane(layer, inputs, output_gradient)
    assert_tensors_close([layer(inputs)], [expected_outputs], 0.09)
    layer(inputs[:1]).sum().backward()
    assert called_method_names == ["compile_circuit", "run", "run", "run"]


@pytest.mark.parametrize("executor", ["qiskit", "pennylane"])
def test_shot_noise_is_binomial_and_reproducible_by_seed(executor):
    def sample_outputs(seed):
        layer = VQC(1, 1, executor=executor, shots=25, seed=seed).requires_grad_(False)
        layer.weights.zero_()
        return torch.cat([layer(torch.full((100, 1), torch.pi / 2)) for _ in range(2)])

    outputs = sample_outputs(seed=1)
    assert float(outputs.std()) == pytest.approx(25**-0.5, rel=0.15)
    assert outputs.equal(sample_outputs(seed=1))
    assert not outputs.equal(sample_outputs(seed=2))
    assert not outputs[:100].equal(outputs[100:])


def test_frozen_layer_shifts_only_inputs(monkeypatch):
    layer, inputs, output_gradient = make_test_case(3, 2, 1, executor="pennylane")
    _, expected_input_gradient, _ = differentiate_with_pennylane(layer, inputs, output_gradient)
    row_counts = []
    original_compute = layer.executor.compute_expectations

    def compute_and_record(angles):
        row_counts.append(len(angles))
        return original_compute(angles)

    monkeypatch.setattr(layer.executor, "compute_expectations", compute_and_record)
    layer.requires_grad_(False)
    layer(inputs.requires_grad_()).backward(output_gradient)
    assert_tensors_close([inputs.grad], [expected_input_gradient], 1e-6)
    assert row_counts == [1, 6]


def test_gradient_over_simulation_time_limit_raises():
    layer = VQC(12, 3, executor="qiskit", device="fake_guadalupe")
    inputs = torch.zeros(64, 12).numpy()
    output_gradient = torch.ones(64, 12).numpy()
    with pytest.raises(hwctl.InputError, match="would take hours"):
        layer.executor.compute_gradients(inputs, layer.weights.detach().numpy(), output_gradient, (True, True))


def test_snapshot_damping_matches_aer_device_model():
    def measure_damping(device):
        layer, inputs, output_gradient = make_test_case(4, 3, 6, executor="qiskit", device=device, shots=4000, seed=0)
        exact_outputs, _, _ = differentiate_with_pennylane(layer, inputs, output_gradient)
        return float((layer(inputs).detach() * exact_outputs).sum() / exact_outputs.square().sum())

    snapshot_damping = measure_damping("fake_jakarta")
    damping_without_idle_decay = measure_damping(AerSimulator.from_backend(FakeJakartaV2()))
    assert damping_without_idle_decay - 0.1 < snapshot_damping < damping_without_idle_decay + 0.02
    assert damping_without_idle_decay + 0.02 < 0.95


def test_qiskit_uses_low_error_qubits_without_ancillas():
    device = find_device("fake_guadalupe")
    assert len(VQC(10, 3, executor="qiskit", device=device).executor.runner.executable.qubits) == 10
    [qubit_index] = VQC(1, 1, executor="qiskit", device=device).executor.runner.executable.qubits
    assert device.node.readout_error[qubit_index] == pytest.approx(min(device.node.readout_error), abs=0.002)


@pytest.mark.full
def test_real_device_gets_one_job_per_batch_within_budget(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with serve_fake_ibm_service(monkeypatch) as service:
        layer, inputs, output_gradient = make_test_case(3, 2, 8, executor="qiskit", device="ibm_manila", max_qpu_s=15)
        exact_outputs, _, _ = differentiate_with_pennylane(layer, inputs, output_gradient)
        assert_tensors_close([layer(inputs)], [exact_outputs], 0.12)
        assert len(service.jobs) == 1
        with pytest.raises(hwctl.InputError, match="max_qpu_s leaves"):
            copy.deepcopy(layer)(inputs.repeat(5, 1))
        monkeypatch.setattr(job_queue, "MAX_JOB_SHOTS", 5 * 1024)
        assert_tensors_close([layer(inputs)], [exact_outputs], 0.12)
        assert len(service.jobs) == 3
        monkeypatch.setattr(job_queue.JobQueue, "wait_for_results", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            layer(inputs[:1])
        assert service.jobs[3].status == "Cancelled"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": "qiskit", "device": "fake_manila"}, "has 6 qubits, but fake_manila has only 5"),
        ({"executor": "qiskit", "device": "fake_guadeloupe"}, 'did you mean "fake_guadalupe"'),
        ({"executor": "qiskit", "shots": 0}, "shots is 0"),
        ({"executor": "pennylane", "device": "default.qbit"}, 'did you mean "default.qubit"'),
        ({"executor": "pennylane", "device": qml.device("default.qubit", wires=2)}, "has 6 qubits, but .* only 2"),
        ({"executor": "pennylane"}, "not finite"),
    ],
)
def test_invalid_option_or_input_raises_input_error(options, message):
    with pytest.raises(hwctl.InputError, match=message):
        VQC(6, 1, **options)(torch.full((6,), torch.nan))


@pytest.mark.full
def test_pennylane_qiskit_devices_match_backpropagation():
    subprocess.run([PROJECT_ROOT / "tools" / "install_baseline", "pennylane-qiskit", "plugin"], check=True)
    python_source = """
import pennylane as qml
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from tests.support.vqc_reference import (
    assert_tensors_close, differentiate_layer, differentiate_with_pennylane, make_test_case
)
for device, tolerance in ("qiskit.aer", 0.15), (qml.device("qiskit.remote", wires=5, backend=FakeManilaV2()), 0.3):
    test_case = make_test_case(2, 1, 2, executor="pennylane", device=device, shots=2000, seed=0)
    assert_tensors_close(differentiate_layer(*test_case), differentiate_with_pennylane(*test_case), tolerance)
"""
    subprocess.run(
        [sys.executable, "-c", python_source], check=True, env=os.environ | {"PYTHONPATH": f"plugin:{PROJECT_ROOT}"}
    )
