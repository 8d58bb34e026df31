"""The counters of one step of a quantum run, and the metrics derived from them."""

from typing import override

from msgspec import field

from hwctl.core.metrics import MetricSummary, Tally


class QuantumTally(Tally, frozen=True, omit_defaults=True):
    """The task counts, waiting times, qubit usage and fidelities of one or more steps, as sums."""

    tasks: int = 0
    """The number of tasks that arrived."""
    on_time: int = 0
    """The number of tasks that completed by their deadline, or that completed and had none."""
    late: int = 0
    """The number of tasks that completed after their deadline."""
    expired: int = 0
    """The number of pending tasks that could no longer meet their deadline."""
    failed: int = 0
    """The number of tasks that fitted no node or ended with an error."""
    rejected: int = 0
    """The number of tasks that the agent rejected."""
    cancelled: int = 0
    """The number of tasks that their owner cancelled."""
    eligible_priority: float = field(default=0, name="wanted_priority")
    """The total priority of the tasks that arrived, minus that of the cancelled tasks."""
    on_time_priority: float = 0
    """The total priority of the `on_time` tasks."""
    started: int = 0
    """The number of tasks that were assigned to a node."""
    wait_s: float = 0
    """The total time from arrival to start of the `started` tasks."""
    allocated_qubit_s: float = field(default=0, name="held_qubit_s")
    """The qubit-seconds that were allocated to tasks."""
    qubit_s: float = 0
    """The qubit-seconds of all working qubits."""
    predicted_fidelity: float = 0
    """The sum of the predicted fidelities of the completed tasks."""
    measured_fidelity: float = 0
    """The sum of the measured fidelities."""
    measured_count: int = field(default=0, name="measured")
    """The number of tasks with a measured fidelity."""

    @override
    def summary(self) -> MetricSummary:
        predicted_fidelity = _compute_ratio(self.predicted_fidelity, self.on_time + self.late)
        measured_fidelity = _compute_ratio(self.measured_fidelity, self.measured_count)
        return {
            "tasks": self.tasks,
            "success_rate": _compute_ratio(self.on_time, self.tasks - self.cancelled),
            "weighted_success_rate": _compute_ratio(self.on_time_priority, self.eligible_priority),
            "mean_fidelity": predicted_fidelity if measured_fidelity is None else measured_fidelity,
            "predicted_fidelity": predicted_fidelity,
            "measured_fidelity": measured_fidelity,
            "mean_wait_s": _compute_ratio(self.wait_s, self.started),
            "utilisation": _compute_ratio(self.allocated_qubit_s, self.qubit_s) if self.allocated_qubit_s else None,
            "on_time": self.on_time,
            "late": self.late,
            "expired": self.expired,
            "failed": self.failed,
            "rejected": self.rejected,
            "cancelled": self.cancelled,
        }


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator > 1e-12 else None
