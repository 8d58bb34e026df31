"""The "native" executor, which simulates the circuit exactly, using SIMD and threads as far as memory allows."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from math import ceil
from typing import Any, override

import numpy as np

from hwctl.agents.vqc.circuit import CircuitConfig, Executor, GradientMask, RealArray
from hwctl.agents.vqc.executors import adjoint, simd
from hwctl.agents.vqc.executors.memory_limits import has_enough_memory, make_memory_error
from hwctl.agents.vqc.executors.statevector import Permutations

_MAX_CACHED_PHASES = 2**23
"""The size of the phase cache, in complex numbers. A deeper circuit recomputes phases, so its memory is bounded."""
_MIN_UPDATES_PER_THREAD = 8e6
"""The number of amplitude updates by a rotation that take as long as starting a thread."""
_MAX_UPDATES_PER_CALL = 1e9
"""Ctrl-C cannot interrupt compiled code, so a large batch is split into calls of this many amplitude updates."""
_MIN_SINGLE_LANE_QUBITS = 12
_GRADIENT_PASS_COUNT = 4
"""The cost of a gradient, relative to a forward pass."""
_COMPLEX64_BYTES = 8


class NativeExecutor(Executor):
    """An executor that simulates the circuit exactly in compiled code, with gradients by the adjoint method."""

    def __init__(self, config: CircuitConfig) -> None:
        super().__init__(config)
        self._amplitude_count = 2**config.n_qubits
        self._cached_layer_count = max(min(config.n_layers - 1, _MAX_CACHED_PHASES // self._amplitude_count), 1)
        # Fail now if even the smallest simulation does not fit in memory.
        self._limit_parallelism(lane_count=1, thread_count=1, amplitude_bytes=_COMPLEX64_BYTES)

    @override
    def compute_outputs(self, inputs: RealArray, weights: RealArray) -> RealArray:
        outputs, _ = self._run_batch(inputs, weights, None)
        return outputs

    @override
    def compute_gradients(
        self, inputs: RealArray, weights: RealArray, output_gradient: RealArray, needs_gradient: GradientMask
    ) -> tuple[RealArray, RealArray]:
        input_gradient, weight_gradient = self._run_batch(inputs, weights, output_gradient)
        return input_gradient, weight_gradient.transpose(0, 2, 1).astype(weights.dtype, order="C")

    def _run_batch(
        self, inputs: RealArray, weights: RealArray, output_gradient: RealArray | None
    ) -> tuple[RealArray, Any]:
        """Run the circuit on each row of `inputs`, dividing the rows among threads.

        If `output_gradient` is None, this is a forward pass. Otherwise, it is a backward pass.

        Returns:
            For a forward pass, the circuit's outputs and an array of zeros. For a backward pass, the gradient with
            respect to `inputs` and the gradient with respect to `weights`. The latter is summed over the rows.
        """
        pass_count = 1 if output_gradient is None else _GRADIENT_PASS_COUNT
        lane_count, thread_count, chunk_size = self._plan_batch(len(inputs), 2 * inputs.itemsize, pass_count)
        lane_layout = simd.get_lane_layout(inputs.dtype, lane_count)
        is_yz_encoding = self.config.encoding == "yz"
        permutations = self._permutations
        results = np.empty_like(inputs)

        def run_chunk(chunk_start: int) -> Any:
            row_slice = slice(chunk_start, chunk_start + chunk_size)
            return adjoint.run_circuit(
                lane_layout,
                is_yz_encoding,
                permutations,
                self._cached_layer_count,
                inputs[row_slice],
                weights,
                results[row_slice],
                None if output_gradient is None else output_gradient[row_slice],
            )

        chunk_starts = range(0, max(len(inputs), 1), chunk_size)
        if thread_count == 1:
            return results, sum(map(run_chunk, chunk_starts[1:]), start=run_chunk(0))
        with ThreadPoolExecutor(thread_count) as pool:
            return results, sum(pool.map(run_chunk, chunk_starts))

    def _plan_batch(self, sample_count: int, amplitude_bytes: int, pass_count: int) -> tuple[int, int, int]:
        """Return the SIMD lane count, thread count and samples per `run_circuit` call to use for a batch.

        `amplitude_bytes` is the size of one complex number. `pass_count` is the cost of a sample, in forward passes.
        """
        updates_per_sample = self._amplitude_count * self.config.n_qubits * self.config.n_layers * pass_count
        lane_count = simd.REGISTER_BYTES // amplitude_bytes
        if self.config.n_qubits >= _MIN_SINGLE_LANE_QUBITS and sample_count <= lane_count / 4:
            lane_count = 1  # Most lanes would be empty.
        max_useful_threads = int(sample_count * updates_per_sample / _MIN_UPDATES_PER_THREAD)
        thread_count = max(min(self.max_threads, ceil(sample_count / lane_count), max_useful_threads), 1)
        lane_count, thread_count = self._limit_parallelism(lane_count, thread_count, amplitude_bytes)
        # A group is the set of samples that share one SIMD register.
        groups_per_thread = ceil(sample_count / lane_count / thread_count)
        max_groups_per_call = int(_MAX_UPDATES_PER_CALL / lane_count / updates_per_sample)
        return lane_count, thread_count, lane_count * max(min(groups_per_thread, max_groups_per_call), 1)

    def _limit_parallelism(self, lane_count: int, thread_count: int, amplitude_bytes: int) -> tuple[int, int]:
        """Return a (lane count, thread count) pair that fits in memory. Raise `InputError` if even (1, 1) does not."""
        for trial_lane_count, trial_thread_count in (lane_count, thread_count), (1, thread_count), (1, 1):
            vector_count = trial_thread_count * (4 * trial_lane_count + self._cached_layer_count)
            required_bytes = self._amplitude_count * (vector_count * amplitude_bytes + 4 * self.config.ring_count)
            if has_enough_memory(required_bytes):
                return trial_lane_count, trial_thread_count
        raise make_memory_error(self.config, required_bytes)

    @cached_property
    def _permutations(self) -> Permutations:
        index_dtype: Any = np.uint32 if self.config.n_qubits <= 32 else np.uint64
        permutations = np.zeros((self.config.ring_count, self._amplitude_count), index_dtype)
        for ring_index, permutation in enumerate(permutations):
            # A CNOT ring is linear in the bits of an index, so the sources of the one-bit indices determine all others.
            for qubit_index in range(self.config.n_qubits):
                source_index = 1 << qubit_index
                for control_qubit, target_qubit in reversed(self.config.list_cnots(ring_index)):
                    source_index ^= (source_index >> control_qubit & 1) << target_qubit
                np.bitwise_xor(
                    permutation[: 1 << qubit_index], source_index, out=permutation[1 << qubit_index : 2 << qubit_index]
                )
        return permutations
