"""The quantum domain: a fleet of quantum processors whose qubits are shared among tasks."""

from hwctl.domains.quantum.types import Assign, Decision, Fleet, Node, Observation, Offer, Reject, Wait

__all__ = ["Assign", "Decision", "Fleet", "Node", "Observation", "Offer", "Reject", "Wait"]
