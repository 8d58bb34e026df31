"""The base class of the USB agents, and the rules with which they divide bus time among endpoints."""

from collections.abc import Iterable, Sequence

from hwctl.core.agent import Agent
from hwctl.domains.usb.frames import FrameBudget
from hwctl.domains.usb.types import Bus, Mix, Observation


class FrameScheduler(Agent[Bus, Observation, Mix]):
    """The base class of the USB agents. Its `frame_budget` describes the bus time that they can allocate."""

    def __init__(self, options: object, system: Bus, seed: int) -> None:
        super().__init__(options, system, seed)
        self.frame_budget = FrameBudget(system)


class MixBuilder:
    """A builder that divides the bus time of one window (the USB frames of one control step) among the endpoints.

    Call the `allocate_*` methods in order of priority. Then call `build` to get the `Mix`, which lists each endpoint's
    transactions per frame. Each endpoint starts with the packets that its `min_share` guarantees. Endpoints are served
    in the order of their first allocation. The methods identify an endpoint by its index in `Bus.endpoints`.

    Args:
        frame_budget: The bus time that is available in each frame, and the bus time that each endpoint's transactions
            take.
        observation: The current state of each endpoint's queue.
    """

    def __init__(self, frame_budget: FrameBudget, observation: Observation) -> None:
        self._frame_budget = frame_budget
        self._observation = observation
        self.active_indices = [
            endpoint_index for endpoint_index in frame_budget.scheduled_indices if observation.up[endpoint_index]
        ]
        """The indices of the endpoints that a mix controls and whose device is connected."""
        self.allocated_packets = frame_budget.min_packets.copy()
        """The packets that are allocated to each endpoint in this window."""
        self.remaining_bytes = frame_budget.unreserved_bytes
        """The bus time that is not yet allocated."""
        self.queued_packets = [0.0] * len(self.allocated_packets)
        """The length of each endpoint's queue, in packets."""
        for endpoint_index in self.active_indices:
            queued_bytes = 0.0
            for _, _, size_bytes in observation.queue[endpoint_index]:
                queued_bytes += size_bytes
            self.queued_packets[endpoint_index] = queued_bytes / frame_budget.endpoints[endpoint_index].packet_bytes
        self._service_order: dict[int, None] = {}
        """An ordered set of endpoint indices."""

    def allocate_packets(self, index: int, total_packets: float) -> None:
        """Increase the allocation of endpoint `index` to `total_packets` packets, as far as the bus time allows.

        `total_packets` is rounded up to an integer, except that a fractional part below 0.001 is dropped. An existing
        allocation is never reduced.
        """
        transaction_bytes = self._frame_budget.transaction_bytes[index]
        requested_packet_count = int(total_packets + 0.999) - self.allocated_packets[index]
        added_packet_count = min(requested_packet_count, self.remaining_bytes // transaction_bytes)
        if total_packets > 0 and added_packet_count >= 0:
            self._service_order[index] = None
            self.allocated_packets[index] += added_packet_count
            self.remaining_bytes -= added_packet_count * transaction_bytes

    def count_packets_older_than(self, index: int, age_s: float) -> float:
        """Return the number of packets, possibly fractional, that have waited at least `age_s` on endpoint `index`.

        The bytes of each queue segment are assumed to be spread evenly over the segment's range of ages.
        """
        older_bytes = 0.0
        for first_age_s, last_age_s, size_bytes in self._observation.queue[index]:
            if last_age_s >= age_s:
                older_bytes += size_bytes
            elif first_age_s > age_s:
                older_bytes += size_bytes * (first_age_s - age_s) / (first_age_s - last_age_s)
        return older_bytes / self._frame_budget.endpoints[index].packet_bytes

    def allocate_urgent_packets(self, indices: Iterable[int], urgent_windows: float) -> None:
        """Allocate bus time to the packets that are due within `urgent_windows` control steps.

        Only the endpoints in `indices` are served. They are ordered by `weight * packet_bytes / transaction_bytes`,
        highest first.
        """
        frame_budget = self._frame_budget
        for endpoint_index in sorted(indices, key=frame_budget.value_densities.__getitem__, reverse=True):
            urgent_age_s = frame_budget.deadlines_s[endpoint_index] - urgent_windows * frame_budget.window_s
            self.allocate_packets(endpoint_index, self.count_packets_older_than(endpoint_index, urgent_age_s))

    def allocate_by_backlog(self, indices: Iterable[int]) -> None:
        """Allocate bus time to the whole queue of each endpoint in `indices`, largest weighted backlog first.

        The weighted backlog is `queued_bytes * weight * packet_bytes / transaction_bytes`.
        """
        frame_budget = self._frame_budget
        queued_packets = self.queued_packets
        for endpoint_index in sorted(
            indices,
            key=lambda index: (
                -frame_budget.value_densities[index]
                * queued_packets[index]
                * frame_budget.endpoints[index].packet_bytes
            ),
        ):
            self.allocate_packets(endpoint_index, queued_packets[endpoint_index])

    def allocate_by_age(self, indices: Iterable[int]) -> None:
        """Allocate bus time to the packets queued on the endpoints in `indices`, oldest first."""
        self._allocate_by_priority(indices, [0.0] * len(self.allocated_packets))

    def allocate_by_deadline(self, indices: Iterable[int]) -> None:
        """Allocate bus time to the packets queued on the endpoints in `indices`, earliest deadline first."""
        self._allocate_by_priority(indices, self._frame_budget.deadlines_s)

    def build(self) -> Mix:
        """Allocate the remaining bus time, and return the finished `Mix`.

        First, each active endpoint gets time for its queued data and for the data expected during this control step.
        Then any time that is left is divided equally among the active IN (device-to-host) endpoints, because they may
        hold more data than the host estimates.

        Returns:
            Every active endpoint's name and transactions per frame, in service order.
        """
        frame_budget = self._frame_budget
        endpoints = frame_budget.endpoints
        service_order = self._service_order | dict.fromkeys(self.active_indices)
        for endpoint_index in service_order:
            arriving_bytes = self._observation.rate_bytes_per_s[endpoint_index] * frame_budget.window_s
            self.allocate_packets(
                endpoint_index,
                self.queued_packets[endpoint_index] + arriving_bytes / endpoints[endpoint_index].packet_bytes,
            )
        in_endpoint_indices = [
            endpoint_index for endpoint_index in self.active_indices if endpoints[endpoint_index].is_in
        ]
        for in_position, endpoint_index in enumerate(in_endpoint_indices):
            added_packet_count = (
                self.remaining_bytes
                // (len(in_endpoint_indices) - in_position)
                // frame_budget.transaction_bytes[endpoint_index]
            )
            self.allocated_packets[endpoint_index] += added_packet_count
            self.remaining_bytes -= added_packet_count * frame_budget.transaction_bytes[endpoint_index]
        return [
            (endpoints[endpoint_index].name, self.allocated_packets[endpoint_index] / frame_budget.window_frames)
            for endpoint_index in service_order
        ]

    def _allocate_by_priority(self, endpoint_indices: Iterable[int], age_offsets_s: Sequence[float]) -> None:
        """Allocate bus time to the packets queued on the endpoints in `endpoint_indices`, highest priority first.

        A packet's priority is its age minus its endpoint's entry in `age_offsets_s`. With zero offsets, the oldest
        packet is first. With the deadlines as offsets, the packet that is due soonest is first.
        """
        transaction_bytes = self._frame_budget.transaction_bytes
        queued_packets = self.queued_packets
        allocated_packets = self.allocated_packets
        head_priorities_s = {}
        for endpoint_index in endpoint_indices:
            if queued_packets[endpoint_index]:
                oldest_age_s, _, _ = self._observation.queue[endpoint_index][0]
                head_priorities_s[endpoint_index] = oldest_age_s - age_offsets_s[endpoint_index]
        ranked_endpoint_indices = sorted(head_priorities_s, key=head_priorities_s.__getitem__, reverse=True)
        for endpoint_index in ranked_endpoint_indices:
            self._service_order[endpoint_index] = None
        required_bytes = sum(
            max(queued_packets[endpoint_index] + 1 - allocated_packets[endpoint_index], 0)
            * transaction_bytes[endpoint_index]
            for endpoint_index in ranked_endpoint_indices
        )
        if required_bytes <= self.remaining_bytes:
            for endpoint_index in ranked_endpoint_indices:
                self.allocate_packets(endpoint_index, queued_packets[endpoint_index])
            return
        threshold_s = self._find_priority_threshold_s(ranked_endpoint_indices, age_offsets_s)
        eligible_packet_counts = {
            endpoint_index: self.count_packets_older_than(endpoint_index, threshold_s + age_offsets_s[endpoint_index])
            for endpoint_index in ranked_endpoint_indices
        }
        for endpoint_index in ranked_endpoint_indices:
            self.allocate_packets(endpoint_index, int(eligible_packet_counts[endpoint_index]))
        for endpoint_index in sorted(
            ranked_endpoint_indices, key=lambda index: allocated_packets[index] - eligible_packet_counts[index]
        ):
            if eligible_packet_counts[endpoint_index] > allocated_packets[endpoint_index]:
                if transaction_bytes[endpoint_index] > self.remaining_bytes:
                    break  # No packet overtakes one that does not fit.
                self.allocate_packets(endpoint_index, eligible_packet_counts[endpoint_index])

    def _find_priority_threshold_s(self, endpoint_indices: list[int], age_offsets_s: Sequence[float]) -> float:
        """Return the lowest priority such that all unallocated packets above it fit in the remaining bus time.

        A packet's priority is its age minus its endpoint's entry in `age_offsets_s`. Only packets on the endpoints in
        `endpoint_indices` count. There are two special cases:

        - If all the unallocated packets fit, the result is the lowest priority among them.
        - If there are no unallocated packets, the result is 0.
        """
        frame_budget = self._frame_budget
        density_changes = []
        for endpoint_index in endpoint_indices:
            packet_bytes = frame_budget.endpoints[endpoint_index].packet_bytes
            offset_s = age_offsets_s[endpoint_index]
            allocated_bytes = float(self.allocated_packets[endpoint_index] * packet_bytes)
            bus_bytes_per_byte = frame_budget.transaction_bytes[endpoint_index] / packet_bytes
            for first_age_s, last_age_s, size_bytes in self._observation.queue[endpoint_index]:
                if size_bytes > allocated_bytes:
                    span_s = max(first_age_s - last_age_s, 1e-9)
                    payload_density = size_bytes / span_s
                    bus_density = payload_density * bus_bytes_per_byte
                    density_changes.append((first_age_s - allocated_bytes / payload_density - offset_s, bus_density))
                    density_changes.append((first_age_s - span_s - offset_s, -bus_density))
                allocated_bytes = max(allocated_bytes - size_bytes, 0)
        if not density_changes:
            return 0.0
        density_changes.sort(reverse=True)
        priority_s, _ = density_changes[0]
        cumulative_bus_density = 0.0
        remaining_bytes = float(self.remaining_bytes)
        for next_priority_s, density_change in density_changes:
            interval_bytes = (priority_s - next_priority_s) * cumulative_bus_density
            if interval_bytes > remaining_bytes:
                return priority_s - remaining_bytes / cumulative_bus_density
            remaining_bytes -= interval_bytes
            priority_s = next_priority_s
            cumulative_bus_density += density_change
        return priority_s
