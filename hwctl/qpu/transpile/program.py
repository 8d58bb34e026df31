"""Caching of each circuit's transpilation results, so that its placements are computed only once per device."""

from collections import OrderedDict
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from qiskit import ClassicalRegister, QuantumCircuit
from qiskit.transpiler import PassManager, generate_preset_pass_manager
from qiskit.transpiler.passes import UnrollForLoops

from hwctl.qpu.device import TRANSPILER_SEED, Device, Executable
from hwctl.qpu.errors import CircuitError, wrap_qiskit_errors
from hwctl.qpu.jobs.aer import sample_ideal_distribution
from hwctl.qpu.jobs.samples import Distribution, RegisterLayout, build_register_layout, compute_uniform_fidelity
from hwctl.qpu.targets import BASIS_GATES, DYNAMIC_INSTRUCTIONS
from hwctl.qpu.transpile.placement import CircuitProfile, Placements, build_profile, rank_placements
from hwctl.qpu.transpile.qubit_mapping import remove_idle_qubits
from hwctl.qpu.transpile.timing import QubitIndices

_MAX_CACHED_PROGRAMS = 256


class Program:
    """A user's circuit with its cached transpilation results and noiseless outcomes, each computed on first use."""

    def __init__(self, circuit: QuantumCircuit) -> None:
        self.source_circuit = circuit.copy()
        self.registers: RegisterLayout = build_register_layout(circuit)
        self.pinned_device: Device | None = None
        """The device on which a parameterized circuit first ran. It stays there so that its results are comparable."""
        self._pinned_qubits: QubitIndices = ()
        self._placements: dict[Device, Placements] = {}
        self._executables: dict[tuple[Device, QubitIndices], Executable] = {}

    @cached_property
    def profile(self) -> CircuitProfile:
        """The optimized circuit and its operation counts, before routing. Idle qubits are removed."""
        with wrap_qiskit_errors("cannot be transpiled"):
            circuit, _ = remove_idle_qubits(self.source_circuit)
            circuit = _normalize_registers(circuit, self.registers)
            return build_profile(_get_optimization_pass_manager().run(circuit))

    @cached_property
    def ideal_distribution(self) -> Distribution | None:
        """The noiseless outcome distribution, or None if the circuit has parameters or its simulation is infeasible."""
        if self.source_circuit.num_parameters:
            return None
        # A real device may be able to run a circuit that Aer cannot simulate.
        with suppress(CircuitError), wrap_qiskit_errors("cannot be simulated"):
            return sample_ideal_distribution(self.profile.circuit)
        return None

    @cached_property
    def uniform_fidelity(self) -> float:
        """The fidelity that uniformly random outcomes would have, or zero if the ideal distribution is unknown."""
        if not self.ideal_distribution:
            return 0.0
        return compute_uniform_fidelity(self.ideal_distribution, len(_find_measured_clbits(self.profile.circuit)))

    def get_placements(self, device: Device) -> Placements:
        """Return the circuit's possible layouts on `device`, in order of decreasing success probability.

        If `get_executable` has pinned a parameterized circuit to a layout, only that layout is returned.

        Raises:
            CircuitError: If the circuit cannot run on `device`, or is pinned to another device.
        """
        if device not in self._placements:
            with wrap_qiskit_errors("cannot be transpiled"):
                self._placements[device] = rank_placements(self.profile, device)
        if self.pinned_device is None:
            return self._placements[device]
        if self.pinned_device is not device:
            raise CircuitError(f"it is pinned to {self.pinned_device.name}, where it first ran")
        return self._placements[device].filter_by_qubits(self._pinned_qubits)

    def get_executable(self, device: Device, qubits: QubitIndices) -> Executable:
        """Return the circuit compiled for `qubits`, which must be one of the layouts from `get_placements`.

        A parameterized circuit is then pinned to this device and these qubits, to keep its later results comparable.
        """
        if (device, qubits) not in self._executables:
            with wrap_qiskit_errors("cannot be transpiled"):
                routed_circuit = self._placements[device].profile.circuit
                # Only the most recent executable is kept.
                self._executables = {(device, qubits): device.compile_circuit(routed_circuit, qubits, is_routed=True)}
        if self.source_circuit.num_parameters:
            self.pinned_device = device
            self._pinned_qubits = qubits
        return self._executables[device, qubits]


class ProgramCache:
    """An LRU cache of `Program` objects. The key is a circuit's content, so a copied or rebuilt circuit is a hit."""

    def __init__(self) -> None:
        self._programs: OrderedDict[int, Program] = OrderedDict()

    def get_program(self, circuit: QuantumCircuit) -> Program:
        """Return the cached `Program` of a circuit equal to `circuit`, or create and cache a new one."""
        circuit_hash = _hash_circuit(circuit)
        program = self._programs.pop(circuit_hash, None)
        if program is None or program.source_circuit != circuit:
            program = Program(circuit)
        self._programs[circuit_hash] = program
        if len(self._programs) > _MAX_CACHED_PROGRAMS:
            self._programs.popitem(last=False)
        return program


def _hash_circuit(circuit: QuantumCircuit) -> int:
    instruction_keys = tuple(
        (instruction.name, instruction.qubits, instruction.clbits, *map(_make_hashable, instruction.params))
        for instruction in circuit.data
    )
    return hash((instruction_keys, tuple(circuit.cregs)))


def _make_hashable(parameter: Any) -> Any:
    return parameter if isinstance(parameter, int | float) else frozenset(getattr(parameter, "parameters", ()))


def _find_measured_clbits(circuit: QuantumCircuit) -> set[Any]:
    """Return the classical bits of `circuit` that a measurement can write, including those in control-flow blocks."""
    measured_clbits = set()
    for instruction in circuit.data:
        if instruction.name == "measure":
            measured_clbits.update(instruction.clbits)
        if instruction.is_control_flow():
            for block in instruction.operation.blocks:
                measured_clbits.update(
                    instruction.clbits[block.find_bit(bit).index] for bit in _find_measured_clbits(block)
                )
    return measured_clbits


def _normalize_registers(circuit: QuantumCircuit, layout: RegisterLayout) -> QuantumCircuit:
    """Return `circuit` with its classical bits in registers r0, r1 and so on, in the order of `layout`."""
    # Providers drop bits that belong to no register, and reject some register names.
    normalized_circuit = QuantumCircuit(circuit.num_qubits)
    new_clbits: dict[int, Any] = {}
    for register_index, bit_indices in enumerate(filter(None, layout.bit_groups)):
        register = ClassicalRegister(len(bit_indices), f"r{register_index}")
        normalized_circuit.add_register(register)
        new_clbits.update(zip(bit_indices, register, strict=True))
    clbits = [new_clbits[clbit_index] for clbit_index in range(circuit.num_clbits)]
    return normalized_circuit.compose(circuit, normalized_circuit.qubits, clbits)


@cache
def _get_optimization_pass_manager() -> PassManager:
    basis_gates = [*BASIS_GATES, *DYNAMIC_INSTRUCTIONS]
    pass_manager = generate_preset_pass_manager(3, basis_gates=basis_gates, seed_transpiler=TRANSPILER_SEED)
    pass_manager.pre_init = PassManager([UnrollForLoops()])
    return pass_manager
