"""The functions and primitives that run circuits. They need the `quantum` extra."""

from hwctl.core import registry

# If Qiskit is not installed, this raises an error that names the extra to install.
registry.load_plugin("backend", "qiskit", "quantum")
