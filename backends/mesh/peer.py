"""The mesh-specific part of a daemon: gossip, and the assignment, relaying and retrying of tasks."""

import math
from typing import override

from msgspec.structs import replace

from hwctl.backends.mesh.links import EmulatedLinks, MeasuredLinks
from hwctl.backends.mesh.messages import PeerOptions, SetPolicy, decode_command, decode_emulated_payload, decode_gossip
from hwctl.backends.mesh.peer_table import PeerTable, PlacementConstraints, ReceivedGossip, warm_up_kernels
from hwctl.backends.net.config import DaemonConfig
from hwctl.backends.net.daemon.node_metrics import InstrumentedNode, NodeReport
from hwctl.backends.net.daemon.task_queue import Job
from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.errors import NodeLost, Overloaded, TaskError
from hwctl.backends.net.protocol.messages import RetryStatus
from hwctl.backends.net.protocol.server_connections import Sender
from hwctl.core.options import convert
from hwctl.domains.mesh.policy.gossip import MAX_NEIGHBOURS
from hwctl.domains.mesh.simulation import radio
from hwctl.domains.mesh.types import MAX_OFFLOAD_ATTEMPTS
from hwctl.domains.tasks.workloads import EMULATED_HANDLER


class MeshPeer(InstrumentedNode):
    """The state machine of a mesh daemon, which gossips with its neighbours and uses a policy to offload tasks.

    Args:
        config: The daemon's configuration, whose `options` are a `PeerOptions` table.
        now_s: The current monotonic time.

    Raises:
        InputError: If `config.options` is invalid.
        ActionError: If the policy in those options is invalid, or needs state that only a simulator has.
    """

    def __init__(self, config: DaemonConfig, now_s: float) -> None:
        super().__init__(config, now_s)
        options = convert(config.options, PeerOptions, "options")
        warm_up_kernels()
        self.active_policy = options.policy.name
        self._options = options
        self._peer_table = PeerTable(options, config.id, config.workers, config.peers)
        self._links = EmulatedLinks(options, config.id, config.peers) if options.tracks else MeasuredLinks()
        self._run_start_s = None if options.tracks else now_s
        """The monotonic time at which the run started, or None while an emulated device is out of the mesh."""
        self._next_slot_s = 0.0
        self._dropped_message_count = 0
        self._received_gossip: dict[str, ReceivedGossip] = {}
        """The latest message of the current slot from each peer."""
        self._expected_service_s: dict[int, float] = {}
        """The expected service time of each queued or running job, by `id(job)`, oldest first."""
        self._total_expected_service_s = 0.0
        self._oldest_job_start_s = 0.0
        """The estimated time at which the oldest job started to run."""

    @override
    def route_task(self, job: Job, now_s: float) -> None:
        if self._run_start_s is None:
            self.fail_task(job, NodeLost, "it has left the mesh", now_s, RetryStatus.NOT_EXECUTED)
        elif not self._reject_if_invalid(job, now_s):
            self._advance_slot(now_s)
            cycles, size_bytes = self._estimate_task_cost(job.task)
            self._peer_table.record_local_task(cycles)
            self.extra_counters["task_bytes"] += size_bytes
            self.extra_counters["handled"] += job.task.handler != EMULATED_HANDLER
            self._assign_task(job, now_s)

    @override
    def accept_forwarded_task(self, job: Job, now_s: float) -> None:
        """Queue `job` locally if this device is its target, and otherwise relay it towards the target.

        The job fails if it is malformed or oversized, or if this device can neither accept nor relay it.
        """
        if self._reject_if_invalid(job, now_s):
            return
        if job.task.target == self.config.id:
            cycles, _ = self._estimate_task_cost(job.task)
            self._peer_table.record_remote_task(cycles)
            super().accept_forwarded_task(job, now_s)
        elif not self._send_to_next_hop(job, now_s):
            self.fail_task(job, NodeLost, f'it has no route to "{job.task.target}"', now_s, RetryStatus.NOT_EXECUTED)

    @override
    def is_retryable(self, job: Job, failure: messages.Failure) -> bool:
        """Return whether to retry a failed job. Unlike the base class, also retry a job that a full queue rejected."""
        return failure.error_type == Overloaded.__name__ or super().is_retryable(job, failure)

    @override
    def reroute_task(self, job: Job, now_s: float) -> None:
        self.extra_counters["retries"] += 1
        failed_device_id = job.tried_nodes[-1]
        if failed_device_id != self.config.id:
            self._peer_table.remove_device(failed_device_id)
        self._assign_task(job, now_s)

    @override
    def forward_to_peer(self, job: Job, peer: str, now_s: float) -> bool:
        return super().forward_to_peer(_replace_route(job, target=peer, hops=1), peer, now_s)

    @override
    def handle_gossip(self, sender: Sender, gossip: bytes, now_s: float) -> None:
        self._advance_slot(now_s)  # A message that arrives after a slot's start is merged in the next slot.
        records = decode_gossip(gossip, sender.name)
        if records is None:
            self._dropped_message_count += 1
        else:
            self._received_gossip[sender.name] = ReceivedGossip(records, now_s)

    @override
    def handle_command(self, payload: bytes, now_s: float) -> NodeReport | None:
        command = decode_command(payload)
        if not isinstance(command, SetPolicy):
            self.extra_counters["dropped"] = self._dropped_message_count + self.malformed_count
            return self.build_report(now_s)
        if command.policy != self._peer_table.policy:
            self._peer_table.set_policy(command.policy)
        self._run_start_s = now_s - command.time_s
        self.active_policy = command.policy.name
        return None

    @override
    def enqueue_locally(self, job: Job, now_s: float) -> bool:
        if not super().enqueue_locally(job, now_s):
            return False
        if not self._expected_service_s:
            self._total_expected_service_s = 0.0
            self._oldest_job_start_s = now_s
        cycles, _ = self._estimate_task_cost(job.task)
        service_s = cycles / self._options.cpu_hz
        self._expected_service_s[id(job)] = service_s
        self._total_expected_service_s += service_s
        return True

    @override
    def release_job(self, job: Job, service_s: float | None, now_s: float) -> None:
        self._total_expected_service_s -= self._expected_service_s.pop(id(job))
        self._oldest_job_start_s = now_s
        cpu_hz = float(self._options.cpu_hz)
        cycles = (service_s or 0) * cpu_hz
        self.extra_counters["energy_j"] += radio.compute_cpu_energy_j(self._peer_table.parameters, cpu_hz, cycles)
        super().release_job(job, service_s, now_s)

    @override
    def process_timers(self, now_s: float) -> float:
        self._advance_slot(now_s)
        next_timer_s = super().process_timers(now_s)
        for peer_id, requests in self.requests.items():
            task_bytes = sum(len(request.payload) for request in requests if isinstance(request, messages.Task))
            if task_bytes:
                requests += self._links.create_probes(peer_id, task_bytes, now_s)
        return min(next_timer_s, self._next_slot_s)

    @override
    def on_response(self, peer: str, response: messages.Response, now_s: float) -> None:
        is_probe_response = response.id < 0
        if is_probe_response:
            self._links.on_probe_response(peer, response.id, now_s)
        else:
            super().on_response(peer, response, now_s)

    @override
    def on_disconnect(self, peer: str, error_message: str, now_s: float) -> None:
        self._peer_table.remove_device(peer)
        self._received_gossip.pop(peer, None)
        self._links.on_disconnect(peer)
        super().on_disconnect(peer, error_message, now_s)

    def _advance_slot(self, now_s: float) -> None:
        """Run a gossip round if a new time slot has begun.

        A round merges the received gossip into the peer table, and sends this device's gossip to up to `MAX_NEIGHBOURS`
        neighbours. It also sends any probes that are due on idle links.

        A device that emulates its radio has not joined the mesh until it receives a policy. Until then, it discards the
        received gossip and runs no round.
        """
        if now_s < self._next_slot_s:
            return
        slot_s = self._options.system.slot_s
        self._next_slot_s = (now_s // slot_s + 1) * slot_s
        received_gossip, self._received_gossip = self._received_gossip, {}
        if self._run_start_s is None:
            return

        self._links.update_positions(now_s - self._run_start_s)
        link_costs = {
            peer_id: self._links.get_cost(peer_id) for peer_id, peer_state in self.peers.items() if peer_state.state
        }
        neighbour_ids = [peer_id for peer_id, link_cost in link_costs.items() if link_cost.s_per_byte < math.inf]
        neighbour_ids.sort(key=lambda peer_id: (link_costs[peer_id].delay_s, link_costs[peer_id].s_per_byte))
        gossip_with_costs = [
            (received_gossip[peer_id], link_costs[peer_id]) for peer_id in neighbour_ids if peer_id in received_gossip
        ]
        gossip_with_costs = gossip_with_costs[:MAX_NEIGHBOURS]
        self.extra_counters["gossiped"] += sum(len(message.records) for message, _ in gossip_with_costs)
        if not self._links.is_emulated:
            self.extra_counters["links"] += len(neighbour_ids)
            self.extra_counters["link_s_per_byte"] += sum(link_costs[peer_id].s_per_byte for peer_id in neighbour_ids)
            self.extra_counters["link_delay_s"] += sum(link_costs[peer_id].delay_s for peer_id in neighbour_ids)

        outgoing_records = self._peer_table.run_gossip_round(gossip_with_costs, self._estimate_backlog_s(now_s), now_s)
        gossip_message = messages.Gossip(messages.encode(outgoing_records))
        for peer_id in neighbour_ids[:MAX_NEIGHBOURS]:
            self.requests[peer_id].append(gossip_message)
        for peer_id in neighbour_ids:
            if self._peer_table.get_link_wait_s(peer_id, now_s) == 0:
                self.requests[peer_id] += self._links.create_probes(peer_id, 0, now_s)

    def _assign_task(self, job: Job, now_s: float) -> None:
        """Send `job` towards the device that the policy chooses. If the send fails, call `reroute_task`.

        The job is passed to `route_to_fallback` instead in these cases:

        - The policy chooses this device.
        - No device is a candidate.
        - The job has already failed at least `MAX_OFFLOAD_ATTEMPTS` times.
        """
        target_id = self._choose_target(job, now_s) if len(job.tried_nodes) < MAX_OFFLOAD_ATTEMPTS else None
        if target_id is None or target_id == self.config.id:
            self.route_to_fallback(job, now_s)
        elif not self._send_to_next_hop(_replace_route(job, target=target_id, hops=0), now_s):
            self.reroute_task(replace(job, tried_nodes=(*job.tried_nodes, target_id)), now_s)

    def _choose_target(self, job: Job, now_s: float) -> str | None:
        handler_name = job.task.handler
        # The handlers of a device that only a relay reaches are unknown, so it is a candidate until it rejects `job`.
        excluded_device_ids = {
            peer_id
            for peer_id, peer_state in self.peers.items()
            if peer_state.state and not peer_state.can_serve(handler_name)
        }
        excluded_device_ids.update(job.tried_nodes)
        if not self.can_serve(handler_name):
            excluded_device_ids.add(self.config.id)
        constraints = PlacementConstraints(
            excluded_device_ids,
            self._get_peer_service_times_s(handler_name),
            is_local_queue_full=self.task_queue.get_rejection_reason(job) is not None,
        )
        cycles, size_bytes = self._estimate_task_cost(job.task)
        return self._peer_table.choose_target(cycles, size_bytes, self._estimate_backlog_s(now_s), now_s, constraints)

    def _send_to_next_hop(self, job: Job, now_s: float) -> bool:
        """Send `job` to the next device on the route to `job.task.target`, and reserve the link for the transfer.

        Returns:
            Whether the job was sent. This is false if there is no route within the hop limit, or if the link is down or
            congested. An unusable link also removes the next device from the peer table.
        """
        task = job.task
        mesh_parameters = self._options.system
        route = self._peer_table.find_route(task.target)
        if route is None or task.hops + route.hops > mesh_parameters.max_hops:
            return False
        next_hop_id = route.next_hop
        _, size_bytes = self._estimate_task_cost(task)
        airtime_s = size_bytes * self._links.get_cost(next_hop_id).s_per_byte
        transfer_s = self._peer_table.get_link_wait_s(next_hop_id, now_s) + airtime_s
        emulated_delay_s = transfer_s if self._links.is_emulated else 0.0
        is_link_usable = self.peers[next_hop_id].state and transfer_s <= mesh_parameters.max_wait_s
        relayed_job = _replace_route(job, target=task.target, hops=task.hops + 1)
        if not (is_link_usable and self.send_task(relayed_job, next_hop_id, now_s, emulated_delay_s)):
            self._peer_table.remove_device(next_hop_id)
            return False
        self._peer_table.reserve_link(next_hop_id, airtime_s, now_s)
        self.extra_counters["energy_j"] += mesh_parameters.radio_w * airtime_s
        return True

    def _reject_if_invalid(self, job: Job, now_s: float) -> bool:
        """Fail a job that has a malformed route or an oversized payload. Return True if the job was rejected."""
        task = job.task
        if job.sender.role == "peer" and (task.target not in self._peer_table.device_indices or task.hops < 1):
            error_message = "the task's route is malformed"
        elif len(task.payload) > messages.MAX_PAYLOAD_BYTES:
            error_message = "the task is too large"
        else:
            return False
        self._dropped_message_count += 1
        self.fail_task(job, TaskError, error_message, now_s)
        return True

    def _estimate_task_cost(self, task: messages.Task) -> tuple[float, float]:
        """Return the estimated CPU cycles that `task` needs, and its size in bytes."""
        if task.handler == EMULATED_HANDLER:
            try:
                cycles, size_bytes, _ = decode_emulated_payload(task.payload)
            except messages.DECODE_ERRORS:
                pass
            else:
                return cycles, size_bytes
        # Use the handler's mean service time here, or else that of the fastest peer, or else one slot.
        service_s = self.task_queue.get_mean_service_s(task.handler)
        if not service_s:
            service_s = min(self._get_peer_service_times_s(task.handler).values(), default=self._options.system.slot_s)
        return float(service_s * self._options.cpu_hz), float(len(task.payload))

    def _get_peer_service_times_s(self, handler_name: str) -> dict[str, float]:
        """Return the mean service time that each peer reports for `handler_name`, by peer id.

        A peer is omitted unless it reports a time between 1e-9 s and 1e9 s. The result is empty if `handler_name` is
        `EMULATED_HANDLER`.
        """
        if handler_name == EMULATED_HANDLER:
            return {}  # A generated task states its own cost.
        service_times_s = {}
        for peer_id, peer_state in self.peers.items():
            service_s = (peer_state.handlers or {}).get(handler_name)
            if service_s and 1e-9 < service_s < 1e9:
                service_times_s[peer_id] = service_s
        return service_times_s

    def _estimate_backlog_s(self, now_s: float) -> float:
        """Return the expected remaining service time of all local jobs, divided by the number of workers."""
        if not self._expected_service_s:
            return 0.0
        oldest_service_s = next(iter(self._expected_service_s.values()))
        elapsed_service_s = min(now_s - self._oldest_job_start_s, oldest_service_s)
        running_job_count = min(len(self._expected_service_s), self.config.workers)
        return max(self._total_expected_service_s - elapsed_service_s * running_job_count, 0.0) / self.config.workers


def _replace_route(job: Job, target: str, hops: int) -> Job:
    """Return a copy of `job` in which `task.target` and `task.hops` have the given values."""
    return replace(job, task=replace(job.task, target=target, hops=hops))
