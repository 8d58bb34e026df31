"""The abstract edge backend: the plan handling, rate estimation and reward that the simulator and daemons share."""

from abc import abstractmethod
from typing import Any, override

from msgspec.structs import replace

from hwctl.core.config.rig import Rig
from hwctl.core.jit.arrays import FloatArray
from hwctl.core.seeds import Seeds
from hwctl.core.workload import Workload
from hwctl.domains.edge.queueing.estimation import RateEstimator
from hwctl.domains.edge.queueing.route_table import RouteTable, remove_nodes
from hwctl.domains.edge.types import Cluster, Observation, Plan
from hwctl.domains.edge.workloads import GeneratedClusterWorkload
from hwctl.domains.tasks.backend import TaskBackend
from hwctl.domains.tasks.metrics import TaskTally


class EdgeCluster(TaskBackend[Observation, Plan]):
    """The base class of edge backends, whose nodes forward tasks to their neighbours as the agent's `Plan` specifies.

    One step is one control period. The reward is the negative of the highest mean latency of any node, in seconds.

    A subclass implements `_open`, `_install`, `_run_until`, `_switch`, `_read` and `_finish`.

    Args:
        rig: The rig, whose `system` is a `Cluster`.
        options: An instance of the subclass's `Options`.
        workload: The tasks to offer. Defaults to None, which generates them from the rig's `[workload]` table.

    Raises:
        InputError: `workload` is not a `TaskWorkload`, or tasks must be generated and a node has no `service_rate`.
    """

    def __init__(self, rig: Rig, options: Any, workload: Workload | None = None) -> None:
        self.cluster: Cluster = rig.system
        """The rig's cluster."""
        self.layout = RouteTable(self.cluster)
        """The cluster's route table. `layout.routes` gives the order of the shares that `_install` receives."""
        super().__init__(rig, options, workload)

    @property
    @override
    def last_scheduled_change_s(self) -> float:
        """The time in seconds of the rig's last scheduled crash, restart or change in `workload.trace`."""
        last_fault_s = super().last_scheduled_change_s
        trace = self.rig.workload.trace
        return max(last_fault_s, trace[-1].time_s) if trace else last_fault_s

    @override
    def make_safe(self) -> None:
        """Make the active plan safe to leave without an agent: stop forwarding to down nodes, and stop shedding load.

        Without an agent to change the plan, the nodes would otherwise reject tasks indefinitely.
        """
        self._apply(replace(self._plan, shed={}))

    @override
    def _create_generated_workload(self) -> GeneratedClusterWorkload:
        self.cluster.check_rates("simulated or generated load")
        return GeneratedClusterWorkload(self.rig.workload, self.cluster)

    @override
    def _start(self, seeds: Seeds) -> Observation:
        self._rate_estimator = RateEstimator(self.cluster)
        self._plan = Plan()
        self._route_shares = self.layout.encode_plan(self._plan)
        return super()._start(seeds)

    @override
    def _apply(self, action: Plan | None) -> Plan:
        if action is not None:
            # Both parts are validated before any state changes.
            route_shares = self.layout.encode_plan(action)
            handler_shares = self.layout.validate_handler_shares(action)
            self._route_shares = route_shares
            self._plan = replace(self.layout.decode_plan(route_shares), kinds=handler_shares)
            self._remove_lost_nodes_from_plan()
        self._install(self._route_shares)
        return self._plan

    @override
    def _drain(self) -> TaskTally:
        self._finish()
        tally, _ = self.meter.collect_tally()
        return tally

    @override
    def _observe_period(self) -> tuple[Observation, float, TaskTally]:
        is_up = self._read()
        self._update_lost_nodes(is_up)
        self._remove_lost_nodes_from_plan()
        estimates: dict[str, Any] = self._rate_estimator.update(self.meter.nodes) | self._get_live_estimates()
        tally, queue_lengths = self.meter.collect_tally()
        latencies_s = tally.compute_node_latencies_s()
        reward = -max((latency_s for latency_s in latencies_s if latency_s is not None), default=0.0)
        observation = Observation(is_up, **estimates, queue=queue_lengths, latency_s=latencies_s, plan=self._plan)
        return observation, reward, tally

    def _get_live_estimates(self) -> dict[str, Any]:
        """Return the keyword arguments `kinds` and `delay_s` for `Observation`, if the backend measures those fields.

        The default implementation returns an empty dictionary, because only live nodes provide these measurements.
        """
        return {}

    def _remove_lost_nodes_from_plan(self) -> None:
        if self._lost_node_ids:
            self._plan = remove_nodes(self._plan, self._lost_node_ids)
            self._route_shares = self.layout.encode_plan(self._plan)

    @abstractmethod
    def _install(self, share: FloatArray) -> None:
        """Make the nodes route their arriving tasks according to `share`.

        Args:
            share: For each route of `layout.routes`, the fraction of its source node's arrivals that take it. If a
                node's fractions sum to less than 1, the node sheds the remainder.
        """
