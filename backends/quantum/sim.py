"""The simulated quantum backend, in which every task has exactly its predicted duration and fidelity."""

from hwctl.domains.quantum.backend import QuantumBackend


class SimQuantumBackend(QuantumBackend):
    """The quantum domain's `sim` backend, which runs no circuits.

    Each task has exactly the duration and fidelity that are predicted from the rig's description of its node.
    """
