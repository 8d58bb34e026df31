"""The executor for PennyLane devices, which builds the circuit from PennyLane's templates."""

from typing import override

import numpy as np
import pennylane as qml

from hwctl.agents.vqc.circuit import ROTATIONS_PER_QUBIT, CircuitConfig
from hwctl.agents.vqc.executors.memory_limits import has_enough_memory, make_memory_error
from hwctl.agents.vqc.executors.parameter_shift import DEFAULT_SHOTS, ParameterShiftExecutor
from hwctl.core.errors import InputError, format_suggestion
from hwctl.core.jit.arrays import FloatArray

_DEFAULT_DEVICE = "default.qubit"
_SEEDABLE_DEVICES = ("default.qubit", "default.mixed", "lightning.qubit")


class PennyLaneExecutor(ParameterShiftExecutor):
    """An executor that runs the circuit on the PennyLane device in `config`."""

    def __init__(self, config: CircuitConfig) -> None:
        super().__init__(config)
        device = _create_device(config)
        self._device = device
        self._wires = list(device.wires or range(config.n_qubits))[: config.n_qubits]
        if len(self._wires) < config.n_qubits:
            raise InputError(f"the circuit has {config.n_qubits} qubits, but {device.name} has only {len(self._wires)}")
        required_bytes = 64 * 2**config.n_qubits
        if device.name == _DEFAULT_DEVICE and not has_enough_memory(required_bytes):
            raise make_memory_error(config, required_bytes)
        default_shots = DEFAULT_SHOTS if "qiskit" in device.name.lower() else None
        self._shots = config.shots or device.shots.total_shots or default_shots
        self.values_per_row = 16 * 2**config.n_qubits + (self._shots or 0) * config.n_qubits

    @override
    def compute_expectations(self, angles: FloatArray) -> FloatArray:
        if self._device.name == _DEFAULT_DEVICE:  # Other devices fail on batched weights, or split the batch anyway.
            expectation_values = qml.execute([self._build_tape(angles)], self._device)
            return np.reshape(expectation_values, (-1, len(angles))).T
        expectation_values = qml.execute([self._build_tape(angle_row) for angle_row in angles], self._device)
        return np.reshape(expectation_values, (len(angles), -1))

    def _build_tape(self, angles: FloatArray) -> qml.tape.QuantumScript:
        """Build the circuit as a PennyLane `QuantumScript`. `angles` is one row of gate angles, or a batch of rows."""
        wires = self._wires
        rotation_axes = self.config.encoding.upper()
        *inputs_by_axis, flat_weights = np.hsplit(angles, len(wires) * np.arange(1, len(rotation_axes) + 1))
        operations = [
            qml.AngleEmbedding(input_angles, wires, rotation=rotation_axis)
            for rotation_axis, input_angles in zip(rotation_axes, inputs_by_axis, strict=True)
        ]
        weights = flat_weights.reshape(*angles.shape[:-1], -1, len(wires), ROTATIONS_PER_QUBIT)
        operations.append(qml.StronglyEntanglingLayers(weights, wires))
        return qml.tape.QuantumScript(operations, [qml.expval(qml.Z(wire)) for wire in wires], self._shots)


def _create_device(config: CircuitConfig) -> qml.devices.Device:
    device_spec = _DEFAULT_DEVICE if config.device is None else config.device
    if isinstance(device_spec, qml.devices.Device):
        return device_spec
    if not isinstance(device_spec, str):
        raise InputError(f"device must be a name or a PennyLane device, not {device_spec!r}")
    if device_spec not in qml.plugin_devices:
        suggestion_text = format_suggestion(device_spec, sorted(qml.plugin_devices))
        raise InputError(f'no installed PennyLane plugin has the device "{device_spec}"; {suggestion_text}')
    seed_options = {"seed": config.seed} if config.seed is not None and device_spec in _SEEDABLE_DEVICES else {}
    try:
        return qml.device(device_spec, wires=config.n_qubits, **seed_options)
    except (TypeError, ImportError) as error:
        raise InputError(
            f'device "{device_spec}" cannot be created from its name alone ({error}); '
            "pass the result of qml.device instead"
        ) from None
