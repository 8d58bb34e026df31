"""Tests of the QPY serialization of circuits."""

from qiskit import QuantumCircuit

from hwctl.qpu.serialization import deserialize_circuit, serialize_circuit


def test_round_trip_preserves_delay_units():
    subcircuit = QuantumCircuit(1)
    subcircuit.delay(7, 0, "ns")
    circuit = QuantumCircuit(1, 1)
    circuit.delay(1.5, 0, "us")
    with circuit.if_test((0, True)):
        circuit.delay(2, 0, "ms")
    circuit.append(subcircuit.to_instruction(), [0])
    restored_circuit = deserialize_circuit(*serialize_circuit(circuit))
    assert restored_circuit.decompose() == circuit.decompose()
    _, delay_units = serialize_circuit(restored_circuit)
    assert delay_units == ["us", "ms", "ns"]
