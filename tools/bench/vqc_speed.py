"""A benchmark of the VQC layer's speed against other libraries, each measured in a separate process."""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

import numpy as np

from hwctl.agents.vqc.circuit import CircuitConfig
from hwctl.agents.vqc.executors.native import NativeExecutor
from hwctl.cli.display import print_table
from hwctl.core.jit.arrays import FloatArray
from tools.bench.baselines.circuits import LAYER_COUNT, generate_angles

EXACT_CASES = [(4, 1), (4, 64), (4, 1024), (10, 1), (10, 64), (10, 1024), (16, 1), (16, 64), (16, 1024), (20, 1)]
"""The qubit count and batch size of each case."""
BASELINE_SIMULATORS = ("default.qubit", "lightning.qubit", "TensorCircuit-NG")
MAX_BASELINE_AMPLITUDES = 2**20
"""The most state-vector amplitudes that a baseline simulates in one call, since backpropagation stores every state.

For a larger batch, one chunk of this size is timed, and its time is scaled to the whole batch.
"""
AER_QUBIT_COUNT = 10
AER_BATCH_SIZE = 32


def time_implementation(
    name: str, qubit_count: int, batch_size: int, python_path: str = ""
) -> tuple[float, FloatArray]:
    """Time one implementation of the variational circuit in a subprocess.

    `name` is a key of `circuits.BENCHMARK_BUILDERS`. `python_path` is the subprocess's PYTHONPATH.

    Return the duration in seconds of one call of the benchmark function, and that function's result as a flat array.
    """
    command = sys.executable, "-m", "tools.bench.baselines.circuits", name, str(qubit_count), str(batch_size)
    stdout_text = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": python_path})
    call_s, *result_values = map(float, stdout_text.splitlines()[-1].split())
    return call_s, np.array(result_values)


def build_exact_row(qubit_count: int, batch_size: int, python_path: str) -> list[str]:
    chunk_size = min(batch_size, MAX_BASELINE_AMPLITUDES >> qubit_count)
    native_s, native_gradient = time_implementation("native", qubit_count, batch_size)
    if chunk_size != batch_size:
        _, native_gradient = time_implementation("native", qubit_count, chunk_size)
    row = [str(qubit_count), str(batch_size), f"{1e3 * native_s:.3g} ms"]
    for simulator_name in BASELINE_SIMULATORS:
        chunk_s, baseline_gradient = time_implementation(simulator_name, qubit_count, chunk_size, python_path)
        np.testing.assert_allclose(native_gradient, baseline_gradient, atol=2e-4 * chunk_size)
        row.append(f"{chunk_s * batch_size / chunk_size / native_s:,.1f}")
    return row


def build_aer_row(is_noisy: bool, exact_outputs: FloatArray, python_path: str) -> list[str]:
    name_suffix = ", noisy" if is_noisy else ""
    hwctl_s, hwctl_outputs = time_implementation(f"qiskit{name_suffix}", AER_QUBIT_COUNT, AER_BATCH_SIZE)
    plugin_s, plugin_outputs = time_implementation(
        f"pennylane-qiskit{name_suffix}", AER_QUBIT_COUNT, AER_BATCH_SIZE, python_path
    )
    error_cells = [f"{np.abs(outputs - exact_outputs).mean():.3f}" for outputs in (hwctl_outputs, plugin_outputs)]
    return [
        "noisy" if is_noisy else "",
        f"{hwctl_s:.3g} s",
        f"{plugin_s:.3g} s",
        f"{plugin_s / hwctl_s:.0f}",
        *error_cells,
    ]


def main() -> None:
    with TemporaryDirectory() as tensorcircuit_directory, TemporaryDirectory() as plugin_directory:
        subprocess.run(["tools/install_baseline", "tensorcircuit", tensorcircuit_directory], check=True)
        subprocess.run(["tools/install_baseline", "pennylane-qiskit", plugin_directory], check=True)
        rows = [build_exact_row(*case, tensorcircuit_directory) for case in EXACT_CASES]
        headings = ("qubits", "batch", "native", *BASELINE_SIMULATORS)
        print_table("Forward and backward pass; baselines as multiples of the native time", headings, rows)
        executor = NativeExecutor(CircuitConfig(AER_QUBIT_COUNT, LAYER_COUNT))
        exact_outputs = executor.compute_outputs(*generate_angles(AER_QUBIT_COUNT, AER_BATCH_SIZE)).ravel()
        rows = [build_aer_row(is_noisy, exact_outputs, plugin_directory) for is_noisy in (False, True)]
        headings = ("", "qiskit", "pennylane-qiskit", "speedup", "qiskit error", "pennylane-qiskit error")
        print_table(f"{AER_BATCH_SIZE} samples on Aer", headings, rows)


if __name__ == "__main__":
    main()
