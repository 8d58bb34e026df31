"""Gradients from circuit outputs alone, by the parameter-shift rule: Schuld et al. (2019), equation 14."""

from abc import abstractmethod
from typing import override

import numpy as np

from hwctl.agents.vqc.circuit import ROTATIONS_PER_QUBIT, Executor, GradientMask, RealArray
from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import FloatArray, IntArray

DEFAULT_SHOTS = 1024
"""The number of shots on a device that cannot compute exact expectation values."""
_MAX_VALUES_PER_CALL = 2**27
"""The limit on the angles and device-side values of all rows in one call. A larger batch is split."""


class ParameterShiftExecutor(Executor):
    """The base class of the executors that compute gradients from circuit outputs alone, by the parameter-shift rule.

    A subclass implements `compute_expectations`, which takes one row of angles for each circuit to run. A row holds the
    angles of the input encoding's RY gates, then the angles of the encoding's RZ gates if any, and then the weights.
    """

    values_per_row = 1
    """The number of amplitudes or measured bits that the device stores for one row of angles."""

    @abstractmethod
    def compute_expectations(self, angles: FloatArray) -> FloatArray:
        """Run the circuit once for each row of `angles`. Every subclass must implement this method.

        Args:
            angles: The gate angles in radians. Each row holds the encoding's RY angles, then the encoding's RZ angles
                if there are any, and then the flattened weights.

        Returns:
            The expectation value of Z on each qubit, of shape (rows, qubits).
        """

    @override
    def compute_outputs(self, inputs: RealArray, weights: RealArray) -> RealArray:
        angles = self._build_angles(inputs, weights)
        outputs = self._evaluate_shifts(angles, columns=np.zeros(1, int), shifts=np.zeros(1))
        return outputs[:, 0].astype(inputs.dtype)

    @override
    def compute_gradients(
        self, inputs: RealArray, weights: RealArray, output_gradient: RealArray, needs_gradient: GradientMask
    ) -> tuple[RealArray, RealArray]:
        angles = self._build_angles(inputs, weights)
        sample_count, qubit_count = inputs.shape
        axis_count = len(self.config.encoding)
        encoding_angle_count = axis_count * qubit_count
        is_shifted = np.repeat(needs_gradient, (encoding_angle_count, weights.size))
        # The final RZ of each qubit cannot change an output.
        last_layer_mask = is_shifted[-ROTATIONS_PER_QUBIT * qubit_count :]
        last_layer_mask[ROTATIONS_PER_QUBIT - 1 :: ROTATIONS_PER_QUBIT] = False
        shifted_column_indices = np.flatnonzero(is_shifted)
        shifts = np.tile([np.pi / 2, -np.pi / 2], len(shifted_column_indices))
        shifted_outputs = self._evaluate_shifts(angles, shifted_column_indices.repeat(2), shifts)
        jacobian = (shifted_outputs[:, ::2] - shifted_outputs[:, 1::2]) / 2
        angle_gradient = np.zeros_like(angles)
        angle_gradient[:, shifted_column_indices] = np.einsum("saq,sq->sa", jacobian, output_gradient)
        encoding_gradient, sample_weight_gradients = np.hsplit(angle_gradient, [encoding_angle_count])
        input_gradient = encoding_gradient.reshape(sample_count, axis_count, qubit_count).sum(axis=1)
        return input_gradient, sample_weight_gradients.sum(axis=0).reshape(weights.shape)

    def _build_angles(self, inputs: RealArray, weights: RealArray) -> RealArray:
        encoding_angles = [inputs] * len(self.config.encoding)
        angles = np.hstack([*encoding_angles, np.tile(weights.ravel(), (len(inputs), 1))])
        if not np.isfinite(angles).all():
            raise InputError("some inputs or weights are not finite, so no device can run them")
        return angles

    def _evaluate_shifts(self, angles: RealArray, columns: IntArray, shifts: RealArray) -> RealArray:
        """Return the circuit's outputs for shifted copies of each row of `angles`, with shape (rows, shifts, qubits).

        Copy `k` of a row has `shifts[k]` added to the angle in column `columns[k]`.
        """
        row_count = len(angles) * len(shifts)
        outputs = np.empty((row_count, self.config.n_qubits))
        rows_per_call = max(_MAX_VALUES_PER_CALL // (self.values_per_row + angles.shape[1]), 1)
        for start_index in range(0, row_count, rows_per_call):
            stop_index = min(start_index + rows_per_call, row_count)
            sample_indices, shift_indices = np.divmod(np.arange(start_index, stop_index), len(shifts))
            shifted_angles = angles[sample_indices].astype(float)
            shifted_angles[np.arange(len(shifted_angles)), columns[shift_indices]] += shifts[shift_indices]
            outputs[start_index:stop_index] = self.compute_expectations(shifted_angles)
        return outputs.reshape(len(angles), len(shifts), self.config.n_qubits)
