"""Ranking of the placements (layouts) of a circuit on a device by their estimated success probability."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import rustworkx as rx
from qiskit import QuantumCircuit

from hwctl.core.jit.arrays import BoolArray, FloatArray, IntArray
from hwctl.qpu.device import MAX_EMBEDDINGS, Couplers, Device
from hwctl.qpu.errors import CircuitError
from hwctl.qpu.targets import DYNAMIC_INSTRUCTIONS
from hwctl.qpu.transpile.qubit_mapping import remove_idle_qubits
from hwctl.qpu.transpile.timing import QubitIndices, compute_timeline, iter_operations

_MAX_PLACEMENTS = 500
_MAX_UNROUTED_WIDTH = 12
_CX_GATES_PER_SWAP = 3
_NOMINAL_DT_S = 0.5e-9
_NOMINAL_CX_S = 400e-9
_NOMINAL_DURATIONS_S = {"cx": _NOMINAL_CX_S, "sx": 35e-9, "x": 35e-9, "measure": 1.5e-6, "reset": 1.5e-6}
"""The instruction durations from which idle times are estimated before a device is selected."""


class CircuitProfile(NamedTuple):
    """A circuit in `BASIS_GATES`, with the expected operation counts and idle time of each qubit in one shot."""

    circuit: QuantumCircuit
    two_qubit_gate_counts: dict[tuple[int, int], float]
    single_gate_counts: FloatArray
    measurement_counts: FloatArray
    idle_s: FloatArray
    duration_s: float
    dynamic_instructions: set[str]
    """The members of `DYNAMIC_INSTRUCTIONS` that the circuit uses."""


class Placements(NamedTuple):
    """The possible mappings of a routed circuit's qubits to a device's qubits, by decreasing success probability."""

    profile: CircuitProfile
    qubits: IntArray
    """The physical qubits, with one row per placement and one column per qubit of the circuit."""
    success_probabilities: FloatArray
    swap_count: float
    """The number of SWAP gates that routing added."""

    def find_first_free(self, free_qubit_mask: BoolArray) -> int | None:
        """Return the index of the best placement that uses only free qubits, or None if there is none."""
        is_placement_free = free_qubit_mask[self.qubits].all(axis=1)
        return int(is_placement_free.argmax()) if is_placement_free.any() else None

    def filter_by_qubits(self, qubits: QubitIndices) -> Placements:
        """Return only the placements that use exactly `qubits`, in that order."""
        is_match = (self.qubits == qubits).all(axis=1)
        return self._replace(qubits=self.qubits[is_match], success_probabilities=self.success_probabilities[is_match])


def build_profile(circuit: QuantumCircuit) -> CircuitProfile:
    """Return the gate counts, measurement counts and estimated idle time of each qubit of `circuit`.

    The circuit's gates must be in `BASIS_GATES`. The counts are means per shot. They exclude `rz` gates, and operations
    that cannot affect a measurement.
    """
    two_qubit_gate_counts: dict[tuple[int, int], float] = Counter()  # type: ignore[assignment]
    single_gate_counts, measurement_counts, idle_s = np.zeros((3, circuit.num_qubits))
    instruction_names = set()
    timeline = compute_timeline(
        circuit, lambda operation_name, _: _NOMINAL_DURATIONS_S.get(operation_name, 0.0), _NOMINAL_DT_S
    )
    idle_s[list(timeline.live_idle_s)] = list(timeline.live_idle_s.values())
    for operation_name, qubits, shot_fraction in iter_operations(circuit, dead_instructions=timeline.dead_instructions):
        instruction_names.add(operation_name)
        if operation_name == "cx":
            two_qubit_gate_counts[min(qubits), max(qubits)] += shot_fraction
        elif operation_name == "measure":
            measurement_counts[qubits[0]] += shot_fraction
        elif operation_name in ("sx", "x"):
            single_gate_counts[qubits[0]] += shot_fraction
    return CircuitProfile(
        circuit=circuit,
        two_qubit_gate_counts=two_qubit_gate_counts,
        single_gate_counts=single_gate_counts,
        measurement_counts=measurement_counts,
        idle_s=idle_s,
        duration_s=timeline.duration_s,
        dynamic_instructions=instruction_names.intersection(DYNAMIC_INSTRUCTIONS),
    )


def rank_placements(unrouted_profile: CircuitProfile, device: Device) -> Placements:
    """Rank the ways to place a circuit on a device's qubits, routing the circuit first if necessary.

    Args:
        unrouted_profile: The result of `build_profile` for the circuit before routing, that is, without added SWAP
            gates.
        device: The device, whose couplers determine the possible placements and whose error rates determine their
            ranking.

    Returns:
        Up to 500 placements, in order of decreasing success probability.

    Raises:
        CircuitError: If the circuit uses a dynamic instruction that `device` does not support.
    """
    unsupported_names = sorted(unrouted_profile.dynamic_instructions - set(device.target.operation_names))
    if unsupported_names:
        raise CircuitError(f"it needs {' and '.join(unsupported_names)}, which the device does not support")
    profile = unrouted_profile
    qubit_count = profile.circuit.num_qubits
    embeddings = device.get_embeddings(qubit_count, _list_connected_couplers(profile))
    # A wide circuit has more embeddings than can be enumerated, and the router's search may find a better one.
    if len(embeddings) in (0, MAX_EMBEDDINGS) or qubit_count > _MAX_UNROUTED_WIDTH:
        profile, embeddings = _route_and_embed(profile.circuit, device)
    error_costs = _compute_error_costs(profile, embeddings, device)
    ranked_indices = np.argsort(error_costs, kind="stable")[:_MAX_PLACEMENTS]
    added_gate_count = sum(profile.two_qubit_gate_counts.values()) - sum(
        unrouted_profile.two_qubit_gate_counts.values()
    )
    return Placements(
        profile,
        embeddings[ranked_indices],
        np.exp(-error_costs[ranked_indices]),
        max(added_gate_count, 0) / _CX_GATES_PER_SWAP,
    )


def _route_and_embed(circuit: QuantumCircuit, device: Device) -> tuple[CircuitProfile, IntArray]:
    """Insert the SWAP gates that `circuit` needs on `device`, and find the layouts that fit the routed circuit.

    Returns:
        The routed circuit's profile, and an array with one row of physical qubits per layout. The layout that the
        router chose is included if its qubits are connected, or if there is no other layout.
    """
    routed_circuit, vertex_indices = remove_idle_qubits(device.routing_pass_manager.run(circuit))
    profile = build_profile(routed_circuit)
    embeddings = device.get_embeddings(len(vertex_indices), _list_connected_couplers(profile))
    if not len(embeddings) or rx.is_connected(device.coupling_graph.subgraph(vertex_indices)):
        router_layout = tuple(device.working_qubits[vertex_index] for vertex_index in vertex_indices)
        embeddings = np.vstack([embeddings, router_layout])
    return profile, embeddings


def _compute_error_costs(profile: CircuitProfile, embeddings: IntArray, device: Device) -> FloatArray:
    """Return the circuit's `-log(success probability)` for each layout, which is a row of `embeddings`."""
    error_costs: FloatArray = device.single_gate_cost[embeddings] @ profile.single_gate_counts
    error_costs = error_costs + device.readout_cost[embeddings] @ profile.measurement_counts
    error_costs += device.decay_rate[embeddings] @ profile.idle_s * (device.node.gate_s / _NOMINAL_CX_S)
    for (first_qubit, second_qubit), gate_count in profile.two_qubit_gate_counts.items():
        error_costs += gate_count * device.two_qubit_gate_cost[embeddings[:, first_qubit], embeddings[:, second_qubit]]
    return error_costs


def _list_connected_couplers(profile: CircuitProfile) -> Couplers:
    """Return the qubit pairs that must be adjacent on the device.

    These are the pairs that share a gate, plus extra pairs that join the circuit's disconnected parts. The extra pairs
    ensure that the circuit is placed on one connected set of qubits.
    """
    graph: rx.PyGraph[int, None] = rx.PyGraph()
    graph.add_nodes_from(range(profile.circuit.num_qubits))
    graph.add_edges_from_no_data(list(profile.two_qubit_gate_counts))
    # Each component is linked at its two qubits of lowest degree.
    link_qubits_by_component = [
        sorted(sorted(component), key=graph.degree)[:2] for component in rx.connected_components(graph)
    ]
    linking_couplers = [
        (left_qubits[-1], right_qubits[0]) for left_qubits, right_qubits in pairwise(link_qubits_by_component)
    ]
    return tuple(sorted([*profile.two_qubit_gate_counts, *linking_couplers]))
