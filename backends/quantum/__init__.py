"""The backends of the quantum domain: a simulator, and real or simulated Qiskit devices."""
