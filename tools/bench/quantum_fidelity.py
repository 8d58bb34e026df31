"""A benchmark of the fidelity that hwctl's choice of device and qubits achieves on the QASMBench circuits.

The baseline is Qiskit's optimisation level 3, averaged over the devices of the default fleet.
"""

import os
import sys
from pathlib import Path
from statistics import fmean

from qiskit import qasm2, transpile
from qiskit.quantum_info import hellinger_fidelity
from qiskit.transpiler import TranspilerError
from qiskit_aer import AerSimulator

import hwctl
from hwctl.core.results.confidence_intervals import compute_paired_difference
from hwctl.qpu.device_lookup import DEFAULT_FLEET, find_device

SHOTS = 8192


def run_baseline(circuit, backend, simulator):
    """Transpile `circuit` for `backend` and return its counts on `simulator`, or None if transpilation fails."""
    # Qiskit cannot schedule a dynamic circuit, so such a circuit gets no idle decay.
    scheduling_method = None if circuit.has_control_flow_op() else "alap"
    try:
        transpiled_circuit = transpile(
            circuit, backend, optimization_level=3, scheduling_method=scheduling_method, seed_transpiler=0
        )
        return simulator.run(transpiled_circuit, shots=SHOTS, seed_simulator=0).result().get_counts()
    except TranspilerError:
        return None


def main():
    circuit_directory = Path(os.environ.get("HWCTL_EXTRA_DATA", ""), "qasmbench")
    if not circuit_directory.is_dir():
        sys.exit("Set HWCTL_EXTRA_DATA to a directory that has QASMBench's small circuits in qasmbench/.")
    backends = [find_device(name).backend for name in DEFAULT_FLEET]
    simulators = [AerSimulator.from_backend(backend) for backend in backends]
    noiseless_simulator = AerSimulator()
    hwctl_fidelities = []
    baseline_fidelities = []
    prediction_errors = []
    for result in hwctl.run_circuits(circuit_directory, shots=SHOTS).results:
        circuit_path = Path(result.file)
        if result.error:
            print(f"{circuit_path.name}: {result.error}")
            continue
        circuit = qasm2.load(result.file, custom_instructions=qasm2.LEGACY_CUSTOM_INSTRUCTIONS)
        ideal_job = noiseless_simulator.run(transpile(circuit, noiseless_simulator), shots=100_000, seed_simulator=0)
        ideal_counts = ideal_job.result().get_counts()
        baseline_counts = [
            run_baseline(circuit, backend, simulator) for backend, simulator in zip(backends, simulators, strict=True)
        ]
        baseline_fidelity = fmean(hellinger_fidelity(ideal_counts, counts) for counts in baseline_counts if counts)
        hwctl_fidelity = hellinger_fidelity(ideal_counts, result.counts)
        baseline_fidelities.append(baseline_fidelity)
        hwctl_fidelities.append(hwctl_fidelity)
        prediction_errors.append(abs(hwctl_fidelity - result.predicted_fidelity))
        print(
            f"{circuit_path.stem:30} {baseline_fidelity:.3f} {hwctl_fidelity:.3f} "
            f"{result.predicted_fidelity:.3f} {result.node}",
            flush=True,
        )
    gain_interval = compute_paired_difference(hwctl_fidelities, baseline_fidelities)
    print(
        f"{len(hwctl_fidelities)} circuits: least busy {fmean(baseline_fidelities):.3f}, "
        f"hwctl {fmean(hwctl_fidelities):.3f}, a gain of {gain_interval.mean:.3f} ± {gain_interval.ci95:.3f}"
    )
    print(f"mean error of the prediction: {fmean(prediction_errors):.3f}")


if __name__ == "__main__":
    main()
