"""Compilation of a circuit into an executable on selected qubits."""
