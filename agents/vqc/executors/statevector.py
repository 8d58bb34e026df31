"""Kernels that operate on a batch of statevectors, with one sample in each SIMD lane.

Qubit `q` corresponds to bit `q` of an amplitude's index.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwctl.agents.vqc.executors.simd import as_full_registers, multiply_components, sum_components
from hwctl.core.jit.arrays import FloatArray
from hwctl.core.jit.kernel import no_alloc_kernel

LaneArray = NDArray[Any]
"""An array of `simd.ComplexLanes`, whose elements contain one complex number per sample."""
Phasors = NDArray[np.complexfloating[Any, Any]]
"""The values `exp(i angle / 2)`, which contain the cosine and the sine that a rotation needs."""
Permutations = NDArray[np.unsignedinteger[Any]]
"""For each CNOT ring and each amplitude index after the ring, the index before it."""
_TILE_SIZE = 256
"""The number of elements of a statevector that fit in the L1 cache together with as many of its adjoint."""


@no_alloc_kernel
def build_product_state(amplitudes_0: LaneArray, amplitudes_1: LaneArray, state: LaneArray) -> None:
    """Fill `state` with the tensor product of the qubit states `amplitudes_0[q] |0> + amplitudes_1[q] |1>`."""
    state[0] = amplitudes_0[0]
    state[1] = amplitudes_1[0]
    for qubit_index in range(1, len(amplitudes_0)):
        amplitude_0 = amplitudes_0[qubit_index]
        amplitude_1 = amplitudes_1[qubit_index]
        lower_half = state[: 1 << qubit_index]
        upper_half = state[1 << qubit_index :]
        for amplitude_index in range(len(lower_half)):
            lower_half[amplitude_index], upper_half[amplitude_index] = (
                lower_half[amplitude_index] * amplitude_0,
                lower_half[amplitude_index] * amplitude_1,
            )


@no_alloc_kernel
def reverse_product_state(
    amplitudes_0: LaneArray,
    amplitudes_1: LaneArray,
    state: LaneArray,
    adjoint: LaneArray,
    adjoints_0: LaneArray,
    adjoints_1: LaneArray,
) -> None:
    """Compute the gradients with respect to the inputs of `build_product_state`, from the gradient of its output.

    Args:
        amplitudes_0: The amplitude of |0> of each qubit.
        amplitudes_1: The amplitude of |1> of each qubit.
        state: The product state. It is overwritten.
        adjoint: The gradient of the loss with respect to `state`. It is overwritten.
        adjoints_0: The array that receives the gradient with respect to `amplitudes_0`.
        adjoints_1: The array that receives the gradient with respect to `amplitudes_1`.
    """
    for qubit_index in range(len(amplitudes_0) - 1, -1, -1):
        conjugate_0 = amplitudes_0[qubit_index].conjugate()
        conjugate_1 = amplitudes_1[qubit_index].conjugate()
        half_size = 1 << qubit_index
        lower_half = state[:half_size]
        upper_half = state[half_size : 2 * half_size]
        lower_adjoint = adjoint[:half_size]
        upper_adjoint = adjoint[half_size:]
        for amplitude_index in range(half_size):
            # This is the amplitude in the state of the lower qubits, with `qubit_index` factored out.
            reduced_amplitude = lower_half[amplitude_index] * conjugate_0 + upper_half[amplitude_index] * conjugate_1
            adjoint_0 = lower_adjoint[amplitude_index]
            adjoint_1 = upper_adjoint[amplitude_index]
            lower_half[amplitude_index] = reduced_amplitude
            lower_adjoint[amplitude_index] = adjoint_0 * conjugate_0 + adjoint_1 * conjugate_1
            upper_half[amplitude_index] = adjoint_0 * reduced_amplitude.conjugate()
            upper_adjoint[amplitude_index] = adjoint_1 * reduced_amplitude.conjugate()
        adjoints_0[qubit_index] = _sum_pairwise(upper_half)
        adjoints_1[qubit_index] = _sum_pairwise(upper_adjoint[:half_size])


@no_alloc_kernel
def compute_z_sums(values: LaneArray, z_sums: LaneArray) -> None:
    """Set `z_sums[q]` to a signed sum of `values`, for each qubit `q`. This overwrites `values`.

    `values[i]` is added if bit `q` of `i` is 0, and subtracted otherwise. If `values` holds the probabilities of the
    basis states, `z_sums[q]` is the expectation value of Z on qubit `q`.
    """
    for qubit_index in range(len(z_sums) - 1, -1, -1):
        lower_half = values[: 1 << qubit_index]
        upper_half = values[1 << qubit_index : 2 << qubit_index]
        for amplitude_index in range(len(lower_half)):
            lower_half[amplitude_index], upper_half[amplitude_index] = (
                lower_half[amplitude_index] + upper_half[amplitude_index],
                lower_half[amplitude_index] - upper_half[amplitude_index],
            )
        z_sums[qubit_index] = _sum_pairwise(upper_half)


@no_alloc_kernel
def build_z_diagonal(coefficients: LaneArray, diagonal: LaneArray) -> None:
    """Fill `diagonal` with the diagonal of the operator `sum(coefficients[q] * Z_q)`, where Z_q acts on qubit q."""
    diagonal[0] = coefficients[0] * 0
    for qubit_index in range(len(coefficients)):
        coefficient = coefficients[qubit_index]
        lower_half = diagonal[: 1 << qubit_index]
        upper_half = diagonal[1 << qubit_index :]
        for amplitude_index in range(len(lower_half)):
            lower_half[amplitude_index], upper_half[amplitude_index] = (
                lower_half[amplitude_index] + coefficient,
                lower_half[amplitude_index] - coefficient,
            )


@no_alloc_kernel
def apply_ry_layer(state: LaneArray, adjoint: LaneArray | None, phasors: Phasors, gradient: FloatArray) -> None:
    """Apply an RY gate to every qubit of `state`. In a backward pass, undo the gates and accumulate their gradients.

    Args:
        state: The statevector, which is updated in place.
        adjoint: None for a forward pass. For a backward pass, the gradient of the loss with respect to `state`, which
            is also updated in place.
        phasors: The value `exp(i angle / 2)` for each qubit's angle.
        gradient: The array to which a backward pass adds the derivative with respect to each angle.
    """
    # All lanes rotate by the same angle, so for all but the lowest qubits narrow elements can be merged into registers.
    low_qubit_count = 0
    while len(as_full_registers(state)) << low_qubit_count < len(state):
        low_qubit_count += 1
    _apply_ry_tiled(state, adjoint, phasors[:low_qubit_count], gradient[:low_qubit_count])
    _apply_ry_tiled(
        as_full_registers(state), as_full_registers(adjoint), phasors[low_qubit_count:], gradient[low_qubit_count:]
    )


@no_alloc_kernel
def _apply_ry_tiled(state: LaneArray, adjoint: LaneArray | None, phasors: Phasors, gradient: FloatArray) -> None:
    # The traversal is depth first, so that a block of the state gets all its qubits' rotations while it is in a cache.
    tile_size = min(len(state), _TILE_SIZE)
    for block_end in range(tile_size, len(state) + 1, tile_size):
        for qubit_index in range(len(phasors)):
            block_size = max(2 << qubit_index, tile_size)
            cosine = phasors[qubit_index].real
            sine = phasors[qubit_index].imag
            if block_end & (block_size - 1):
                break
            for first_pair_index in range((block_end - block_size) // 2, block_end // 2, tile_size // 2):
                derivative = state[2 * first_pair_index] * 0
                for pair_index in range(first_pair_index, first_pair_index + tile_size // 2):
                    # Unsigned indices avoid numba's check for negative indices.
                    index_0 = np.uintp(pair_index + (pair_index >> qubit_index << qubit_index))
                    index_1 = index_0 + np.uintp(1 << qubit_index)
                    if adjoint is None:
                        state[index_0], state[index_1] = rotate_pair(state[index_0], state[index_1], cosine, sine)
                    else:
                        state_0, state_1 = state[index_0], state[index_1]
                        adjoint_0, adjoint_1 = adjoint[index_0], adjoint[index_1]
                        derivative += multiply_components(adjoint_1, state_0) - multiply_components(adjoint_0, state_1)
                        state[index_0], state[index_1] = rotate_pair(state_0, state_1, cosine, -sine)
                        adjoint[index_0], adjoint[index_1] = rotate_pair(adjoint_0, adjoint_1, cosine, -sine)
                if adjoint is not None:
                    gradient[qubit_index] += sum_components(derivative)


@no_alloc_kernel
def rotate_pair(amplitude_0: Any, amplitude_1: Any, cosine: float, sine: float) -> tuple[Any, Any]:
    """Return the amplitudes of |0> and |1> after RY(angle), given `cos(angle / 2)` and `sin(angle / 2)`."""
    return amplitude_0 * cosine - amplitude_1 * sine, amplitude_0 * sine + amplitude_1 * cosine


@no_alloc_kernel
def _sum_pairwise(values: LaneArray) -> Any:
    """Sum `values` in place, overwriting them. Their number must be a power of two.

    Pairwise summation is used because a running sum of a million amplitudes would lose the small ones to rounding.

    Returns:
        The total.
    """
    half_size = len(values) // 2
    while half_size:
        upper_half = values[half_size:]
        for amplitude_index in range(half_size):
            values[amplitude_index] += upper_half[amplitude_index]
        half_size //= 2
    return values[0]
