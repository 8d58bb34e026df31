"""Tests of the noisy simulation of a region, compared with Aer's model of the entire device."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit import QuantumCircuit, transpile
from qiskit.quantum_info import SuperOp
from qiskit_aer import AerSimulator
from qiskit_aer.noise import thermal_relaxation_error
from scipy import stats

import hwctl
from hwctl.qpu.jobs import aer
from hwctl.qpu.jobs.samples import build_register_layout, count_outcomes
from hwctl.qpu.transpile.qubit_mapping import expand_circuit
from tests.support.circuits import compile_for_best_placement, get_most_frequent_outcome, make_ghz_circuit


def test_region_noise_matches_full_device_model():
    circuit = make_ghz_circuit(4).remove_final_measurements(inplace=False)
    circuit.delay(20, 0, "us")
    circuit.h(range(4))
    circuit.measure_all()
    device, executable = compile_for_best_placement(circuit, "fake_jakarta")
    physical_circuit = expand_circuit(executable.circuit, executable.qubits, 7)
    scheduled_circuit = transpile(physical_circuit, device.backend, optimization_level=0, scheduling_method="alap")
    simulator = AerSimulator.from_backend(device.backend)
    expected_counts = simulator.run(scheduled_circuit, shots=200_000, seed_simulator=1).result().get_counts()
    [samples] = aer.simulate_with_noise(device, executable, np.empty((1, 0)), 200_000, np.random.default_rng(0))
    outcome_counts = count_outcomes(samples, build_register_layout(circuit))
    assert (
        stats.chi2_contingency(
            [[outcome_counts[bitstring], expected_counts[bitstring]] for bitstring in expected_counts]
        ).pvalue
        > 0.01
    )
    assert executable.timeline.duration_s == pytest.approx(scheduled_circuit.estimate_duration(device.target), rel=0.01)


@given(st.floats(1e-6, 1e-3), st.floats(0.01, 2), st.floats(0, 1e-3))
def test_relaxation_channel_matches_aer(t1_s, t2_to_t1_ratio, idle_s):
    t2_s = t2_to_t1_ratio * t1_s
    expected_channel = thermal_relaxation_error(t1_s, t2_s, idle_s).to_quantumchannel()
    relaxation_channel = SuperOp(aer._build_relaxation_channel(t1_s, t2_s, idle_s))
    assert np.allclose(relaxation_channel.data, expected_channel.data, atol=1e-7)


def test_store_instruction_runs_despite_unsupported_circuit_in_batch():
    store_circuit = QuantumCircuit(2, 2)
    store_circuit.x(0)
    store_circuit.measure(0, 0)
    store_circuit.store(store_circuit.clbits[1], store_circuit.clbits[0])
    stretch_circuit = make_ghz_circuit(2)
    stretch_circuit.delay(stretch_circuit.add_stretch("later"), 0)
    _, store_result = hwctl.run_circuits([stretch_circuit, store_circuit], fleet="fake_manila").results
    assert get_most_frequent_outcome(store_result.counts) == "11"


def test_adjacent_seeds_and_circuits_have_independent_shots():
    circuit = QuantumCircuit(1, 12)
    for clbit_index in range(12):
        circuit.h(0)
        circuit.measure(0, clbit_index)
    seed_0_results, seed_1_results, repeated_results = (
        hwctl.run_circuits([circuit] * 2, fleet="fake_manila", shots=100, seed=seed).results for seed in (0, 1, 1)
    )
    first_outcomes = set(seed_0_results[0].counts)
    assert len(first_outcomes & set(seed_0_results[1].counts)) < 15
    assert len(first_outcomes & set(seed_1_results[0].counts)) < 15
    assert seed_1_results == repeated_results
