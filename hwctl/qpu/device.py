"""A wrapper around one Qiskit backend, which finds suitable qubits for a circuit and transpiles it onto them."""

import math
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import rustworkx as rx
from msgspec.structs import replace
from qiskit import QuantumCircuit
from qiskit.circuit import SessionEquivalenceLibrary
from qiskit.providers import BackendV2
from qiskit.transpiler import PassManager, Target, generate_preset_pass_manager
from qiskit.transpiler.passes import BasisTranslator, GateDirection

from hwctl.core.jit.arrays import FloatArray, IntArray
from hwctl.domains.quantum.scheduler.fleet_arrays import compute_error_cost
from hwctl.domains.quantum.types import DEAD_ERROR_RATE
from hwctl.qpu.calibration import build_node
from hwctl.qpu.errors import wrap_qiskit_errors
from hwctl.qpu.targets import BASIS_GATES, DYNAMIC_INSTRUCTIONS, build_region_target, build_routing_target
from hwctl.qpu.transpile.qubit_mapping import expand_circuit
from hwctl.qpu.transpile.timing import QubitIndices, Timeline, compute_timeline, iter_operations

DEFAULT_REP_DELAY_S = 250e-6
"""The delay between shots on a backend that reports no `default_rep_delay`."""
MAX_EMBEDDINGS = 4000
TRANSPILER_SEED = 1
Couplers = tuple[tuple[int, int], ...]


class Executable(NamedTuple):
    """A circuit that has been transpiled to a device's native gates, on a fixed set of its qubits."""

    circuit: QuantumCircuit
    qubits: QubitIndices
    """The physical qubit of each qubit in `circuit`."""
    timeline: Timeline
    success_probability: float
    """The probability that a shot has no gate error, readout error or idle decay."""
    shot_duration_s: float
    """The duration of one shot, including the repetition delay."""


class Device:
    """A wrapper around a Qiskit backend, which holds its error rates and transpiles circuits onto chosen qubits.

    Args:
        backend: The backend to wrap.
        allowed_qubits: The indices of the physical qubits that circuits may use. All other qubits are treated as
            faulty. The default, an empty tuple, allows every qubit.
    """

    def __init__(self, backend: BackendV2, allowed_qubits: QubitIndices = ()) -> None:
        self.backend = backend
        self.name = str(backend.name)
        self.target: Target = backend.target
        node = build_node(self.target, self.name)
        if allowed_qubits:
            is_qubit_allowed = np.isin(range(node.qubits), allowed_qubits)
            node = replace(node, readout_error=np.where(is_qubit_allowed, np.array(node.readout_error), 1.0).tolist())
        self.node = node

        configuration: Any = backend.configuration() if hasattr(backend, "configuration") else None
        self.rep_delay_s = float(getattr(configuration, "default_rep_delay", None) or DEFAULT_REP_DELAY_S)
        self.max_shots = int(getattr(configuration, "max_shots", None) or 2**63)

        readout_errors = np.array(node.readout_error)
        single_gate_errors = np.array(node.single_gate_error)
        is_qubit_working = np.maximum(readout_errors, single_gate_errors) < DEAD_ERROR_RATE
        self.working_qubits: list[int] = np.flatnonzero(is_qubit_working).tolist()
        self.readout_cost = compute_error_cost(readout_errors)
        self.single_gate_cost = compute_error_cost(single_gate_errors)
        self.decay_rate: FloatArray = 0.5 / np.array(node.coherence_s)
        self.coupling_graph, self.two_qubit_gate_cost = self._build_coupling_graph()
        self.max_circuit_width = max(map(len, rx.connected_components(self.coupling_graph)), default=0)
        """The size of the largest connected set of working qubits."""

        self.get_embeddings = lru_cache(64)(self._find_embeddings)
        self.get_subdevice = lru_cache(16)(self._select_subdevice)
        self._get_operation_cost = lru_cache(None)(self._compute_operation_cost)
        self._get_pass_manager = lru_cache(256)(self._build_pass_manager)

    @cached_property
    def routing_pass_manager(self) -> PassManager:
        """The pass manager that lays out and routes a circuit on the working qubits. Its output uses `BASIS_GATES`."""
        gate_errors = {
            (first_vertex, second_vertex): error_rate
            for first_vertex, second_vertex, error_rate in self.coupling_graph.weighted_edge_list()
        }
        readout_errors = np.array(self.node.readout_error)[self.working_qubits].tolist()
        target = build_routing_target(gate_errors, readout_errors)
        return generate_preset_pass_manager(3, target=target, seed_transpiler=TRANSPILER_SEED)

    def compile_circuit(self, circuit: QuantumCircuit, qubits: QubitIndices, is_routed: bool = False) -> Executable:
        """Return `circuit` transpiled onto `qubits`, with its predicted success probability and shot duration.

        The qubits must be connected. If `is_routed` is true, the circuit's qubit n is mapped to `qubits[n]`. Otherwise
        the transpiler chooses the layout.
        """
        sorted_qubits = tuple(sorted(qubits))
        if is_routed:
            circuit = expand_circuit(circuit, [sorted_qubits.index(qubit) for qubit in qubits], len(sorted_qubits))
        transpiled_circuit = self._get_pass_manager(sorted_qubits, is_routed).run(circuit)
        timeline = self.schedule_circuit(transpiled_circuit, sorted_qubits)
        error_cost = sum(idle_s * self.decay_rate[qubit] for qubit, idle_s in timeline.live_idle_s.items())
        for operation_name, operand_qubits, shot_fraction in iter_operations(
            transpiled_circuit, sorted_qubits, timeline.dead_instructions
        ):
            error_cost += shot_fraction * self._get_operation_cost(operation_name, operand_qubits)
        return Executable(
            transpiled_circuit, sorted_qubits, timeline, math.exp(-error_cost), timeline.duration_s + self.rep_delay_s
        )

    def update_shot_duration(self, executable: Executable, parameter_values: FloatArray) -> Executable:
        """Return `executable` with its shot duration averaged over the rows of `parameter_values`.

        The duration can differ between rows, because a delay's length can be a parameter. If the circuit has no delay
        or `parameter_values` is empty, `executable` is returned unchanged.
        """
        circuit = executable.circuit
        if not parameter_values.size or all(
            operation_name != "delay" for operation_name, *_ in iter_operations(circuit)
        ):
            return executable
        with wrap_qiskit_errors("cannot bind the parameter values"):
            durations_s = [
                self.schedule_circuit(circuit.assign_parameters(parameter_row), executable.qubits).duration_s
                for parameter_row in parameter_values
            ]
        return executable._replace(shot_duration_s=float(np.mean(durations_s)) + self.rep_delay_s)

    def schedule_circuit(self, circuit: QuantumCircuit, qubits: QubitIndices) -> Timeline:
        """Return the duration and idle periods of a transpiled circuit, using this device's instruction durations.

        `qubits[n]` is the physical qubit of the circuit's qubit n.
        """
        return compute_timeline(circuit, self._get_duration_s, self.target.dt or 0, qubits)

    def _build_coupling_graph(self) -> tuple[rx.PyGraph[int, float], FloatArray]:
        """Return the graph of working qubits and couplers, and a matrix of each qubit pair's two-qubit gate cost.

        The cost is `-log(1 - error)`. A pair of qubits without a working coupler has an infinite cost.
        """
        graph: rx.PyGraph[int, float] = rx.PyGraph(multigraph=False)
        vertex_by_qubit = dict(zip(self.working_qubits, graph.add_nodes_from(self.working_qubits), strict=True))
        gate_costs = np.full((self.node.qubits, self.node.qubits), np.inf)
        couplers = np.reshape(self.node.coupling, (-1, 2)).tolist()
        for (first_qubit, second_qubit), error_rate in zip(couplers, np.array(self.node.gate_error), strict=True):
            if error_rate < DEAD_ERROR_RATE and first_qubit in vertex_by_qubit and second_qubit in vertex_by_qubit:
                graph.add_edge(vertex_by_qubit[first_qubit], vertex_by_qubit[second_qubit], float(error_rate))
                gate_costs[first_qubit, second_qubit] = gate_costs[second_qubit, first_qubit] = compute_error_cost(
                    error_rate
                )
        return graph, gate_costs

    def _compute_operation_cost(self, operation_name: str, qubits: QubitIndices) -> float:
        """Return an operation's error cost, `-log(1 - error)`, where `error` is the device's reported error rate.

        The cost is raised to the decay cost if that is larger. The decay cost is the operation's duration times the sum
        of its qubits' decay rates. A measurement always keeps its reported cost.
        """
        reported_cost = -math.log1p(-self._get_instruction_property(operation_name, qubits, "error"))
        decay_cost = self._get_duration_s(operation_name, qubits) * float(self.decay_rate[list(qubits)].sum())
        return reported_cost if operation_name == "measure" else max(reported_cost, decay_cost)

    def _get_duration_s(self, operation_name: str, qubits: QubitIndices) -> float:
        return self._get_instruction_property(operation_name, qubits, "duration")

    def _get_instruction_property(self, operation_name: str, qubits: QubitIndices, attribute_name: str) -> float:
        return getattr(self._instruction_properties.get(operation_name, {}).get(qubits), attribute_name, None) or 0.0

    @cached_property
    def _instruction_properties(self) -> dict[str, dict[QubitIndices, Any]]:
        return dict(self.target.items())

    def _find_embeddings(self, width: int, couplers: Couplers) -> IntArray:
        """Return up to `MAX_EMBEDDINGS` layouts of a circuit on the working qubits that need no SWAP gates.

        The circuit has `width` qubits, and `couplers` lists the pairs of them that must be adjacent. The result has one
        row per layout, whose element n is the physical qubit for the circuit's qubit n.
        """
        circuit_graph: rx.PyGraph[int, Any] = rx.PyGraph()
        circuit_graph.add_nodes_from(range(width))
        circuit_graph.add_edges_from_no_data(couplers)
        vertex_mappings = rx.vf2_mapping(
            self.coupling_graph, circuit_graph, subgraph=True, induced=False, id_order=False, call_limit=200_000
        )
        vertex_layouts = [
            sorted(vertex_mapping.keys(), key=vertex_mapping.__getitem__)
            for vertex_mapping in islice(vertex_mappings, MAX_EMBEDDINGS)
        ]
        return np.array(self.working_qubits, np.int64)[np.array(vertex_layouts, np.int64).reshape(-1, width)]

    def _select_subdevice(self, width: int, couplers: Couplers) -> Device:
        """Return a copy of this device that is restricted to `width` low-error qubits.

        The candidates are the layouts from `get_embeddings(width, couplers)`. The selected layout minimises
        `readout cost + 4 * two-qubit gate cost`. If there is no layout, this device is returned unchanged.
        """
        embeddings = self.get_embeddings(width, couplers)
        if not len(embeddings):
            return self
        # The factor 4 reflects that a qubit typically takes part in a few two-qubit gates per measurement.
        gate_costs = sum(
            4 * self.two_qubit_gate_cost[embeddings[:, first_qubit], embeddings[:, second_qubit]]
            for first_qubit, second_qubit in couplers
        )
        embedding_costs = self.readout_cost[embeddings].sum(axis=1) + gate_costs
        return Device(self.backend, tuple(embeddings[embedding_costs.argmin()].tolist()))

    def _build_pass_manager(self, region: QubitIndices, is_routed: bool) -> PassManager:
        get_translation_plugin = getattr(self.backend, "get_translation_stage_plugin", None)
        target = build_region_target(self.target, region)
        pass_manager = generate_preset_pass_manager(
            2,
            target=target,
            layout_method="trivial" if is_routed else None,
            translation_method=get_translation_plugin() if get_translation_plugin else None,
            seed_transpiler=TRANSPILER_SEED,
        )
        if "cx" in target and "ecr" in target and (coupling_map := target.build_coupling_map()):
            # Qiskit treats a cx that opposes a unidirectional ecr coupler as native, and then cannot reverse it.
            translator = BasisTranslator(SessionEquivalenceLibrary, [*BASIS_GATES, *DYNAMIC_INSTRUCTIONS])
            pass_manager.pre_translation = PassManager([translator, GateDirection(coupling_map)])
        return pass_manager
