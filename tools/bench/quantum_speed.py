"""Time noisy simulations of a 127-qubit device in hwctl and in Qiskit Aer, and time batches of increasing size."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from qiskit import qasm2, transpile
from qiskit.circuit.library import efficient_su2
from qiskit.circuit.random import random_circuit
from qiskit.quantum_info import SparsePauliOp, hellinger_fidelity
from qiskit_aer import AerSimulator
from qiskit_aer.primitives import EstimatorV2

import hwctl
from hwctl.cli.display import print_table
from hwctl.qpu.device_lookup import find_device
from hwctl.qpu.jobs.aer import simulate_with_noise
from hwctl.qpu.jobs.samples import count_outcomes
from hwctl.qpu.transpile.program import Program
from hwctl.qpu.transpile.qubit_mapping import expand_circuit
from tools.bench.commands import measure_peak_memory_mb
from tools.bench.timing import time_call

DEVICE_NAME = "fake_sherbrooke"
TIMED_SHOTS = 1024
AGREEMENT_SHOTS = 200_000


def make_small_circuit(seed: int):
    return random_circuit(2 + seed % 4, 6, max_operands=2, measure=True, seed=seed)


def benchmark_circuit(circuit, device, full_simulator: AerSimulator, rng: np.random.Generator) -> tuple[str, ...]:
    """Simulate `circuit` with noise in Aer and in hwctl, and return a table row that compares them.

    The row has the simulation times, and the Hellinger fidelity between the two distributions of outcomes.
    """
    program = Program(circuit)
    best_qubits = tuple(program.get_placements(device).qubits[0].tolist())
    executable = program.get_executable(device, best_qubits)
    full_circuit = expand_circuit(executable.circuit, executable.qubits, device.node.qubits)
    full_circuit = transpile(full_circuit, device.backend, optimization_level=0, scheduling_method="alap")

    def run_with_aer(shot_count):
        return full_simulator.run(full_circuit, shots=shot_count).result().get_counts()

    def run_with_hwctl(shot_count):
        [samples] = simulate_with_noise(device, executable, np.empty((1, 0)), shot_count, rng)
        return count_outcomes(samples, program.registers)

    _, hwctl_cold_s = time_call(partial(run_with_hwctl, TIMED_SHOTS))
    _, run_circuits_s = time_call(partial(hwctl.run_circuits, circuit, fleet=DEVICE_NAME), 5)
    _, aer_s = time_call(partial(run_with_aer, TIMED_SHOTS), 3)
    _, hwctl_warm_s = time_call(partial(run_with_hwctl, TIMED_SHOTS), 9)
    distribution_fidelity = hellinger_fidelity(run_with_aer(AGREEMENT_SHOTS), run_with_hwctl(AGREEMENT_SHOTS))
    time_cells = [f"{time_s * 1e3:,.0f} ms" for time_s in (aer_s, hwctl_cold_s, hwctl_warm_s, run_circuits_s)]
    return f"{circuit.num_qubits}", *time_cells, f"{distribution_fidelity:.5f}"


def benchmark_single_circuits() -> None:
    device = find_device(DEVICE_NAME)
    rng = np.random.default_rng(0)
    full_simulator, setup_s = time_call(partial(AerSimulator.from_backend, device.backend))
    rows = [benchmark_circuit(make_small_circuit(seed), device, full_simulator, rng) for seed in (101, 102, 103)]
    headings = ("qubits", "from_backend", "hwctl, first", "hwctl", "run_circuits", "agreement")
    print_table(f"{TIMED_SHOTS:,} shots on {DEVICE_NAME}; from_backend's setup takes {setup_s:.1f} s", headings, rows)


def benchmark_vqe_step() -> None:
    backend = find_device(DEVICE_NAME).backend
    ansatz = efficient_su2(4, reps=1)
    hamiltonian = SparsePauliOp(["ZZII", "IZZI", "IIZZ", "XIII", "IXII", "IIXI", "IIIX"])
    angles = np.random.default_rng(0).uniform(0, 6, ansatz.num_parameters)
    transpiled_ansatz = transpile(ansatz, backend, seed_transpiler=0)
    transpiled_pub = (transpiled_ansatz, hamiltonian.apply_layout(transpiled_ansatz.layout), angles)
    cases = [
        ("Aer's EstimatorV2.from_backend", EstimatorV2.from_backend(backend), transpiled_pub),
        ("hwctl.Estimator", hwctl.Estimator(DEVICE_NAME), (ansatz, hamiltonian, angles)),
    ]

    def estimate_energy(estimator, pub):
        return estimator.run([pub]).result()

    rows = []
    for label, estimator, pub in cases:
        _, time_s = time_call(partial(estimate_energy, estimator, pub), 7)
        rows.append((label, f"{time_s * 1e3:,.0f} ms"))
    print_table("One step of a VQE on 4 qubits", ("", ""), rows)


def benchmark_batches() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as directory_name:
        working_directory = Path(directory_name)
        for circuit_count in (1, 100, 1000):
            circuit_directory = working_directory / str(circuit_count)
            circuit_directory.mkdir()
            for seed in range(circuit_count):
                qasm2.dump(make_small_circuit(seed), circuit_directory / f"{seed}.qasm")
            command = f"quantum run {circuit_directory.name}"
            peak_memory_mb, time_s = time_call(partial(measure_peak_memory_mb, command, working_directory))
            rows.append((f"{circuit_count:,}", f"{time_s:.1f} s", f"{peak_memory_mb:.0f} MB"))
    print_table("hwctl quantum run, on the default fleet", ("circuits", "time", "peak memory"), rows)


if __name__ == "__main__":
    benchmark_single_circuits()
    benchmark_vqe_step()
    benchmark_batches()
