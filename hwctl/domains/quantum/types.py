"""The quantum domain's data types: the fleet, the agent's observation and its decisions."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from hwctl.core.options import Fraction, Options, PositiveSeconds, Seconds

MAX_NODES = 500
MAX_QUBITS = 2000
DEAD_ERROR_RATE = 0.5
"""The error rate at or above which a qubit or coupler is dead, and is never used."""
CALIBRATION_EVENT = "calibration"
"""The type of the event that records a device's own calibration data."""
CALIBRATED_FIELDS = (
    "qubits",
    "coupling",
    "gate_error",
    "single_gate_error",
    "readout_error",
    "coherence_s",
    "frequency_hz",
    "gate_s",
)
"""The fields of `Node` that a calibration event contains."""
FINAL_ENDED_TASKS_EVENT = "last endings"
"""The type of the event that lists the tasks which ended after the agent's last decision."""
OUTAGE_EVENT = "outage"
"""The type of the event that records the start of a node's error or maintenance period."""

NodeId = Annotated[str, Meta(min_length=1, max_length=200, description="a name")]
QubitCount = Annotated[int, Meta(ge=1, le=MAX_QUBITS, description=f"a number of qubits, from 1 to {MAX_QUBITS}")]
PositiveNumber = Annotated[float, Meta(gt=0, le=1e12, description="a number above zero")]
Topology = Literal["line", "ring", "star", "grid", "full"]
NodeState = Literal["idle", "busy", "error", "maintenance"]


class Node(Options, frozen=True):
    """One quantum processor.

    The three `*_error` fields, `coherence_s` and `frequency_hz` each accept a list or a single number. A list has one
    value for each qubit, or for each coupler in `gate_error`. When a rig is loaded, a single number is expanded to a
    list of uniform samples within 30% of that number (3% for `frequency_hz`).
    """

    id: NodeId
    """The node's name, unique in the fleet."""
    qubits: QubitCount = 5
    """The number of qubits."""
    coupling: Topology | list[tuple[int, int]] = "line"
    """The couplers, as a named topology or as pairs of qubit indices."""
    gate_error: Fraction | list[Fraction] = 0.01
    """The two-qubit gate error rate of each coupler."""
    single_gate_error: Fraction | list[Fraction] = 3e-4
    """The single-qubit gate error rate of each qubit."""
    readout_error: Fraction | list[Fraction] = 0.02
    """The measurement error rate of each qubit."""
    coherence_s: PositiveSeconds | list[PositiveSeconds] = 100e-6
    """The coherence time of each qubit, in seconds."""
    frequency_hz: PositiveNumber | list[PositiveNumber] = 5e9
    """The frequency of each qubit, in hertz. It is recorded, but does not affect scheduling."""
    gate_s: Seconds = 400e-9
    """The duration of a two-qubit gate, in seconds."""
    speed: Annotated[float, Meta(ge=1e-6, le=1e6, description="a factor above zero")] = 1.0
    """The relative speed: a task runs for `work_s / speed` seconds."""
    noise: Annotated[float, Meta(ge=0, le=1e3, description="a factor, zero or more")] = 1.0
    """The factor by which the simulator multiplies the node's error costs when it predicts a fidelity."""
    error_every_s: PositiveSeconds | None = None
    """The mean time between node errors, in seconds, or None for no errors."""
    repair_s: PositiveSeconds = 10.0
    """The duration of a node error, in seconds."""
    maintenance_every_s: PositiveSeconds | None = None
    """The interval between the starts of maintenance periods, in seconds, or None for no maintenance."""
    maintenance_s: PositiveSeconds = 10.0
    """The duration of a maintenance period, in seconds."""


class Fleet(Struct, frozen=True):
    """The quantum processors of a rig, the links between them and the scheduler's parameters."""

    checkpoint_name: ClassVar[str] = "Fleet"
    """The name that identifies this system type in checkpoint files."""
    nodes: list[Node]
    """The processors, each with explicit couplers and a list for each property of its qubits and couplers."""
    links: list[tuple[str, str]]
    """The undirected links, as pairs of node ids."""
    hop_s: float
    """The time that each link between a task's origin and its node adds to the task's duration, in seconds."""
    window: int
    """The maximum number of pending tasks in an observation."""
    packing: float
    """The weight of the fragmentation penalty in region selection. At 0, a region is selected for fidelity alone."""
    reward: dict[str, float]
    """The weight of each reward term, by name."""


class Fault(Options, frozen=True):
    """A scheduled outage of one node: one `[[faults]]` table of a rig."""

    at_s: Seconds
    """The start time, in seconds."""
    node: NodeId
    """The id of the node."""
    state: Literal["error", "maintenance"] = "error"
    """The node's state during the outage. An error fails its running tasks; maintenance lets them finish."""
    for_s: PositiveSeconds | None = None
    """The duration in seconds, or None for a permanent outage."""


class NodeView(Struct, frozen=True):
    """The state of one node in an observation."""

    id: str
    """The node's name."""
    state: NodeState
    """The node's state. Only an idle or busy node accepts tasks."""
    qubits: int
    """The number of working qubits."""
    capacity: int
    """The size of the largest connected set of working qubits."""
    free: int
    """The number of working qubits that are not allocated to a task."""
    largest_free: int
    """The size of the largest connected set of free qubits."""
    running: int
    """The number of running tasks."""
    queue: int
    """The number of other users' jobs in a real device's queue."""
    speed: float
    """The relative speed: a task runs for `work_s / speed` seconds."""
    gate_error: float
    """The median two-qubit gate error rate of the working couplers."""
    left_qubit_s: float
    """The sum, over the running tasks, of the predicted remaining seconds times the allocated qubits."""
    longest_left_s: float
    """The longest predicted remaining time of a running task, in seconds, or 0 if there is none."""
    soonest_left_s: float
    """The shortest predicted remaining time of a running task, in seconds, or 0 if there is none."""


class TaskView(Struct, frozen=True):
    """One pending task in an observation."""

    id: int
    """The task's index in order of arrival."""
    width: int
    """The number of connected qubits that the task needs."""
    gates: int
    """The number of gates."""
    priority: float
    """The task's weight in `weighted_success_rate` and in the reward."""
    arrival_s: float
    """The arrival time, in seconds from the start of the run."""
    deadline_s: float | None
    """The deadline, in seconds from the start of the run. A task without one cannot be rejected."""
    work_s: float
    """The duration on a node of speed 1, in seconds."""
    coupling: float
    """The fraction of two-qubit gates that act on an arbitrary pair of qubits instead of neighbours in a chain."""
    exclusive: bool
    """Whether the task needs an entire node."""
    max_gate_error: float
    """The highest median gate error rate that the task accepts in a node."""
    origin: str
    """The id of the node at which the task was submitted."""
    best_fidelity: float
    """The highest predicted fidelity that the task could have if the fleet were idle."""


class Offer(Struct, frozen=True):
    """A legal assignment of a task to a node, with the qubits that it would use and its predicted results."""

    task: int
    """The id of the task."""
    node: str
    """The id of the node."""
    qubits: tuple[int, ...]
    """The indices, within the node, of the qubits on which the task would run."""
    held: int
    """The number of qubits that would be allocated: all working qubits of the node, if the task is exclusive."""
    hops: int
    """The number of links between the task's origin and the node."""
    duration_s: float
    """The predicted duration in seconds, including the time for the links."""
    fidelity: float
    """The predicted fidelity, from 0 to 1."""
    swaps: float
    """The predicted number of SWAP gates that routing adds."""


class EndedTask(Struct, frozen=True, array_like=True):
    """The result of a task that was assigned to a node and has ended."""

    task: int
    """The id of the task."""
    at_s: float
    """The end time, in seconds from the start of the run."""
    completed: bool
    """Whether the task ran to completion, on time or late."""
    measured_fidelity: float | None
    """The fidelity measured from the task's shots, or None if there is no measurement."""


class Observation(Struct, frozen=True):
    """The state of the fleet and its queue when the agent has a decision to make."""

    time_s: float
    """The current time, in seconds from the start of the run."""
    nodes: list[NodeView]
    """The state of each node, in the order of `Fleet.nodes`."""
    tasks: list[TaskView]
    """The oldest pending tasks, at most `Fleet.window` of them."""
    offers: list[Offer]
    """The legal assignments, ordered by task and then by node. There is at least one until the run ends."""
    can_wait: bool
    """Whether `Wait` is legal, which requires a running task or a future event."""
    pending: int
    """The number of pending tasks, including those outside the window."""
    arrival_rate: float
    """The arrivals per second, as an exponential moving average with the time constant `typical_work_s`."""
    typical_priority: float
    """The workload's mean priority, by which an agent can normalise priorities."""
    typical_work_s: float
    """A typical `work_s` of the workload, close to the median, by which an agent can normalise times."""
    ended: list[EndedTask] = []
    """The assigned tasks that have ended since the previous observation."""


class Assign(Struct, frozen=True, tag="assign", tag_field="kind"):
    """The decision to start a task on a node. `Observation.offers` must contain an offer for that task and node."""

    task: int
    """The id of the task."""
    node: str
    """The id of the node."""


class Reject(Struct, frozen=True, tag="reject", tag_field="kind"):
    """The decision to fail a pending task without running it. The task must have a deadline."""

    task: int
    """The id of the task."""


class Wait(Struct, frozen=True, tag="wait", tag_field="kind"):
    """The decision to wait until a task arrives or ends, or a node changes state."""


Decision = Assign | Reject | Wait
"""The action type of the quantum domain."""
