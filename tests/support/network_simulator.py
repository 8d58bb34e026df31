"""A seeded simulation of the protocol's state machines on an unreliable network.

The network drops, delays, duplicates and reorders frames. The entry point is `check_delivery_rules`, which runs one
random schedule of tasks and faults and asserts the delivery guarantees.
"""

import heapq
import logging
import math
import random
from collections import Counter
from functools import partial
from itertools import count
from typing import override

import numpy as np
import zmq

from hwctl.backends.edge.node import SetPlan
from hwctl.backends.net.client.dispatcher import Dispatcher, PendingRequest
from hwctl.backends.net.config import DaemonConfig, PeerConfig
from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.client_connection import CONNECTION_CLOSED, ClientConnection
from hwctl.backends.net.protocol.errors import WorkerDied
from hwctl.backends.net.protocol.server_connections import Sender, ServerConnections
from hwctl.core import registry

HANDLERS_BY_NODE = {"a": ["common"], "b": ["common", "rare"], "c": ["common", "rare"]}
NODES = list(HANDLERS_BY_NODE)
CLIENT = "client"
PEER_CONFIGS = {node: PeerConfig("127.0.0.1:1", zmq.curve_keypair()[0].decode()) for node in NODES}
TIME_STEP_S = 0.1
FAULT_PHASE_S = 4.0
"""The length of the initial phase, in which tasks arrive and faults occur."""
TASK_COUNT = 30
MANY_RETRIES = 100
"""A retry count that no schedule exhausts."""
LARGE_QUEUE_BYTES = 10**6
"""A queue size that no schedule fills."""


class SimulatedChannel:
    """An unreliable transport connection between a `SimulatedConnection` and a `SimulatedDaemon`."""

    def __init__(self, client_end, daemon):
        self.client_end = client_end
        self.daemon = daemon
        self.id = b"%d" % next(client_end.simulation.ids)
        self.last_delivery_s = {"request": 0.0, "reply": 0.0}
        """By direction, the time at which the latest in-order frame arrives."""
        daemon.channels[self.id] = self

    def send_frame(self, frame, direction):
        simulation = self.client_end.simulation
        rng = simulation.rng
        delivery_outcome = "delivered"
        if rng.random() < simulation.frame_error_rate:
            delivery_outcome = rng.choice(["dropped", "duplicated", "reordered"])
        simulation.event_counts[delivery_outcome] += 1
        delay_s = rng.expovariate(1 / simulation.mean_delay_s)
        in_order_delivery_s = max(self.last_delivery_s[direction], simulation.now_s + delay_s)
        self.last_delivery_s[direction] = in_order_delivery_s
        late_delivery_s = in_order_delivery_s + rng.uniform(0, 1)
        if simulation.is_partitioned(self.client_end.owner, self.daemon.name):
            return
        if delivery_outcome in ("delivered", "duplicated"):
            simulation.schedule_call(in_order_delivery_s, self.deliver_frame, frame, direction)
        if delivery_outcome in ("duplicated", "reordered"):
            simulation.schedule_call(late_delivery_s, self.deliver_frame, frame, direction)

    def deliver_frame(self, frame, direction):
        """Append `frame` to the client's inbox if `direction` is "reply", and otherwise to the daemon's inbox.

        A request frame is dropped if the daemon no longer has this channel. A reply frame of None tells the client that
        the channel has closed.
        """
        if direction == "reply":
            self.client_end.inbox.append((self, frame))
        elif self.id in self.daemon.channels:
            owner_id = self.client_end.owner
            role = "client" if owner_id == CLIENT else "peer"
            self.daemon.inbox.append((Sender(self.id, role, owner_id), frame))


class SimulatedConnection(ClientConnection):
    """The client end of a simulated connection to the daemon called `name`.

    `owner` identifies who opened the connection. It is a node id for a peer daemon, and `CLIENT` for the client.
    """

    def __init__(self, simulation, owner, name, listener):
        super().__init__(name, name, listener, simulation.now_s)
        self.simulation = simulation
        self.owner = owner
        self.inbox = []
        self.channel = None
        self.is_connecting = True

    def process_events(self):
        now_s = self.simulation.now_s
        inbox = self.inbox
        self.inbox = []
        for channel, frame in inbox:
            if channel is not self.channel:
                continue
            if frame is None:
                self.mark_lost(CONNECTION_CLOSED, now_s)
            else:
                self.handle_frame(frame, now_s)
        daemon = self.simulation.daemons.get(self.name)
        if self.is_connecting and daemon and not self.simulation.is_partitioned(self.owner, self.name):
            self.channel = SimulatedChannel(self, daemon)
            self.is_connecting = False
            self.on_transport_connected(now_s)
        self.process_timers(now_s)

    @override
    def _send_frame(self, frame):
        if self.channel is None:
            return False
        self.channel.send_frame(frame, "request")
        return True

    @override
    def _connect(self):
        self.is_connecting = True

    @override
    def _disconnect(self):
        if self.channel is not None:  # The daemon may detect the disconnect much later.
            detected_s = self.simulation.now_s + self.simulation.rng.uniform(0, 2)
            self.simulation.schedule_call(detected_s, self.channel.daemon.channels.pop, self.channel.id, None)
        self.channel = None
        self.is_connecting = False


class SimulatedDaemon(ServerConnections):
    """A daemon that runs the real node state machine, with simulated connections and one simulated worker."""

    def __init__(self, simulation, name):
        super().__init__()
        self.simulation = simulation
        self.name = name
        self.channels = {}
        self.inbox = []
        peer_configs = {peer_id: config for peer_id, config in PEER_CONFIGS.items() if peer_id != name}
        config = DaemonConfig(
            domain=simulation.domain,
            id=name,
            handlers=dict.fromkeys(HANDLERS_BY_NODE[name], "x:y"),
            peers=peer_configs,
            max_queue_bytes=simulation.max_queue_bytes,
            options={"system": {"slot_s": 0.3}} if simulation.domain == "mesh" else {},
        )
        self.node = registry.load_plugin("daemon", simulation.domain)(config, simulation.now_s)
        if simulation.domain == "mesh":
            self.node._peer_table._random = np.random.default_rng(simulation.rng.getrandbits(32))
        else:
            self.node.random = simulation.rng
            self.node.handle_command(messages.encode(SetPlan(dict.fromkeys(peer_configs, 0.3), 0, 0)), simulation.now_s)
        self.peer_connections = {
            peer_id: SimulatedConnection(simulation, name, peer_id, self.node) for peer_id in peer_configs
        }
        self.running_job = None
        self.is_worker_ready = False
        self.worker_busy_until_s = simulation.now_s
        self.frozen_until_s = 0.0

    def process_events(self):
        """Run one iteration of the daemon's event loop.

        It handles the finished job, received frames and due timers, starts the next job if the worker is free, and
        sends the pending messages. A daemon that has finished draining then exits, and restarts after 0.5 s.
        """
        node = self.node
        now_s = self.simulation.now_s
        if now_s >= self.worker_busy_until_s:
            self._finish_worker_operation()
        inbox = self.inbox
        self.inbox = []
        for sender, frame in inbox:
            for request in self.handle_frame(sender, frame, now_s):
                node.handle_request(sender, request, now_s)
        for connection in self.peer_connections.values():
            connection.process_events()
        node.process_timers(now_s)
        if self.is_worker_ready and self.running_job is None:
            self._start_next_job()
        node.flush_messages(self, self.peer_connections, now_s)
        if node.state == "draining" and node.is_idle:
            self.simulation.kill_daemon(self.name, downtime_s=0.5)

    def kill_worker(self, downtime_s):
        now_s = self.simulation.now_s
        job = self.running_job
        self.running_job = None
        self.is_worker_ready = False
        self.worker_busy_until_s = now_s + downtime_s
        self.node.on_workers_changed(False, now_s)
        if job is not None:
            failure = messages.make_failure(job.task.id, WorkerDied, "", messages.RetryStatus.POSSIBLY_EXECUTED)
            self.node.on_task_finished(job, failure, None, now_s)

    def _finish_worker_operation(self):
        """Complete the running job, if there is one. Otherwise, mark a newly started worker as ready."""
        now_s = self.simulation.now_s
        job = self.running_job
        if job is not None:
            self.running_job = None
            self.node.on_task_finished(job, messages.Result(job.task.id, job.task.payload), TIME_STEP_S, now_s)
        elif not self.is_worker_ready:
            self.is_worker_ready = True
            self.node.on_workers_changed(True, now_s)

    def _start_next_job(self):
        job = self.node.task_queue.pop_next_job()
        if job is None:
            return
        assert job.task.handler in HANDLERS_BY_NODE[self.name]
        self.running_job = job
        self.worker_busy_until_s = self.simulation.now_s + self.simulation.rng.uniform(0, 0.3)
        self.simulation.execution_counts[job.task.payload] += 1

    @override
    def _send_frame(self, connection_id, frame):
        if connection_id not in self.channels:
            return False
        self.channels[connection_id].send_frame(frame, "reply")
        return True


class NetworkSimulation:
    """Three daemons and one client on a simulated network. `seed` determines all random behaviour."""

    def __init__(self, domain, seed):
        self.domain = domain
        self.rng = random.Random(seed)
        self.now_s = 0.0
        self.ids = count()
        self.event_queue = []
        self.frame_error_rate = self.rng.choice([0, 0.01, 0.05, 0.2])
        self.mean_delay_s = self.rng.choice([0.01, 0.1])
        self.max_queue_bytes = self.rng.choice([1500, LARGE_QUEUE_BYTES, LARGE_QUEUE_BYTES])
        self.partitioned_links = set()
        self.event_counts = Counter()
        # These three are indexed by task name, which is also the payload and the result of the task.
        self.execution_counts = Counter()
        self.responses = {}
        self.retries = {}
        self.daemons = {}
        for node_id in NODES:
            self.start_daemon(node_id)
        self.dispatcher = Dispatcher(NODES, assignment_timeout_s=30.0)
        self.client_connections = {
            node_id: SimulatedConnection(self, CLIENT, node_id, self.dispatcher) for node_id in NODES
        }

    def schedule_call(self, time_s, function, *arguments):
        heapq.heappush(self.event_queue, (time_s, next(self.ids), partial(function, *arguments)))

    def is_partitioned(self, source, target):
        return frozenset((source, target)) in self.partitioned_links

    def start_daemon(self, node):
        self.daemons[node] = SimulatedDaemon(self, node)

    def kill_daemon(self, node, downtime_s):
        """Kill the daemon of `node`, and restart it after `downtime_s`."""
        daemon = self.daemons.pop(node)
        # Clients see their connection close if the process dies, but not if its machine does.
        if self.rng.random() < 0.7:
            for channel in daemon.channels.values():
                self.schedule_call(channel.last_delivery_s["reply"] + TIME_STEP_S, channel.deliver_frame, None, "reply")
        daemon.channels = {}
        for connection in daemon.peer_connections.values():
            connection._disconnect()
        self.schedule_call(self.now_s + downtime_s, self.start_daemon, node)

    def inject_random_fault(self):
        fault_type = self.rng.choice(["kill daemon", "freeze", "partition", "kill worker", "drain"])
        node_id = self.rng.choice(NODES)
        duration_s = self.rng.uniform(0.1, 4)
        self.event_counts[fault_type] += 1
        if fault_type == "partition":
            cut_links = {
                frozenset((node_id, other_end_name)) for other_end_name in (CLIENT, *NODES) if self.rng.random() < 0.7
            }
            self.partitioned_links |= cut_links
            self.schedule_call(self.now_s + duration_s, self.partitioned_links.difference_update, cut_links)
            return
        daemon = self.daemons.get(node_id)
        if daemon is None:
            return
        if fault_type == "kill daemon":
            self.kill_daemon(node_id, duration_s)
        elif fault_type == "freeze":
            daemon.frozen_until_s = self.now_s + duration_s
        elif fault_type == "kill worker":
            daemon.kill_worker(duration_s)
        else:
            daemon.node.start_drain(self.now_s)

    def submit_task(self, task_name, node, handler, retries, abort_mode=None):
        """Submit a task to `node`, with `task_name` as its payload.

        If `abort_mode` is "timeout" or "cancel", the task times out or is cancelled at a random time within 1 s.
        """
        deadline_s = self.now_s + self.rng.uniform(0, 1) if abort_mode == "timeout" else math.inf
        request = PendingRequest(task_name, node, handler, task_name, retries, deadline_s)
        self.responses[task_name] = []
        # Retries do not guarantee a result for an aborted task, so that check is skipped. At-most-once still applies.
        self.retries[task_name] = None if abort_mode and retries else retries
        assert self.dispatcher.windows[node].try_acquire(len(task_name))
        self.dispatcher.submit_request(request, self.now_s)
        if abort_mode == "cancel":
            self.schedule_call(self.now_s + self.rng.uniform(0, 1), self.dispatcher.cancel_request, request)

    def run_until(self, condition):
        while not condition():
            self.now_s += TIME_STEP_S
            assert self.now_s < 120, "the condition was still false after 120 simulated seconds"
            self._run_due_events()
            running_daemons = [daemon for daemon in self.daemons.values() if daemon.frozen_until_s <= self.now_s]
            for daemon in running_daemons:
                daemon.process_events()
            self._process_client_events()

    def is_quiescent(self):
        """Return whether no task is pending anywhere, and the client and all peers see every node as ready."""
        nodes = [daemon.node for daemon in self.daemons.values()]
        observed_states = [pong.state for pong in self.dispatcher.heartbeats.values()]
        observed_states += [peer.state for node in nodes for peer in node.peers.values()]
        are_windows_empty = not any(window.task_count for window in self.dispatcher.windows.values())
        return (
            are_windows_empty and all(node.is_idle for node in nodes) and observed_states == ["ready"] * len(NODES) ** 2
        )

    def _run_due_events(self):
        while self.event_queue:
            time_s, _, callback = self.event_queue[0]
            if time_s > self.now_s:
                return
            heapq.heappop(self.event_queue)
            callback()

    def _process_client_events(self):
        for connection in self.client_connections.values():
            connection.process_events()
        self.dispatcher.process_timers(self.now_s)
        while self.dispatcher.requests:
            node_id, requests = self.dispatcher.requests.popitem()
            self.client_connections[node_id].send_requests(requests, self.now_s)
        while self.dispatcher.completed:
            task_name, response = self.dispatcher.completed.pop()
            self.responses[task_name].append(response)


def run_random_schedule(domain, seed):
    """Simulate random tasks and faults until no task is pending and all nodes are ready. Return the simulation."""
    simulation = NetworkSimulation(domain, seed)
    rng = simulation.rng
    for task_index in range(TASK_COUNT):
        node_id = rng.choice(NODES)
        handler_name = rng.choice(["common", "rare"])
        max_retries = rng.choice([0, 0, 1, MANY_RETRIES])
        abort_mode = rng.choice([None] * 6 + ["timeout", "cancel"])
        arrival_s = rng.uniform(0, FAULT_PHASE_S)
        simulation.schedule_call(
            arrival_s, simulation.submit_task, b"%d" % task_index, node_id, handler_name, max_retries, abort_mode
        )
    fault_count = rng.choice(range(6))
    for _ in range(fault_count):
        simulation.schedule_call(rng.uniform(0, FAULT_PHASE_S), simulation.inject_random_fault)
    simulation.run_until(lambda: simulation.now_s > FAULT_PHASE_S)
    simulation.frame_error_rate = 0
    simulation.run_until(simulation.is_quiescent)
    return simulation


def check_delivery_rules(domain, seed):
    """Simulate random tasks and faults, assert the delivery guarantees, and return the count of each event type.

    The guarantees are:

    - Every task gets exactly one response.
    - A task without retries runs at most once.
    - A task that is rejected as overloaded never runs.
    - If the queue limit is `LARGE_QUEUE_BYTES`, a task with `MANY_RETRIES` succeeds. Tasks with an `abort_mode` are
      exempt from this rule.
    """
    logging.disable(logging.WARNING)
    try:
        simulation = run_random_schedule(domain, seed)
    finally:
        logging.disable(logging.NOTSET)
    for task_name, responses in simulation.responses.items():
        assert len(responses) == 1, f"seed {seed}: task {task_name} got {responses}"
        [response] = responses
        outcome_name = response.error_type if isinstance(response, messages.Failure) else "Result"
        execution_count = simulation.execution_counts[task_name]
        max_retries = simulation.retries[task_name]
        failure_message = (
            f"seed {seed}: task {task_name}, with {max_retries} retries, ran {execution_count} times and got {response}"
        )
        if outcome_name == "Result":
            assert response.payload == task_name, failure_message
            assert execution_count > 0, failure_message
        if outcome_name == "Overloaded":
            assert execution_count == 0, failure_message
        if max_retries == 0:
            assert execution_count <= 1, failure_message
        if max_retries == MANY_RETRIES and simulation.max_queue_bytes == LARGE_QUEUE_BYTES:
            assert outcome_name == "Result", failure_message
        simulation.event_counts[outcome_name] += 1
        if execution_count > 1:
            simulation.event_counts["re-executed"] += 1
    return simulation.event_counts
