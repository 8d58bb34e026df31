"""Conversions between per-shot bit arrays (samples) and counts, and the fidelities that are computed from them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from qiskit import QuantumCircuit

from hwctl.core.jit.arrays import BoolArray

Distribution = dict[int, float]
"""The probability of each outcome. An outcome is an integer whose least significant bit is the first classical bit."""


class RegisterLayout(NamedTuple):
    """The mapping from a circuit's classical bits and registers to the columns of its (shots, bits) sample array."""

    bit_groups: list[list[int]]
    """The bit indices in column order, grouped by the first register that contains them. Loose bits come last."""
    columns: dict[str, list[int]]
    """The columns of each register, by name. Loose bits, which are in no register, are under the empty name."""


def build_register_layout(circuit: QuantumCircuit) -> RegisterLayout:
    """Map each classical bit of `circuit` to a column of its sample array, keeping each register's bits together."""
    bit_indices_by_register = {
        register.name: [circuit.find_bit(bit).index for bit in register] for register in circuit.cregs
    }
    loose_bit_indices = [
        bit_index for bit_index, bit in enumerate(circuit.clbits) if not circuit.find_bit(bit).registers
    ]
    if loose_bit_indices:
        bit_indices_by_register[""] = loose_bit_indices
    column_by_bit: dict[int, int] = {}
    bit_groups = []
    for bit_indices in bit_indices_by_register.values():
        new_bit_indices = [bit for bit in bit_indices if bit not in column_by_bit]
        bit_groups.append(new_bit_indices)
        column_by_bit.update(
            {bit: len(column_by_bit) + column_offset for column_offset, bit in enumerate(new_bit_indices)}
        )
    columns_by_register = {
        register_name: [column_by_bit[bit] for bit in bit_indices]
        for register_name, bit_indices in bit_indices_by_register.items()
    }
    return RegisterLayout(bit_groups, columns_by_register)


def expand_counts(counts: Mapping[str, int], bit_count: int, rng: np.random.Generator) -> BoolArray:
    """Convert Qiskit counts to a Boolean array of shape (shots, bits), with the shots in random order."""
    byte_count = (bit_count + 7) // 8
    outcome_bytes = b"".join(parse_outcome(outcome_key).to_bytes(byte_count, "little") for outcome_key in counts)
    packed_outcomes = np.frombuffer(outcome_bytes, np.uint8).reshape(-1, byte_count)
    outcomes = np.unpackbits(packed_outcomes, axis=1, count=bit_count, bitorder="little")
    outcome_indices = np.repeat(np.arange(len(outcomes)), list(counts.values()))
    return np.asarray(outcomes[rng.permutation(outcome_indices)].view(bool))


def parse_outcome(key: str) -> int:
    """Convert `key`, a binary or hexadecimal key of Qiskit's counts, to an integer."""
    return int(key, 16) if key.startswith("0x") else int(key.replace(" ", ""), 2)


def count_outcomes(samples: BoolArray, layout: RegisterLayout) -> dict[str, int]:
    """Return the number of shots in `samples` that gave each bitstring.

    As in Qiskit's counts, a bitstring lists the last register first, and each register's highest bit first.
    """
    column_groups = [column_indices[::-1] for column_indices in reversed(layout.columns.values()) if column_indices]
    shot_indices, shot_counts = _find_unique_outcomes(samples)
    bit_characters = np.where(samples[shot_indices], "1", "0")
    bitstrings = [
        " ".join("".join(character_row[column_indices]) for column_indices in column_groups)
        for character_row in bit_characters
    ]
    return dict(sorted(zip(bitstrings, shot_counts, strict=True)))


def compute_hellinger_fidelity(samples: BoolArray, ideal_distribution: Distribution) -> float:
    """Return the Hellinger fidelity between the outcomes in `samples` and `ideal_distribution`."""
    shot_indices, shot_counts = _find_unique_outcomes(samples)
    packed_outcomes = np.packbits(samples[shot_indices], axis=1, bitorder="little")
    outcomes = [int.from_bytes(packed_outcome.tobytes(), "little") for packed_outcome in packed_outcomes]
    bhattacharyya_coefficient = sum(
        (ideal_distribution.get(outcome, 0) * shot_count / len(samples)) ** 0.5
        for outcome, shot_count in zip(outcomes, shot_counts, strict=True)
    )
    return min(float(bhattacharyya_coefficient) ** 2, 1.0)


def compute_uniform_fidelity(ideal_distribution: Distribution, bit_count: int) -> float:
    """Return the Hellinger fidelity that uniformly random bits would have with respect to `ideal_distribution`."""
    bhattacharyya_coefficient = sum(probability**0.5 for probability in ideal_distribution.values())
    return min(float(bhattacharyya_coefficient) ** 2 * 0.5**bit_count, 1.0)


def predict_fidelity(success_probability: float, uniform_fidelity: float) -> float:
    """Return a circuit's predicted fidelity: `success_probability + (1 - success_probability) * uniform_fidelity`.

    `success_probability` is the probability of an error-free shot. A shot with any error is assumed to yield uniformly
    random bits, whose fidelity is `uniform_fidelity`.
    """
    return float(success_probability + (1 - success_probability) * uniform_fidelity)


def _find_unique_outcomes(samples: BoolArray) -> tuple[list[int], list[int]]:
    """Return two lists with an entry for each distinct outcome: the index of its first shot, and its count."""
    packed_samples = np.ascontiguousarray(np.packbits(samples, axis=1))
    byte_strings = packed_samples.view(f"V{packed_samples.shape[1]}")
    _, shot_indices, shot_counts = np.unique(byte_strings, return_index=True, return_counts=True)
    return shot_indices.tolist(), shot_counts.tolist()
