"""Conversion of a `Fleet` to the arrays that the scheduler reads."""

import numpy as np

from hwctl.core.jit.arrays import FloatArray
from hwctl.domains.quantum.rewards import REWARD_TERMS
from hwctl.domains.quantum.scheduler.regions import find_largest_free_size
from hwctl.domains.quantum.scheduler.state_arrays import (
    COUPLER_DTYPE,
    DEAD,
    FREE,
    NODE_SPEC_DTYPE,
    QUBIT_DTYPE,
    FleetArrays,
)
from hwctl.domains.quantum.scheduler.topology import compute_hop_counts
from hwctl.domains.quantum.types import DEAD_ERROR_RATE, Fleet


def compute_error_cost(error_rate: FloatArray) -> FloatArray:
    """Return the cost `-log(1 - error_rate)`. Adding costs is equivalent to multiplying success probabilities.

    `error_rate` is first capped at `DEAD_ERROR_RATE`.
    """
    return -np.log1p(-np.minimum(error_rate, DEAD_ERROR_RATE))


def build_fleet_arrays(fleet: Fleet, has_device_queues: bool = False) -> FleetArrays:
    """Convert a fleet to the arrays that the scheduler reads.

    A qubit is marked `DEAD` if its `readout_error` or `single_gate_error` is at least `DEAD_ERROR_RATE`. A coupler is
    omitted if it connects to a dead qubit, or if its `gate_error` is at least `DEAD_ERROR_RATE`.

    Args:
        fleet: A fleet whose nodes have explicit couplers and a list for each property.
        has_device_queues: Whether assigned tasks wait in the queues of real devices, and are allocated no qubits.

    Returns:
        The fleet's static arrays.
    """
    node_specs = np.zeros(len(fleet.nodes), NODE_SPEC_DTYPE)
    qubits = np.zeros(sum(node.qubits for node in fleet.nodes), QUBIT_DTYPE)
    directed_pairs = []
    pair_costs = []
    qubit_start = 0
    for node, node_spec in zip(fleet.nodes, node_specs, strict=True):
        qubit_stop = qubit_start + node.qubits
        readout_errors = np.array(node.readout_error, float)
        single_gate_errors = np.array(node.single_gate_error, float)
        is_qubit_working = np.maximum(readout_errors, single_gate_errors) < DEAD_ERROR_RATE
        node_qubits = qubits[qubit_start:qubit_stop]
        node_qubits["owner"] = np.where(is_qubit_working, FREE, DEAD)
        node_qubits["readout_cost"] = node.noise * compute_error_cost(readout_errors)
        node_qubits["single_gate_cost"] = node.noise * compute_error_cost(single_gate_errors)
        node_qubits["decay_rate"] = 0.5 * node.noise / np.array(node.coherence_s)

        gate_errors = np.array(node.gate_error, float)
        local_qubit_pairs = np.array(node.coupling, np.int64).reshape(-1, 2)
        is_coupler_usable = is_qubit_working[local_qubit_pairs].all(axis=1) & (gate_errors < DEAD_ERROR_RATE)
        global_qubit_pairs = qubit_start + local_qubit_pairs[is_coupler_usable]
        coupler_costs = node.noise * compute_error_cost(gate_errors[is_coupler_usable])
        directed_pairs += [global_qubit_pairs, global_qubit_pairs[:, ::-1]]
        pair_costs += [coupler_costs, coupler_costs]

        node_spec["qubit_start"] = qubit_start
        node_spec["qubit_stop"] = qubit_stop
        node_spec["working_qubit_count"] = is_qubit_working.sum()
        node_spec["speed"] = node.speed
        node_spec["gate_error"] = np.median(gate_errors[is_coupler_usable]) if is_coupler_usable.any() else 0
        node_spec["gate_s"] = node.gate_s
        qubit_start = qubit_stop

    # The couplers form an adjacency list in compressed sparse row format.
    unique_pairs, first_occurrence_indices = np.unique(np.concatenate(directed_pairs), axis=0, return_index=True)
    source_qubits, target_qubits = unique_pairs.T
    couplers = np.zeros(len(unique_pairs), COUPLER_DTYPE)
    couplers["target_qubit"] = target_qubits
    couplers["cost"] = np.concatenate(pair_costs)[first_occurrence_indices]
    coupler_offsets = np.searchsorted(source_qubits, np.arange(len(qubits) + 1))
    qubits["coupler_start"] = coupler_offsets[:-1]
    qubits["coupler_stop"] = coupler_offsets[1:]

    fleet_arrays = FleetArrays(
        nodes=node_specs,
        qubits=qubits,
        couplers=couplers,
        hop_counts=compute_hop_counts(fleet),
        reward_weights=np.array([fleet.reward[term] for term in REWARD_TERMS]),
        scratch_indices=np.zeros((2, len(qubits)), np.int64),
        scratch_costs=np.zeros(len(qubits)),
        hop_s=fleet.hop_s,
        packing=fleet.packing,
        has_device_queues=has_device_queues,
    )
    idle_qubit_owners = qubits["owner"].copy()
    node_specs["capacity"] = [
        find_largest_free_size(fleet_arrays, idle_qubit_owners, node_index) for node_index in range(len(node_specs))
    ]
    return fleet_arrays
