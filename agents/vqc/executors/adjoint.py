"""Compiled functions for the circuit's outputs and gradients, by the adjoint method of Jones and Gacon (2020).

A vector's adjoint is the gradient of the loss with respect to that vector. A ring is the set of CNOTs that ends a
layer.

Each sample occupies one SIMD lane. The qubits are in a product state until the first ring, so the first layer costs
almost nothing. Each ring is applied as one permutation of the amplitudes. The RZ gates before and after a ring are
merged into one diagonal matrix of phases. Only the RY gates need a pass over the statevector for each qubit.
"""

from math import cos, sin
from typing import NamedTuple

import numpy as np

from hwctl.agents.vqc.circuit import RealArray
from hwctl.agents.vqc.executors import simd, statevector
from hwctl.agents.vqc.executors.simd import as_complex, multiply_components, sum_components
from hwctl.agents.vqc.executors.statevector import LaneArray, Permutations, Phasors
from hwctl.core.jit.arrays import FloatArray, IntArray, RecordArray
from hwctl.core.jit.kernel import kernel, no_alloc_kernel

# The rotations of a qubit in one layer.
_FIRST_RZ, _RY, _LAST_RZ = range(3)
_ROTATION_COUNT = 3

# The rows of `_Workspace.qubit_values`.
_INPUT_PHASOR = 0
_AMPLITUDE_0 = 1  # The amplitudes of |0> and |1> after the first layer's RY.
_AMPLITUDE_1 = 2
_ADJOINT_0 = 3  # The adjoints of those amplitudes.
_ADJOINT_1 = 4
_RESULT = 5  # The outputs. In a backward pass: the output gradient at first, and the input gradient at the end.
_QUBIT_ROW_COUNT = 6

# The row of `_Workspace.vectors` at which the adjoint's buffers start.
_ADJOINT_BUFFER_ROW = 2


class _Workspace(NamedTuple):
    """The constants and scratch arrays of one call of `run_circuit`."""

    is_yz_encoding: bool
    """Whether each input is also the angle of an RZ."""
    phasors: Phasors
    """The phasors of the weights, by layer, rotation and qubit."""
    permutations: Permutations
    """One row per CNOT ring. The layers use the rings cyclically."""
    vectors: LaneArray
    """Two buffers between which the statevector alternates by layer, followed by two for its adjoint."""
    qubit_values: LaneArray
    """The per-qubit values, with the rows `_INPUT_PHASOR` to `_RESULT`."""
    phase_cache: Phasors
    """The diagonals of RZ phases, for as many layers as the memory limit allows."""
    cached_layers: IntArray
    """The layer to which each row of `phase_cache` belongs."""


@kernel
def run_circuit(
    lane_layout: RecordArray,
    is_yz_encoding: bool,
    permutations: Permutations,
    cached_layer_count: int,
    inputs: RealArray,
    weights: RealArray,
    results: RealArray,
    output_gradient: RealArray | None,
) -> FloatArray:
    """Compute the circuit's outputs or gradients for a batch of samples.

    Args:
        lane_layout: The array from `simd.get_lane_layout` that selects the precision and the lane count.
        is_yz_encoding: Whether each input is encoded by an RY gate and then an RZ gate, instead of only an RY gate.
        permutations: One row per CNOT ring (the CNOTs that end a layer). Entry `i` of a row is the index of the
            amplitude that the ring moves to index `i`.
        cached_layer_count: The number of layers for which the diagonal matrix of the RZ gates is cached, at least 1. A
            higher count uses more memory and avoids recomputation.
        inputs: The encoded angles, of shape (samples, qubits).
        weights: The trainable angles, of shape (layers, qubits, 3).
        results: The output array, of shape (samples, qubits). A forward pass writes the expectation value of Z on each
            qubit. A backward pass writes the gradient with respect to `inputs`.
        output_gradient: The gradient of the loss with respect to the outputs, or None for a forward pass.

    Returns:
        The gradient with respect to `weights`, by layer, rotation and qubit. It is zero for a forward pass.
    """
    layer_count = len(weights)
    qubit_count = inputs.shape[1]
    amplitude_count = permutations.shape[1]
    vectors = simd.allocate_lanes(lane_layout, 2 if output_gradient is None else 4, amplitude_count)
    qubit_values = simd.allocate_lanes(lane_layout, _QUBIT_ROW_COUNT, qubit_count)
    values_by_lane = as_complex(qubit_values).reshape(_QUBIT_ROW_COUNT, qubit_count, -1)
    phasors = np.empty((layer_count, _ROTATION_COUNT, qubit_count), values_by_lane.dtype)
    phase_cache = np.empty((cached_layer_count, amplitude_count), values_by_lane.dtype)
    for (layer_index, qubit_index, rotation_index), angle in np.ndenumerate(weights):
        phasors[layer_index, rotation_index, qubit_index] = _compute_phasor(float(angle))
    cached_layer_indices = np.zeros(cached_layer_count, np.int64)
    workspace = _Workspace(
        is_yz_encoding, phasors, permutations, vectors, qubit_values, phase_cache, cached_layer_indices
    )
    weight_gradient = np.zeros(phasors.shape)
    lane_count = values_by_lane.shape[2]
    for first_sample_index in range(0, len(inputs), lane_count):
        for lane_index, qubit_index in np.ndindex(lane_count, qubit_count):
            has_sample = first_sample_index + lane_index < len(inputs)
            values_by_lane[_INPUT_PHASOR, qubit_index, lane_index] = (
                _compute_phasor(inputs[first_sample_index + lane_index, qubit_index]) if has_sample else 1
            )
            if output_gradient is not None:
                values_by_lane[_RESULT, qubit_index, lane_index] = (
                    output_gradient[first_sample_index + lane_index, qubit_index] if has_sample else 0
                )
        _evolve_state(workspace, weight_gradient)
        if output_gradient is None:
            _measure_z(workspace)
        else:
            _propagate_adjoint(workspace, weight_gradient)
            _compute_first_layer_gradients(workspace, weight_gradient[0])
        for lane_index, qubit_index in np.ndindex(min(lane_count, len(inputs) - first_sample_index), qubit_count):
            results[first_sample_index + lane_index, qubit_index] = values_by_lane[
                _RESULT, qubit_index, lane_index
            ].real
    return weight_gradient


@no_alloc_kernel
def _compute_phasor(angle: float) -> complex:
    return complex(cos(angle / 2), sin(angle / 2))


@no_alloc_kernel
def _apply_initial_rz(
    workspace: _Workspace, qubit_index: int, amplitude_0: LaneArray, amplitude_1: LaneArray
) -> tuple[LaneArray, LaneArray]:
    """Return a qubit's |0> and |1> amplitudes after applying the RZ gates that precede its first trainable RY gate.

    If the encoding is "yz", the RZ gate that encodes the input is applied first. The first RZ gate of layer 0 is always
    applied.
    """
    if workspace.is_yz_encoding:
        input_phasor = workspace.qubit_values[_INPUT_PHASOR, qubit_index]
        amplitude_0 = amplitude_0 * input_phasor.conjugate()
        amplitude_1 = amplitude_1 * input_phasor
    weight_phasor = workspace.phasors[0, _FIRST_RZ, qubit_index]
    return amplitude_0 * weight_phasor.conjugate(), amplitude_1 * weight_phasor


@no_alloc_kernel
def _evolve_state(workspace: _Workspace, weight_gradient: FloatArray) -> None:
    """Run the circuit up to and including the last layer's RY gates, on the inputs in `workspace.qubit_values`.

    The resulting statevector is `workspace.vectors[i % 2]`, where `i` is the last layer's index. `weight_gradient` is
    not modified. It is passed only because `apply_ry_layer` requires the argument.
    """
    qubit_values = workspace.qubit_values
    for qubit_index, phasor in enumerate(workspace.phasors[0, _RY]):
        input_phasor = qubit_values[_INPUT_PHASOR, qubit_index]
        amplitude_0, amplitude_1 = _apply_initial_rz(workspace, qubit_index, input_phasor.real, input_phasor.imag)
        amplitude_0, amplitude_1 = statevector.rotate_pair(amplitude_0, amplitude_1, phasor.real, phasor.imag)
        qubit_values[_AMPLITUDE_0, qubit_index] = amplitude_0
        qubit_values[_AMPLITUDE_1, qubit_index] = amplitude_1
    statevector.build_product_state(qubit_values[_AMPLITUDE_0], qubit_values[_AMPLITUDE_1], workspace.vectors[0])
    for layer_index in range(1, len(workspace.phasors)):
        previous_state = workspace.vectors[1 - layer_index % 2]
        state = workspace.vectors[layer_index % 2]
        permutation = workspace.permutations[(layer_index - 1) % len(workspace.permutations)]
        phases = workspace.phase_cache[_cache_phases(workspace, layer_index, state)]
        for amplitude_index in range(len(state)):
            state[amplitude_index] = previous_state[permutation[amplitude_index]] * phases[amplitude_index]
        statevector.apply_ry_layer(state, None, workspace.phasors[layer_index, _RY], weight_gradient[layer_index, _RY])


@no_alloc_kernel
def _cache_phases(workspace: _Workspace, layer_index: int, scratch_vector: LaneArray) -> int:
    """Cache the diagonal matrix that combines one layer's first RZ gates with the previous layer's last RZ gates.

    Args:
        workspace: The workspace. A cache miss overwrites the row `_ADJOINT_0` of its `qubit_values`, which is unused
            until `_compute_first_layer_gradients`.
        layer_index: The index of the later of the two layers.
        scratch_vector: A vector that a cache miss overwrites.

    Returns:
        The index of the row of `workspace.phase_cache` that contains the diagonal.
    """
    cache_row_index = layer_index % len(workspace.phase_cache)
    if workspace.cached_layers[cache_row_index] != layer_index:
        workspace.cached_layers[cache_row_index] = layer_index
        phases = workspace.phase_cache[cache_row_index]
        previous_phases = as_complex(scratch_vector)
        conjugate_phasors = as_complex(workspace.qubit_values[_ADJOINT_0])[: workspace.qubit_values.shape[1]]
        for phasors, diagonal in (
            (workspace.phasors[layer_index, _FIRST_RZ], phases),
            (workspace.phasors[layer_index - 1, _LAST_RZ], previous_phases),
        ):
            for qubit_index in range(len(phasors)):
                conjugate_phasors[qubit_index] = phasors[qubit_index].conjugate()
            statevector.build_product_state(conjugate_phasors, phasors, diagonal)
        for amplitude_index, source_index in enumerate(
            workspace.permutations[(layer_index - 1) % len(workspace.permutations)]
        ):
            phases[amplitude_index] *= previous_phases[source_index]
    return cache_row_index


@no_alloc_kernel
def _measure_z(workspace: _Workspace) -> None:
    """Store the expectation value of Z on each qubit in `workspace.qubit_values[_RESULT]`."""
    # The last RZs change no probability, and the last CNOT ring only permutes the probabilities.
    last_layer_index = len(workspace.phasors) - 1
    state = workspace.vectors[last_layer_index % 2]
    probabilities = workspace.vectors[1 - last_layer_index % 2]
    permutation = workspace.permutations[last_layer_index % len(workspace.permutations)]
    for amplitude_index in range(len(state)):
        probabilities[amplitude_index] = (
            state[permutation[amplitude_index]] * state[permutation[amplitude_index]].conjugate()
        )
    statevector.compute_z_sums(probabilities, workspace.qubit_values[_RESULT])


@no_alloc_kernel
def _propagate_adjoint(workspace: _Workspace, weight_gradient: FloatArray) -> None:
    """Backpropagate the output gradient through the layers, adding the weights' derivatives to `weight_gradient`.

    Call `_evolve_state` first. The output gradient is read from `workspace.qubit_values[_RESULT]`. The pass stops at
    the RY gates of layer 0, where `_compute_first_layer_gradients` continues it.
    """
    vectors = workspace.vectors
    z_sums = workspace.qubit_values[_RESULT]
    last_layer_index = len(workspace.phasors) - 1
    state = vectors[last_layer_index % 2]
    diagonal = vectors[1 - last_layer_index % 2]
    adjoint = vectors[_ADJOINT_BUFFER_ROW + last_layer_index % 2]
    statevector.build_z_diagonal(z_sums, diagonal)
    for amplitude_index, source_index in enumerate(
        workspace.permutations[last_layer_index % len(workspace.permutations)]
    ):
        adjoint[source_index] = state[source_index] * diagonal[amplitude_index]
    for layer_index in range(last_layer_index, 0, -1):
        state = vectors[layer_index % 2]
        adjoint = vectors[_ADJOINT_BUFFER_ROW + layer_index % 2]
        previous_state = vectors[1 - layer_index % 2]
        previous_adjoint = vectors[_ADJOINT_BUFFER_ROW + 1 - layer_index % 2]
        statevector.apply_ry_layer(
            state, adjoint, workspace.phasors[layer_index, _RY], weight_gradient[layer_index, _RY]
        )
        permutation = workspace.permutations[(layer_index - 1) % len(workspace.permutations)]
        phases = workspace.phase_cache[_cache_phases(workspace, layer_index, previous_state)]
        for amplitude_index in range(len(state)):
            amplitude = state[amplitude_index]
            amplitude_adjoint = adjoint[amplitude_index]
            inverse_phase = phases[amplitude_index].conjugate()
            previous_state[permutation[amplitude_index]] = amplitude * inverse_phase
            previous_adjoint[permutation[amplitude_index]] = amplitude_adjoint * inverse_phase
            state[amplitude_index] = amplitude * amplitude_adjoint.conjugate()
        # `state` now holds the overlaps after the CNOT ring. `adjoint` receives them in their order before the ring.
        for amplitude_index in range(len(state)):
            adjoint[permutation[amplitude_index]] = state[amplitude_index]
        for overlaps, rz_gradient in (
            (state, weight_gradient[layer_index, _FIRST_RZ]),
            (adjoint, weight_gradient[layer_index - 1, _LAST_RZ]),
        ):
            statevector.compute_z_sums(overlaps, z_sums)
            for qubit_index in range(len(z_sums)):
                rz_gradient[qubit_index] += sum_components(z_sums[qubit_index].imag)


@no_alloc_kernel
def _compute_first_layer_gradients(workspace: _Workspace, layer_gradient: FloatArray) -> None:
    """Finish the backward pass that `_propagate_adjoint` started, by differentiating the circuit's first layer.

    The derivatives for each qubit's first RZ angle and its RY angle are added to `layer_gradient`. The gradient with
    respect to the circuit's inputs is stored in `workspace.qubit_values[_RESULT]`.
    """
    qubit_values = workspace.qubit_values
    statevector.reverse_product_state(
        qubit_values[_AMPLITUDE_0],
        qubit_values[_AMPLITUDE_1],
        workspace.vectors[0],
        workspace.vectors[_ADJOINT_BUFFER_ROW],
        qubit_values[_ADJOINT_0],
        qubit_values[_ADJOINT_1],
    )
    for qubit_index, phasor in enumerate(workspace.phasors[0, _RY]):
        cosine = qubit_values[_INPUT_PHASOR, qubit_index].real
        sine = qubit_values[_INPUT_PHASOR, qubit_index].imag
        adjoint_0, adjoint_1 = statevector.rotate_pair(
            qubit_values[_ADJOINT_0, qubit_index], qubit_values[_ADJOINT_1, qubit_index], phasor.real, -phasor.imag
        )
        amplitude_0, amplitude_1 = _apply_initial_rz(workspace, qubit_index, cosine, sine)
        ry_derivative = multiply_components(adjoint_1, amplitude_0) - multiply_components(adjoint_0, amplitude_1)
        layer_gradient[_RY, qubit_index] += sum_components(ry_derivative)
        rz_derivative = (amplitude_0 * adjoint_0.conjugate() - amplitude_1 * adjoint_1.conjugate()).imag
        layer_gradient[_FIRST_RZ, qubit_index] += sum_components(rz_derivative)
        tangent_0, tangent_1 = _apply_initial_rz(workspace, qubit_index, sine * -1, cosine)
        input_derivative = tangent_0 * adjoint_0.conjugate() + tangent_1 * adjoint_1.conjugate()
        qubit_values[_RESULT, qubit_index] = (
            input_derivative + rz_derivative if workspace.is_yz_encoding else input_derivative
        )
