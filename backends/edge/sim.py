"""The `sim` backend of the edge domain."""

import math
from typing import override

import numpy as np

from hwctl.backends.edge import events
from hwctl.core.jit.arrays import FloatArray, RecordArray
from hwctl.domains.edge.backend import EdgeCluster
from hwctl.domains.tasks import event_queue
from hwctl.domains.tasks.workloads import ARRIVAL, Outcomes

_VOLATILE_COUNTERS = ("arrivals", "served", "busy_s", "busy_squares", "forwarded")
"""The counters that a real node keeps in memory, and so loses if it crashes before it reports."""


class SimCluster(EdgeCluster):
    """The edge domain's `sim` backend: a discrete-event simulation of every task in the cluster.

    A subclass can override `_install` to change how plans take effect.

    Args:
        rig: An edge rig.
        options: An instance of the class's `Options`, which has no fields unless a subclass adds them.
        workload: The tasks to simulate. The default, None, generates them from the rig's `[workload]` table.

    Raises:
        InputError: If `workload` is not a `TaskWorkload`, or if a node has no service rate. When `workload` is given,
            the rates are checked by `reset` instead.
    """

    @override
    def _open(self, seed: int) -> None:
        self.cluster.check_rates("a simulation")
        node_count = len(self.cluster.nodes)
        routes = self.layout.routes
        self._rng = np.random.default_rng(seed)
        self._routing = events.RoutingArrays(
            route_offsets=routes.first,
            targets=routes.target,
            delays_s=routes.delay_s,
            shares=np.zeros(len(routes.target)),
            up=np.ones(node_count, bool),
        )
        self._nodes = np.zeros(node_count, events.NODE)
        self._nodes["worker_count"] = [node.workers for node in self.cluster.nodes]
        self._nodes["service_rate"] = [node.service_rate for node in self.cluster.nodes]
        self._state_array = np.zeros(1, events.STATE)
        self._state_array["max_wait_s"] = self.cluster.max_wait_s
        self._tasks, self._heap, self._outcomes = event_queue.allocate_arrays(events.TASK)
        self._now_s = 0.0
        self._measurement_starts_s = np.zeros(node_count)

    @override
    def _install(self, share: FloatArray) -> None:
        self._routing.shares[:] = share

    @override
    def _run_until(self, time_s: float) -> None:
        assert self.workload is not None
        arrivals = self.workload.take(time_s)
        self.meter.tasks += len(arrivals)
        self._simulate_arrivals(arrivals, time_s)

    @override
    def _switch(self, node: int, on: bool) -> None:
        self._routing.up[node] = on
        self._measurement_starts_s[node] = self._now_s
        if not on:
            retry_arrivals = np.zeros(len(self._tasks), ARRIVAL)
            retry_count = events.kill_node(self._state_array, self._nodes, self._tasks, retry_arrivals, node)
            self._simulate_arrivals(retry_arrivals[:retry_count], math.nextafter(self._now_s, math.inf))
            for counter_name in _VOLATILE_COUNTERS:
                self.meter.nodes[counter_name][node] = 0

    @override
    def _read(self) -> list[bool]:
        self.meter.nodes["queue"] = self._nodes["queue_length"]
        self.meter.nodes["watched_s"] = (self._now_s - self._measurement_starts_s) * self._routing.up
        self._measurement_starts_s.fill(self._now_s)
        is_node_up: list[bool] = self._routing.up.tolist()
        return is_node_up

    @override
    def _finish(self) -> None:
        self._simulate_arrivals(np.empty(0, ARRIVAL), math.inf)

    def _simulate_arrivals(self, arrivals: RecordArray, until_s: float) -> None:
        self._tasks, self._heap, self._outcomes = event_queue.ensure_capacity(
            self._state_array, self._tasks, self._heap, self._outcomes, len(arrivals)
        )
        outcome_count = events.run_events(
            self._state_array,
            self._routing,
            self._nodes,
            self._tasks,
            self._heap,
            self.meter.nodes,
            self._outcomes,
            arrivals,
            self._rng.random(len(arrivals)),
            float(self._now_s),
            float(until_s),
        )
        self._now_s = until_s
        self._deliver(Outcomes(self._outcomes[:outcome_count]))
