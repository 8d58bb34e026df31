"""Kernels that search a node for regions (connected sets of free qubits) and predict a task's fidelity on them."""

import math

from hwctl.core.jit.arrays import IntArray, RecordArray
from hwctl.core.jit.kernel import no_alloc_kernel
from hwctl.domains.quantum.scheduler.state_arrays import FREE, FleetArrays

_SWAPS_PER_HOP = 1.3
"""The SWAP count for each hop between a gate's qubits, fitted to Qiskit's router on lines of 3 to 10 qubits.

It exceeds 1 because a SWAP also separates qubits that later gates need adjacent.
"""
_GATES_PER_SWAP = 3
_NO_QUBIT = -1

# The rows of `FleetArrays.scratch_indices`.
_MARKS_ROW = 0
_QUBIT_LIST_ROW = 1


@no_alloc_kernel
def find_largest_free_size(fleet_arrays: FleetArrays, qubit_owners: IntArray, node_index: int) -> int:
    """Return the size of the largest connected set of free qubits on a node."""
    node_spec = fleet_arrays.nodes[node_index]
    qubits = fleet_arrays.qubits
    couplers = fleet_arrays.couplers
    is_visited = fleet_arrays.scratch_indices[_MARKS_ROW]
    search_queue = fleet_arrays.scratch_indices[_QUBIT_LIST_ROW]
    for qubit_index in range(node_spec.qubit_start, node_spec.qubit_stop):
        is_visited[qubit_index] = 0
    largest_size = 0
    for root_qubit_index in range(node_spec.qubit_start, node_spec.qubit_stop):
        if qubit_owners[root_qubit_index] != FREE or is_visited[root_qubit_index]:
            continue
        # A breadth-first search of the connected component.
        search_queue[0] = root_qubit_index
        is_visited[root_qubit_index] = 1
        component_size = 1
        queue_head = 0
        while queue_head < component_size:
            qubit = qubits[search_queue[queue_head]]
            queue_head += 1
            for coupler_index in range(qubit.coupler_start, qubit.coupler_stop):
                neighbour_qubit_index = couplers[coupler_index].target_qubit
                if qubit_owners[neighbour_qubit_index] == FREE and not is_visited[neighbour_qubit_index]:
                    search_queue[component_size] = neighbour_qubit_index
                    is_visited[neighbour_qubit_index] = 1
                    component_size += 1
        largest_size = max(largest_size, component_size)
    return largest_size


@no_alloc_kernel
def find_best_region(
    fleet_arrays: FleetArrays, qubit_owners: IntArray, node_index: int, task: RecordArray, region: IntArray
) -> tuple[float, float]:
    """Select a connected set of free qubits (a region) for a task, and write it to `region`.

    A greedy search grows one region from each free qubit, by repeatedly adding the neighbour that causes the least
    error. The best region has the lowest sum of `-log(success probability)` and a fragmentation penalty.

    The penalty counts the couplers between the region and other free qubits, because a task in the middle of a node
    disconnects the qubits on either side. The penalty grows as free qubits become scarce. An exclusive task has no
    penalty.

    Args:
        fleet_arrays: The fleet's nodes, qubits and couplers, from `build_fleet_arrays`.
        qubit_owners: One element for each qubit of the fleet. Only a qubit whose element is `FREE` can be selected.
        node_index: The index of the node to search. The node must have `task.width` connected free qubits.
        task: The `TASK_DTYPE` record of the task that needs the qubits.
        region: The output array. Its first `task.width` elements receive indices into `fleet_arrays.qubits`.

    Returns:
        The predicted fidelity and the predicted number of SWAP gates on the selected region.
    """
    node_spec = fleet_arrays.nodes[node_index]
    qubits = fleet_arrays.qubits
    couplers = fleet_arrays.couplers
    task_width = task.width
    routed_gate_count = task.two_qubit_gates + _GATES_PER_SWAP * _estimate_swap_count(task, task_width - 1)
    # About a third of the qubits are in a gate at a time.
    idle_s = node_spec.gate_s * routed_gate_count * max(task_width / max(task_width / 4, 1) - 2, 0) / task_width
    single_gates_per_qubit = (task.gates - task.two_qubit_gates) / task_width
    gates_per_coupler = routed_gate_count / max(task_width - 1, 1)

    qubit_costs = fleet_arrays.scratch_costs
    region_roots = fleet_arrays.scratch_indices[_MARKS_ROW]  # the root of the last region that contained each qubit
    trial_region = fleet_arrays.scratch_indices[_QUBIT_LIST_ROW]
    free_qubit_count = 0
    for qubit_index in range(node_spec.qubit_start, node_spec.qubit_stop):
        qubit = qubits[qubit_index]
        qubit_costs[qubit_index] = (
            qubit.readout_cost + single_gates_per_qubit * qubit.single_gate_cost + idle_s * qubit.decay_rate
        )
        region_roots[qubit_index] = _NO_QUBIT
        free_qubit_count += qubit_owners[qubit_index] == FREE

    best_penalised_cost = best_error_cost = math.inf
    best_swap_count = 0.0
    for root_qubit_index in range(node_spec.qubit_start, node_spec.qubit_stop):
        if qubit_owners[root_qubit_index] != FREE:
            continue
        region_size = internal_edge_count = cut_edge_count = 0
        total_qubit_cost = total_coupler_cost = 0.0
        next_qubit_index = root_qubit_index
        next_coupler_cost = 0.0
        while next_qubit_index != _NO_QUBIT:
            trial_region[region_size] = next_qubit_index
            region_roots[next_qubit_index] = root_qubit_index
            region_size += 1
            total_qubit_cost += qubit_costs[next_qubit_index]
            total_coupler_cost += next_coupler_cost
            next_qubit_index = _NO_QUBIT
            min_added_cost = math.inf
            internal_edge_count = cut_edge_count = 0
            for index_in_region in range(region_size):
                qubit = qubits[trial_region[index_in_region]]
                for coupler_index in range(qubit.coupler_start, qubit.coupler_stop):
                    coupler = couplers[coupler_index]
                    if region_roots[coupler.target_qubit] == root_qubit_index:
                        internal_edge_count += 1
                    elif qubit_owners[coupler.target_qubit] == FREE:
                        cut_edge_count += 1
                        added_cost = qubit_costs[coupler.target_qubit] + gates_per_coupler * coupler.cost
                        if region_size < task_width and added_cost < min_added_cost:
                            next_qubit_index = coupler.target_qubit
                            next_coupler_cost = coupler.cost
                            min_added_cost = added_cost
        if region_size < task_width:
            continue
        swap_count = _estimate_swap_count(task, internal_edge_count // 2)  # each coupler has two directed edges
        mean_coupler_cost = total_coupler_cost / max(task_width - 1, 1)
        error_cost = total_qubit_cost + mean_coupler_cost * (task.two_qubit_gates + _GATES_PER_SWAP * swap_count)
        penalised_cost = error_cost
        if not task.exclusive:
            penalised_cost += fleet_arrays.packing * cut_edge_count * (task_width / free_qubit_count) ** 2
        if penalised_cost < best_penalised_cost:
            best_penalised_cost = penalised_cost
            best_error_cost = error_cost
            best_swap_count = swap_count
            for index_in_region in range(task_width):
                region[index_in_region] = trial_region[index_in_region]

    # After an error, the output is assumed to be uniformly random bits.
    success_probability = math.exp(-best_error_cost)
    return success_probability + (1 - success_probability) * 0.5**task_width, best_swap_count


@no_alloc_kernel
def _estimate_swap_count(task: RecordArray, coupler_count: int) -> float:
    """Return the estimated number of SWAP gates needed to make the qubits of each two-qubit gate of `task` adjacent.

    `coupler_count` is the number of couplers among the qubits on which the task would run.
    """
    task_width = task.width
    if task_width < 3:
        return 0.0
    # On a line, two random qubits are on average (width - 2) / 3 hops from being adjacent. On a complete graph, all
    # qubits are adjacent. `sparsity` interpolates between these cases.
    max_coupler_count = task_width * (task_width - 1) / 2
    sparsity = (
        (max_coupler_count - coupler_count) / (max_coupler_count - task_width + 1) * (task_width - 1) / coupler_count
    )
    two_qubit_gate_count = task.two_qubit_gates
    # If there are few gates, the initial layout alone can put all of them on couplers.
    routed_fraction = two_qubit_gate_count / (two_qubit_gate_count + task_width**2 / 2)
    return float(
        _SWAPS_PER_HOP * two_qubit_gate_count * task.coupling * (task_width - 2) / 3 * sparsity * routed_fraction
    )
