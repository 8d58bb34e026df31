"""Tests of `hwctl.Sampler` and `hwctl.Estimator`, compared with Qiskit's statevector primitives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister
from qiskit.circuit import Parameter
from qiskit.circuit.library import efficient_su2, real_amplitudes
from qiskit.primitives import BaseEstimatorV2, BaseSamplerV2, StatevectorEstimator, StatevectorSampler
from qiskit.quantum_info import SparseObservable, SparsePauliOp, random_pauli_list
from qiskit_aer import AerSimulator
from scipy.optimize import minimize

import hwctl
from hwctl.qpu.device import Device
from tests.support.circuits import make_bitstring_circuit, make_ghz_circuit


@pytest.fixture(scope="module")
def noiseless_estimator():
    return hwctl.Estimator([AerSimulator()], seed=0)


def test_sampler_matches_statevector_sampler():
    first_register = ClassicalRegister(1, "first")
    second_register = ClassicalRegister(9, "second")
    circuit = QuantumCircuit(QuantumRegister(3), first_register, second_register, metadata={"custom": 1})
    circuit.rx(Parameter("angle"), 0)
    circuit.rz(Parameter("idle"), 2)
    circuit.cx(0, 1)
    circuit.measure([0, 1, 2], [first_register[0], second_register[8], second_register[1]])
    pubs = [(circuit, np.pi * np.array([[[0, 1], [1, 0], [3, 1]]] * 2), 5), make_bitstring_circuit("110")]
    sampler = hwctl.Sampler([AerSimulator()])
    assert isinstance(sampler, BaseSamplerV2)
    for actual_result, expected_result in zip(
        sampler.run(pubs).result(), StatevectorSampler().run(pubs).result(), strict=True
    ):
        assert dict(actual_result.data) == dict(expected_result.data)
        assert actual_result.metadata.items() >= expected_result.metadata.items()
    with pytest.raises(hwctl.HwctlError, match="pub 1: has no measurement"):
        sampler.run([make_ghz_circuit(2), QuantumCircuit(1)])


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_estimator_matches_exact_values_within_standard_errors(noiseless_estimator, seed):
    rng = np.random.default_rng(seed)
    circuit = QuantumCircuit(4).compose(efficient_su2(3, reps=1), [3, 0, 1])
    observables = [
        [SparsePauliOp(random_pauli_list(4, 5, seed + seed_offset, phase=False), rng.normal(size=5))]
        for seed_offset in (0, 1)
    ]
    pub = circuit, observables, rng.uniform(0, 6, (3, circuit.num_parameters))
    [actual_result] = noiseless_estimator.run([pub]).result()
    [expected_result] = StatevectorEstimator().run([pub]).result()
    assert actual_result.data.evs.shape == (2, 3)
    assert (abs(actual_result.data.evs - expected_result.data.evs) <= 4.5 * actual_result.data.stds + 1e-9).all()
    assert actual_result.data.stds.max() < 0.1


def test_estimator_supports_projectors(noiseless_estimator):
    circuit = QuantumCircuit(3)
    circuit.x(0)
    circuit.h(1)
    observables = [SparseObservable(label) for label in ("0+1", "Z-I", "0X0")]
    [result] = noiseless_estimator.run([(circuit, observables)]).result()
    assert result.data.evs.tolist() == [1, 0, 0]


def test_vqe_loop_transpiles_once_keeps_placement_and_converges(monkeypatch):
    compile_count = 0
    original_compile = Device.compile_circuit

    def compile_and_count(*args, **kwargs):
        nonlocal compile_count
        compile_count += 1
        return original_compile(*args, **kwargs)

    monkeypatch.setattr(Device, "compile_circuit", compile_and_count)
    hamiltonian = SparsePauliOp(["II", "IZ", "ZI", "ZZ", "XX"], [-1.052, 0.398, -0.398, -0.011, 0.181])
    ansatz = real_amplitudes(2, reps=1)
    estimator = hwctl.Estimator(agent="random", fleet="fake_algiers,fake_hanoi", seed=0)
    placements = set()

    def estimate_energy(angles):
        [result] = estimator.run([(ansatz.copy(), hamiltonian, angles)]).result()
        placements.add((result.metadata["node"], *result.metadata["qubits"]))
        return float(result.data.evs)

    optimisation_result = minimize(estimate_energy, [1, 1, 1, 1], method="COBYLA", options={"maxiter": 60})
    assert isinstance(estimator, BaseEstimatorV2)
    assert optimisation_result.fun == pytest.approx(np.linalg.eigvalsh(hamiltonian.to_matrix())[0], abs=0.05)
    assert len(placements) == 1
    assert compile_count == 1
