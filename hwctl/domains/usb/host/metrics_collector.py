"""Computation of each step's observation, reward and metrics from the host's per-endpoint state."""

from collections.abc import Mapping, Sequence

from hwctl.domains.usb.host.channel import EndpointChannel, HostContext
from hwctl.domains.usb.host.endpoint_buffer import EndpointBuffer
from hwctl.domains.usb.host.reader import EndpointReader
from hwctl.domains.usb.metrics import UsbTally
from hwctl.domains.usb.types import Mix, Observation


class UsbMetricsCollector:
    """A collector that builds each step's observation, reward and metrics from the endpoints' buffers and counters.

    Args:
        context: The frame budget and the transfer timer of the run.
        channels: The host's transfer state and buffer for each endpoint, in the order of `Bus.endpoints`.
        device_buffers: The simulated devices' IN buffers, by endpoint name. The mapping is empty on a real bus.
            `collect` counts late and dropped bytes from these buffers, whereas `observe` uses the host's estimates.
    """

    def __init__(
        self, context: HostContext, channels: Sequence[EndpointChannel], device_buffers: Mapping[str, EndpointBuffer]
    ) -> None:
        self._frame_budget = context.frame_budget
        self._transfer_timer = context.transfer_timer
        self._channels = channels
        self._device_buffers = device_buffers
        self._previous_offsets = [0] * len(channels)
        self._previous_overdue_bytes = [0.0] * len(channels)
        self._previous_time_s = 0.0
        self._sequence_checkers = {
            channel.endpoint.name: channel.sequence_checker
            for channel in channels
            if isinstance(channel, EndpointReader)
        }
        self._window_bytes = self._frame_budget.window_frames * self._frame_budget.timing.frame_bytes

    def observe(self, now_s: float, connected: list[bool], mix: Mix) -> tuple[Observation, float]:
        """Build the observation and the reward of the step that has just ended.

        Args:
            now_s: The current time, in seconds since the start of the run.
            connected: Whether each endpoint's device is connected, in the order of `Bus.endpoints`.
            mix: The action in effect, as (endpoint name, transactions per frame) pairs. The observation includes it.

        Returns:
            The observation and the reward. The reward is `-sum(weight * loss_bytes) / window_bytes`, summed over the
            endpoints. `loss_bytes` is the host's estimate of the bytes that became late or were dropped in this step.
            `window_bytes` is the bus capacity of one step.
        """
        queues = []
        overdue_bytes_by_endpoint = []
        rates_bytes_per_s = []
        moved_bytes = []
        weighted_loss_bytes = 0.0
        for channel, previous_offset, previous_overdue_bytes in zip(
            self._channels, self._previous_offsets, self._previous_overdue_bytes, strict=True
        ):
            queue_segments, overdue_bytes, rate_bytes_per_s = channel.get_queue_state(now_s)
            buffer = channel.buffer
            loss_bytes = buffer.late_bytes + buffer.dropped_bytes + overdue_bytes - previous_overdue_bytes
            weighted_loss_bytes += channel.endpoint.weight * loss_bytes
            queues.append(queue_segments)
            overdue_bytes_by_endpoint.append(overdue_bytes)
            rates_bytes_per_s.append(rate_bytes_per_s)
            moved_bytes.append(channel.offset - previous_offset)
        self._previous_overdue_bytes = overdue_bytes_by_endpoint
        observation = Observation(connected, queues, overdue_bytes_by_endpoint, rates_bytes_per_s, moved_bytes, mix)
        return observation, -weighted_loss_bytes / self._window_bytes

    def collect(self, now_s: float, pause_s: float = 0.0, is_final: bool = False) -> UsbTally:
        """Return the metrics since the previous call, and reset the counters.

        Args:
            now_s: The current time, in seconds since the start of the run.
            pause_s: The seconds between the end of the previous step and the first transfer of this step.
            is_final: Whether the run has ended. If so, queued bytes that are past their deadline count as late.

        Returns:
            The measurements of the interval that ends at `now_s`.
        """
        moved_bytes_by_endpoint = {}
        verified_bytes_by_endpoint = {}
        lost_bytes_by_endpoint = {}
        weighted_late_bytes = weighted_bytes = 0.0
        unchecked_endpoint_count = integrity_event_count = 0
        for endpoint_index, channel in enumerate(self._channels):
            endpoint = channel.endpoint
            host_buffer = channel.buffer
            buffer = self._device_buffers.get(endpoint.name, host_buffer)
            has_device_buffer = buffer is not host_buffer
            moved_bytes = channel.offset - self._previous_offsets[endpoint_index]
            moved_bytes_by_endpoint[endpoint.name] = moved_bytes
            dropped_bytes = buffer.dropped_bytes
            if sequence_checker := self._sequence_checkers.get(endpoint.name):
                if not has_device_buffer:
                    dropped_bytes = sequence_checker.missing_bytes
                verified_bytes_by_endpoint[endpoint.name] = sequence_checker.verified_bytes
                sequence_checker.verified_bytes = sequence_checker.missing_bytes = 0
            if has_device_buffer or sequence_checker:
                lost_bytes_by_endpoint[endpoint.name] = dropped_bytes
            if (
                not has_device_buffer
                and endpoint.is_in
                and (channel.was_disconnected or (moved_bytes and not sequence_checker))
            ):
                unchecked_endpoint_count += 1
            overdue_bytes = 0.0
            if is_final:
                _, overdue_bytes = buffer.get_queue_state(now_s)
            weighted_late_bytes += endpoint.weight * (buffer.late_bytes + dropped_bytes + overdue_bytes)
            weighted_bytes += endpoint.weight * (moved_bytes + dropped_bytes + overdue_bytes)
            integrity_event_count += channel.integrity_event_count
            self._previous_offsets[endpoint_index] = channel.offset
            host_buffer.late_bytes = host_buffer.dropped_bytes = 0
            buffer.late_bytes = buffer.dropped_bytes = 0
            channel.integrity_event_count = 0
        duration_s = now_s - self._previous_time_s
        self._previous_time_s = now_s
        frame_timing = self._frame_budget.timing
        frame_count = duration_s / frame_timing.frame_s
        return UsbTally(
            duration_s=duration_s,
            frames=frame_count,
            capacity_bytes=frame_count * frame_timing.frame_bytes if frame_timing.overhead_bytes else 0.0,
            moved_bytes=moved_bytes_by_endpoint,
            verified_bytes=verified_bytes_by_endpoint,
            weighted_late_bytes=weighted_late_bytes,
            weighted_bytes=weighted_bytes,
            lost_bytes=lost_bytes_by_endpoint,
            unchecked=unchecked_endpoint_count,
            doubts=integrity_event_count,
            timings=self._transfer_timer.collect(),
            pause_s=pause_s,
            behind=[int(channel.has_pending_data and not is_final) for channel in self._channels],
        )
