"""The data types of the mesh domain: the system, the agent's observation, and the policy that is its action."""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from hwctl.core.options import Options, PositiveSeconds
from hwctl.domains.tasks.types import ArrivalRate, NodeId, WorkerCount

MAX_HOPS = 3
"""The largest value of `max_hops`."""
MAX_OFFLOAD_ATTEMPTS = 3
"""The number of failed attempts to offload a task, after which it runs locally."""
Hertz = Annotated[float, Meta(ge=1e3, le=1e15, description="hertz, at least 1,000")]
Metres = Annotated[float, Meta(ge=0, le=1e7, description="metres, zero or more")]
NonNegative = Annotated[float, Meta(ge=0, le=1e15, description="a number, zero or more")]
Decibels = Annotated[float, Meta(ge=-300, le=300, description="decibels, from -300 to 300")]
PerceptronWidth = Annotated[int, Meta(ge=1, le=256, description="a whole number from 1 to 256")]
Weight = Annotated[float, Meta(ge=-1e9, le=1e9, description="a finite number")]


class DeviceRow(Options, frozen=True, omit_defaults=True):
    """A device as a rig declares it in `system.devices`. Only `id` is required."""

    id: NodeId
    """The device's unique name."""
    cpu_hz: Hertz | None = None
    """The clock frequency of each worker. With the default, None, it is sampled when the rig is loaded."""
    workers: WorkerCount = 1
    """The number of tasks that the device can run concurrently. The default is 1."""
    x_m: Metres | None = None
    """The initial x coordinate in metres. With the default, None, it is sampled for each run."""
    y_m: Metres | None = None
    """The initial y coordinate in metres. With the default, None, it is sampled for each run."""
    arrival_rate: ArrivalRate | None = None
    """The mean number of tasks that the device creates per second.

    With the default, None, it is derived from the device's capacity and the loads in the rig's `[workload]` table.
    """


class Device(DeviceRow, frozen=True):
    """One device of a mesh. Unlike a `DeviceRow`, it always has a clock frequency."""

    cpu_hz: Hertz
    """The clock frequency of each worker, in hertz."""


class ProtocolParameters(Options, frozen=True, kw_only=True):
    """The parameters that every device uses for gossip, admission and energy estimates."""

    slot_s: Annotated[float, Meta(ge=0.01, le=3600, description="seconds, from 0.01 to 3,600")] = 0.1
    """The interval between rounds of gossip, in seconds. The default is 0.1."""
    max_hops: Annotated[int, Meta(ge=1, le=MAX_HOPS, description=f"a whole number from 1 to {MAX_HOPS}")] = 2
    """The maximum number of links that a task or a gossip record crosses, from 1 to 3. The default is 2."""
    max_wait_s: PositiveSeconds = 30.0
    """The longest wait that a queue or link admits, and the latency charged for a failed task. The default is 30."""
    capacitance_f: NonNegative = 5e-30
    """The effective switched capacitance: a cycle costs `capacitance_f * cpu_hz**2` joules. The default is 5e-30."""
    radio_w: NonNegative = 0.55
    """The power that a device consumes while it transmits, in watts. The default is 0.55."""


class MeshParameters(ProtocolParameters, frozen=True, kw_only=True):
    """A mesh's settings other than its device list: the protocol, mobility, radio model and control period."""

    side_m: Annotated[float, Meta(gt=0, le=1e7, description="metres, above zero")] = 250.0
    """The side of the square in which devices move, in metres. The default is 250."""
    speed_m_per_s: tuple[NonNegative, NonNegative] = (0.5, 1.5)
    """The minimum and maximum speed of a device, in metres per second. The default is (0.5, 1.5)."""
    range_m: Metres = 80.0
    """The maximum length of a link, in metres. The default is 80."""
    bandwidth_hz: Hertz = 10e6
    """The bandwidth of a link, in hertz. The default is 10e6."""
    power_dbm: Decibels = 10.0
    """The transmit power, in dBm. The default is 10."""
    noise_dbm: Decibels = -102.0
    """The noise power over the entire bandwidth, in dBm. The default is -102."""
    loss_db: Decibels = 40.0
    """The path loss at a distance of one metre, in decibels. The default is 40."""
    loss_exponent: Annotated[float, Meta(ge=0, le=10, description="a number from 0 to 10")] = 3.0
    """The exponent of the log-distance path loss model. The default is 3."""
    period_s: Annotated[float, Meta(ge=0.01, le=1e6, description="seconds, at least 0.01")] = 2.0
    """The duration of one step, in seconds. The default is 2."""
    deadline_s: PositiveSeconds = 0.5
    """The latency above which a task counts in `late_fraction`, in seconds. The default is 0.5."""


class Network(MeshParameters, frozen=True):
    """A mesh's devices and parameters. A mesh agent receives this as `system`."""

    checkpoint_name: ClassVar[str] = "Network"
    """The name that identifies this type of system in checkpoint files."""
    devices: list[Device]
    """The devices, in the order that the lists in observations and metrics follow."""

    @property
    def ids(self) -> list[str]:
        """The ids of the devices, in the order of `devices`."""
        return [device.id for device in self.devices]


class Perceptron(Options, frozen=True):
    """A multilayer perceptron that scores how suitable a device is for a task. Its inputs are `SCALED_FEATURES`.

    It has two hidden ReLU layers and a linear output without a bias.
    """

    width: PerceptronWidth
    """The number of units in each hidden layer, from 1 to 256."""
    weights: bytes
    """The parameters, as little-endian 32-bit floats in rows of `width` values.

    Each hidden layer has a row for each of its inputs and then a row of biases. The last row holds the output weights.
    """


class Table(Options, frozen=True):
    """A lookup table that scores how suitable a device is for a task.

    Each feature named in `cuts` is divided into bins. Each combination of bins is a cell, with a score in `values`.
    """

    cuts: dict[str, list[Weight]]
    """The bin boundaries of each scaled feature, by name. A feature's bin is the number of its boundaries exceeded."""
    values: Annotated[list[Weight], Meta(max_length=100_000)]
    """The score of each cell, for at most 100,000 cells. The bin of the last feature varies fastest."""


class Policy(Options, frozen=True, omit_defaults=True):
    """The action of a mesh agent: the scoring function by which every device chooses where to run each task.

    A candidate device's score is the sum of the terms from `weights`, `perceptron`, `table` and `noise`. The candidate
    with the highest score gets the task.
    """

    name: Annotated[str, Meta(max_length=200)]
    """A label of at most 200 characters, which observations and status reports show."""
    weights: dict[str, Weight] = {}
    """The linear coefficient of each feature, by name. The default is empty."""
    perceptron: Perceptron | None = None
    """A neural network whose output is added to the score. The default is None."""
    table: Table | None = None
    """A lookup table whose value is added to the score. The default is None."""
    noise: NonNegative = 0.0
    """The scale of additive Gumbel noise, which samples from the softmax at this temperature. The default is 0."""
    max_hops: Annotated[int, Meta(ge=0, le=MAX_HOPS)] = MAX_HOPS
    """The maximum distance of a candidate in hops, from 0 (only the device itself) to the default, 3."""
    sample: Annotated[int, Meta(ge=0, le=1000)] = 0
    """The number of candidates to sample without replacement, up to 1,000. With the default, 0, all are scored."""


class Observation(Struct, frozen=True):
    """The devices' state at the end of a period. Each list follows the order of `Network.devices`."""

    up: list[bool]
    """Whether each device is in the mesh and reporting."""
    queue: list[int]
    """The number of tasks that are waiting for a worker at each device."""
    latency_s: list[float | None]
    """The mean latency in seconds of each device's own tasks that finished in the period, or None if none did."""
    policy: str
    """The name of the active policy."""


EARLIEST_FINISH = Policy("earliest-finish", {"finish_s": -1.0})
"""The default policy, which a device follows until another is installed."""
