"""Parsing and validation of a quantum rig's `[system]`, `[workload]` and `[[faults]]` tables."""

from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from hwctl.core.domain import Scenario
from hwctl.core.errors import InputError, check_known, check_unique
from hwctl.core.options import Options, Seconds, convert
from hwctl.domains.quantum.demand import Demand
from hwctl.domains.quantum.rewards import RewardOptions
from hwctl.domains.quantum.scheduler.topology import build_edges, compute_hop_counts
from hwctl.domains.quantum.types import MAX_NODES, Fault, Fleet, Node, Topology

MAX_FULLY_COUPLED_QUBITS = 200
_RELATIVE_SPREADS = {
    "gate_error": 0.3,
    "single_gate_error": 0.3,
    "readout_error": 0.3,
    "coherence_s": 0.3,
    "frequency_hz": 0.03,
}
"""The half-width of the uniform distribution of each property, as a fraction of its typical value."""


class _SystemOptions(Options, frozen=True):
    """A rig's `[system]` table, before the nodes' per-qubit and per-coupler properties are sampled."""

    nodes: (
        Annotated[int, Meta(ge=1, le=MAX_NODES, description=f"from 1 to {MAX_NODES} nodes, as a number or as tables")]
        | Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_NODES)]
    ) = 5
    every_node: dict[str, Any] = {}
    links: Topology | list[tuple[str, str]] = "full"
    hop_s: Seconds = 0.0
    window: Annotated[int, Meta(ge=1, le=200, description="a number of tasks, from 1 to 200")] = 10
    packing: Annotated[float, Meta(ge=0, le=1e6, description="a number, zero or more")] = 1.0
    draw_seed: Annotated[int, Meta(ge=0, description="an integer, zero or more")] = 0
    reward: RewardOptions = RewardOptions()


def read_scenario(raw_scenario: Scenario, rig_path: Path) -> Scenario:
    """Validate a rig's tables and convert them to the quantum domain's types.

    Args:
        raw_scenario: The tables as they were parsed from TOML or passed from Python.
        rig_path: The path of the rig, for error messages.

    Returns:
        A scenario with a `Fleet`, a `Demand` and a list of `Fault`.

    Raises:
        InputError: A key or value is invalid, or the links do not connect all nodes.
    """
    system_options = convert(_convert_graphs_to_edges(raw_scenario.system), _SystemOptions, rig_path, "system")
    nodes = _read_nodes(system_options, rig_path)
    node_ids = [node.id for node in nodes]
    check_unique(
        "id", ((f"{rig_path}: system.nodes[{node_index}]", node_id) for node_index, node_id in enumerate(node_ids))
    )
    if isinstance(system_options.links, str):
        links = [
            (node_ids[source_index], node_ids[target_index])
            for source_index, target_index in build_edges(system_options.links, len(node_ids))
        ]
    else:
        links = system_options.links
        for node_id in chain.from_iterable(links):
            check_known(f"{rig_path}: system.links", "node", node_id, node_ids)
    fleet = Fleet(
        nodes,
        links,
        system_options.hop_s,
        system_options.window,
        system_options.packing,
        system_options.reward.resolve_weights(),
    )
    unreachable_indices = np.flatnonzero(compute_hop_counts(fleet)[0] < 0)
    if unreachable_indices.size:
        unreachable_id = node_ids[unreachable_indices[0]]
        raise InputError(f'{rig_path}: system.links has no path from "{node_ids[0]}" to "{unreachable_id}"')
    faults = convert(raw_scenario.faults, list[Fault], rig_path, "faults")
    for fault in faults:
        check_known(f"{rig_path}: faults", "node", fault.node, node_ids)
    return Scenario(fleet, convert(raw_scenario.workload, Demand, rig_path, "workload"), faults)


def _read_nodes(system_options: _SystemOptions, rig_path: Path) -> list[Node]:
    node_tables = [{}] * system_options.nodes if isinstance(system_options.nodes, int) else system_options.nodes
    # The defaults are validated separately, so that an error in them names `every_node` and not the first node.
    convert(system_options.every_node | {"id": "any"}, Node, rig_path, "system.every_node")
    nodes = []
    for node_index, node_table in enumerate(node_tables):
        node_key = f"system.nodes[{node_index}]"
        node = convert({"id": f"n{node_index + 1}"} | system_options.every_node | node_table, Node, rig_path, node_key)
        rng = np.random.default_rng([system_options.draw_seed, node_index])
        nodes.append(_expand_node(node, rng, f"{rig_path}: {node_key}"))
    return nodes


def _convert_graphs_to_edges(value: Any) -> Any:
    """Recursively replace the networkx graphs in `value` by their lists of edges.

    - A graph becomes a list of vertex pairs.
    - In a dictionary, every value is converted.
    - In a list, only the elements that are dictionaries are converted.
    - Any other value is returned unchanged.

    Returns:
        The converted value. The argument is not modified.
    """
    if isinstance(value, dict):
        return {key: _convert_graphs_to_edges(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_graphs_to_edges(item) if isinstance(item, dict) else item for item in value]
    if hasattr(value, "edges"):
        return [list(edge) for edge in value.edges()]
    return value


def _expand_node(node: Node, rng: np.random.Generator, location: str) -> Node:
    """Return `node` with its shorthand values expanded to explicit lists.

    A named topology becomes a list of couplers. A single error rate, coherence time or frequency becomes a list of
    random values near it, one for each qubit or coupler.

    Raises:
        InputError: The coupling is invalid, or a list has the wrong length. The message starts with `location`.
    """
    if node.coupling == "full" and node.qubits > MAX_FULLY_COUPLED_QUBITS:
        raise InputError(f'{location}: coupling = "full" allows up to {MAX_FULLY_COUPLED_QUBITS} qubits')
    couplers = build_edges(node.coupling, node.qubits) if isinstance(node.coupling, str) else node.coupling
    for first_qubit, second_qubit in couplers:
        is_in_range = 0 <= first_qubit < node.qubits and 0 <= second_qubit < node.qubits
        if first_qubit == second_qubit or not is_in_range:
            raise InputError(
                f"{location}.coupling has [{first_qubit}, {second_qubit}]; "
                f"expected two different qubits from 0 to {node.qubits - 1}"
            )
    property_lists = {}
    for property_name, relative_spread in _RELATIVE_SPREADS.items():
        property_value = getattr(node, property_name)
        is_per_coupler = property_name == "gate_error"
        expected_length = len(couplers) if is_per_coupler else node.qubits
        if not isinstance(property_value, list):
            sampled_values = property_value * rng.uniform(1 - relative_spread, 1 + relative_spread, expected_length)
            if property_name.endswith("error"):
                sampled_values = sampled_values.clip(max=1)
            property_value = sampled_values.tolist()
        elif len(property_value) != expected_length:
            element_noun = "couplers" if is_per_coupler else "qubits"
            raise InputError(
                f"{location}.{property_name} has {len(property_value)} values, "
                f"and the node has {expected_length} {element_noun}"
            )
        property_lists[property_name] = property_value
    return replace(node, coupling=couplers, **property_lists)
