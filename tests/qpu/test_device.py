"""Tests of placement and transpilation, compared with Qiskit's results on the entire device."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister
from qiskit.circuit import Clbit
from qiskit.circuit.random import random_circuit
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Statevector, hellinger_fidelity
from qiskit_aer import AerSimulator

import hwctl
from hwctl.qpu.device_lookup import find_device
from hwctl.qpu.transpile.qubit_mapping import expand_circuit
from tests.support.circuits import (
    compile_for_best_placement,
    get_most_frequent_outcome,
    make_bitstring_circuit,
    make_ghz_circuit,
)


@settings(max_examples=25)
@given(
    st.integers(0, 10**6),
    st.integers(1, 5),
    st.sampled_from(["fake_jakarta", "fake_cairo", "fake_sherbrooke", "fake_almaden"]),
)
def test_compiled_circuit_is_native_connected_and_equivalent(seed, width, device_name):
    circuit = random_circuit(width, 4, max_operands=min(width, 3), seed=seed)
    expected_probabilities = Statevector(circuit).probabilities_dict()
    circuit.measure_all()
    device, executable = compile_for_best_placement(circuit, device_name)
    physical_circuit = expand_circuit(executable.circuit, executable.qubits, device.node.qubits)
    for instruction in physical_circuit.data:
        qubit_indices = tuple(physical_circuit.find_bit(qubit).index for qubit in instruction.qubits)
        assert instruction.name == "barrier" or device.target[instruction.name][qubit_indices].error < 0.5
    if len(executable.qubits) != 1:
        assert nx.is_connected(nx.Graph(list(device.backend.coupling_map)).subgraph(executable.qubits))
    outcome_counts = AerSimulator().run(executable.circuit, shots=4000, seed_simulator=1).result().get_counts()
    assert hellinger_fidelity(outcome_counts, expected_probabilities) > 0.99


def test_placement_selects_best_qubit_pair():
    target = find_device("fake_algiers").target

    def compute_success_probability(qubit_pair):
        return (1 - target["cx"][qubit_pair].error) * np.prod(
            [1 - target["measure"][qubit,].error for qubit in qubit_pair]
        )

    _, executable = compile_for_best_placement(make_bitstring_circuit("00"), "fake_algiers")
    best_probability = max(map(compute_success_probability, target["cx"]))
    assert compute_success_probability(executable.qubits) == pytest.approx(best_probability, abs=2e-3)


@pytest.mark.parametrize(
    "fleet",
    [["fake_sherbrooke"], [AerSimulator()], [BasicSimulator()], [GenericBackendV2(6, seed=1)]],
    ids=lambda fleet: type(fleet[0]).__name__,
)
def test_counts_use_qiskit_key_format_on_any_backend(fleet):
    low_register = ClassicalRegister(3, "size")
    high_register = ClassicalRegister(2, "for")
    circuit = QuantumCircuit(QuantumRegister(40), low_register, high_register)
    circuit.x([30, 7])
    circuit.cx(30, 2)
    circuit.swap(2, 11)
    circuit.barrier()
    circuit.measure([11, 2, 7], [low_register[0], low_register[1], high_register[1]])
    [result] = hwctl.run_circuits(circuit, fleet=fleet).results
    assert get_most_frequent_outcome(result.counts) == "10 001"


def test_counts_include_bits_outside_registers():
    circuit = QuantumCircuit(QuantumRegister(2), [Clbit(), Clbit()])
    circuit.x(0)
    circuit.measure([0, 1], [0, 1])
    [result] = hwctl.run_circuits(circuit, fleet="fake_manila").results
    assert get_most_frequent_outcome(result.counts) == "01"


def test_dynamic_circuit_runs_only_on_device_with_control_flow():
    circuit = QuantumCircuit(3, 3)
    circuit.x(0)
    circuit.measure(0, 0)
    with circuit.if_test((circuit.cregs[0], 1)):
        circuit.x(2)
    with circuit.for_loop(range(3)):
        circuit.cx(2, 1)
    circuit.reset(0)
    circuit.measure(range(3), range(3))
    [result] = hwctl.run_circuits(circuit, fleet="fake_guadalupe,fake_manila").results
    assert result.node == "fake_manila"
    assert get_most_frequent_outcome(result.counts) == "110"
    [unsupported_result] = hwctl.run_circuits(circuit, fleet="fake_guadalupe").results
    assert "needs if_else" in unsupported_result.error


def test_device_without_working_couplers_runs_only_one_qubit_circuits():
    circuits = [make_bitstring_circuit("1"), make_ghz_circuit(2)]
    one_qubit_result, two_qubit_result = hwctl.run_circuits(circuits, fleet="fake_kyoto").results
    assert get_most_frequent_outcome(one_qubit_result.counts) == "1"
    assert "needs 2 connected qubits, but the device has 1" in two_qubit_result.error


def test_predicted_fidelity_matches_measured_and_selects_device():
    device_names = ["fake_manila", "fake_jakarta", "fake_bogota", "fake_algiers", "fake_torino", "fake_quito"]
    results = [
        hwctl.run_circuits(make_ghz_circuit(5), fleet=device_name, shots=4000).results[0]
        for device_name in device_names
    ]
    assert np.mean([abs(result.predicted_fidelity - result.measured_fidelity) for result in results]) < 0.03
    best_result = max(results, key=lambda result: result.predicted_fidelity)
    [fleet_result] = hwctl.run_circuits(make_ghz_circuit(5), fleet=device_names).results
    assert fleet_result.node == best_result.node
