"""The mesh domain: mobile devices without a central server, which run tasks locally or offload them to peers."""

from hwctl.domains.mesh.types import Device, Network, Observation, Perceptron, Policy, Table

__all__ = ["Device", "Network", "Observation", "Perceptron", "Policy", "Table"]
