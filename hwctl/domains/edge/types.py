"""The data types of the edge domain: the cluster, an agent's observation, and its routing plan."""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from hwctl.core.errors import InputError
from hwctl.core.options import Options, PositiveSeconds, Seconds
from hwctl.domains.tasks.types import ArrivalRate, NodeId, ServiceScv, WorkerCount

ServiceRate = Annotated[float, Meta(ge=1e-6, le=1e9, description="tasks per second, above zero")]


class Site(Options, frozen=True, omit_defaults=True):
    """A node as a rig lists it in `system.nodes`. Unlike a `Node`, it may omit `service_rate` and `arrival_rate`."""

    id: NodeId
    """The node's unique name."""
    service_rate: ServiceRate | None = None
    """The tasks per second that one worker completes, or None if the row omits it."""
    arrival_rate: ArrivalRate | None = None
    """The tasks per second that arrive at the node, or None if the row omits it."""
    workers: WorkerCount = 1
    """The number of tasks that the node can run concurrently."""
    latitude: Annotated[float, Meta(ge=-90, le=90, description="degrees from -90 to 90")] | None = None
    """The node's latitude in degrees. Coordinates are used to derive links and to draw the map."""
    longitude: Annotated[float, Meta(ge=-180, le=180, description="degrees from -180 to 180")] | None = None
    """The node's longitude in degrees."""


class Node(Site, frozen=True):
    """A node of an edge cluster: a task queue with one or more workers.

    Args:
        id: The node's unique name.
        service_rate: The tasks per second that one worker completes.
        arrival_rate: The tasks per second that arrive at the node from clients.
        workers: The number of tasks that the node can run concurrently. Defaults to 1.
        latitude: The node's latitude in degrees. Defaults to None.
        longitude: The node's longitude in degrees. Defaults to None.
        guessed: Whether the rig gave no service rate, so that `service_rate` is a placeholder. Defaults to False.
    """

    service_rate: ServiceRate
    """The tasks per second that one worker completes."""
    arrival_rate: ArrivalRate
    """The tasks per second that arrive at the node from clients."""
    guessed: bool = False
    """Whether the rig gave no service rate, so that `service_rate` is a placeholder until it is measured."""


class Link(Options, frozen=True):
    """A bidirectional link over which two nodes can forward tasks to each other.

    Args:
        a: The id of the node at one end of the link.
        b: The id of the node at the other end.
        delay_s: The round-trip delay, in seconds, that the link adds to the latency of a forwarded task.
    """

    a: NodeId
    """The id of one node."""
    b: NodeId
    """The id of the other node."""
    delay_s: Seconds
    """The round-trip delay, in seconds, that the link adds to the latency of a forwarded task."""


class ClusterSettings(Options, frozen=True, kw_only=True):
    """The cluster-wide settings: the control period, the limits on utilisation and waiting, and service variability."""

    period_s: Annotated[float, Meta(ge=0.01, le=1e6, description="seconds, at least 0.01")] = 2.0
    """The control period in seconds: the time between two decisions of the agent."""
    max_utilisation: Annotated[float, Meta(ge=0.01, le=1, description="a fraction from 0.01 to 1")] = 0.9
    """The utilisation cap, under which plans keep every node if that is feasible."""
    max_wait_s: PositiveSeconds = 30.0
    """The waiting time in seconds above which a node rejects a task. It is also the latency of a failed task."""
    service_scv: ServiceScv = 1.0
    """The squared coefficient of variation of service times: 0 is constant, and 1 is exponential."""


class Cluster(ClusterSettings, frozen=True):
    """An edge cluster: its nodes, its links and its settings. An edge agent receives it as `system`.

    Args:
        nodes: The nodes, in the order of every per-node list of an `Observation`.
        links: The links over which nodes can forward tasks, in the order of `Observation.delay_s`.
        period_s: The time between two decisions of the agent, in seconds. Defaults to 2.
        max_utilisation: The highest fraction of time for which a plan should keep a node's workers busy, from 0.01 to
            1. Defaults to 0.9.
        max_wait_s: The waiting time in seconds above which a node rejects a task. Defaults to 30.
        service_scv: The squared coefficient of variation of service times. Defaults to 1, which is exponential.
    """

    checkpoint_name: ClassVar[str] = "Cluster"
    """The name that identifies this type of system in checkpoint files."""
    nodes: list[Node]
    """The nodes, in the order of every per-node list of an `Observation`."""
    links: list[Link]
    """The links, in the order of `Observation.delay_s`."""

    @property
    def ids(self) -> list[str]:
        """The id of each node, in the order of `nodes`."""
        return [node.id for node in self.nodes]

    def check_rates(self, purpose: str) -> None:
        """Check that the rig gave a service rate for every node.

        Args:
            purpose: The operation that needs the rates, such as "a simulation", for the error message.

        Raises:
            InputError: The `service_rate` of a node is a placeholder.
        """
        for node in self.nodes:
            if node.guessed:
                raise InputError(
                    f'the node "{node.id}" has no service_rate, which {purpose} needs; '
                    "set the rates in system.nodes, or record a run with --backend zmq and pass it to `hwctl calibrate`"
                )


class Plan(Struct, frozen=True):
    """The action of an edge agent: the fractions of each node's arrivals to forward or to shed.

    Tasks that are neither forwarded nor shed run locally. A forwarded task is never forwarded again.

    Args:
        shares: `shares[node][neighbour]` is the fraction of the tasks arriving at `node` that go to `neighbour`. Both
            keys are node ids. By default, no task is forwarded.
        shed: `shed[node]` is the fraction of the tasks arriving at `node` that are rejected. By default, no task is
            shed.
        kinds: `kinds[handler]` has the format of `shares`. Tasks of that handler follow it instead of `shares` and
            `shed`. Empty by default.
    """

    shares: dict[str, dict[str, float]] = {}
    """The fractions to forward: `shares[node][neighbour]` of the tasks that arrive at `node` go to `neighbour`."""
    shed: dict[str, float] = {}
    """The fraction of its arriving tasks that each node rejects, by node id."""
    kinds: dict[str, dict[str, dict[str, float]]] = {}
    """The shares that a handler's tasks follow instead of `shares` and `shed`. The simulator has no handlers."""


class Kind(Struct, frozen=True):
    """The estimated arrival and service rates of one type of task. Tasks have the same type if they share a handler.

    Each list is in the order of the cluster's nodes.

    Args:
        arrival_rate: The arrival rates, in tasks per second.
        arrival_error: The standard errors of `arrival_rate`.
        service_rate: The service rates of one worker, in tasks per second, or None for a node without the handler.
        service_error: The standard errors of `service_rate`.
    """

    arrival_rate: list[float]
    """The estimated arrival rate at each node, in tasks per second."""
    arrival_error: list[float]
    """The standard error of each `arrival_rate`."""
    service_rate: list[float | None]
    """The estimated service rate of one worker, in tasks per second, or None for a node without the handler.

    A node that has not run the handler yet has the rate of the fastest node, with an equally large standard error.
    """
    service_error: list[float]
    """The standard error of each `service_rate`."""


class Observation(Struct, frozen=True):
    """The measurements and estimates that an edge agent receives after each control period.

    Each list except `delay_s` is in the order of the cluster's nodes.

    Args:
        up: Whether each node is running.
        arrival_rate: The estimated arrival rates, in tasks per second.
        arrival_error: The standard errors of `arrival_rate`.
        service_rate: The estimated service rates of one worker, in tasks per second.
        service_error: The standard errors of `service_rate`.
        service_scv: The estimated squared coefficients of variation of service times.
        queue: The number of tasks that are waiting for a worker at each node.
        latency_s: The mean latency, in seconds, of the tasks that arrived at each node and finished in this period. An
            element is None if there is no such task.
        plan: The routing plan that the nodes currently follow.
        kinds: The estimated rates of each type of task, by handler name. Empty by default.
        delay_s: The measured delay of each link in seconds, in the order of `Cluster.links`. Empty by default.
    """

    up: list[bool]
    """Whether each node is running and reporting."""
    arrival_rate: list[float]
    """The estimated arrival rate at each node, in tasks per second."""
    arrival_error: list[float]
    """The standard error of each `arrival_rate`."""
    service_rate: list[float]
    """The estimated service rate of one worker of each node, in tasks per second."""
    service_error: list[float]
    """The standard error of each `service_rate`."""
    service_scv: list[float]
    """The estimated squared coefficient of variation of each node's service times."""
    queue: list[int]
    """The number of tasks that are waiting for a worker at each node."""
    latency_s: list[float | None]
    """The mean latency in seconds of the tasks that arrived at each node and finished in this period, or None."""
    plan: Plan
    """The active plan."""
    kinds: dict[str, Kind] = {}
    """The estimates for each handler, by name. It is empty unless live nodes run user-defined handlers."""
    delay_s: list[float] = []
    """The measured delay of each link in seconds, if the rig has addresses. A link that is down has `max_wait_s`."""
