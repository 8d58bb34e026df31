from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwctl.domains.usb.frames import FrameBudget
from hwctl.domains.usb.host.endpoint_buffer import EndpointBuffer
from tests.support.usb_rigs import make_endpoint, make_usb_rig


def make_buffer(**endpoint_options):
    bus = make_usb_rig(make_endpoint("in", 0x81, rate_bytes_per_s=1e6, **endpoint_options)).system
    [endpoint] = bus.endpoints
    return EndpointBuffer(endpoint, FrameBudget(bus))


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(1, 400)), min_size=1, max_size=15))
def test_late_bytes_match_per_byte_reference_queue(cycles):
    """Check the buffer's size and its late and overdue byte counts against a queue with one timestamp per byte.

    Each element of `cycles` gives a number of bytes to add during 1 s, and a number to remove during the next 1 s.
    """
    deadline_s = 3
    endpoint_buffer = make_buffer(deadline_s=deadline_s)
    production_times_s = deque()
    expected_late_bytes = 0
    for cycle_index, (produced_bytes, requested_bytes) in enumerate(cycles):
        start_s = 2 * cycle_index
        endpoint_buffer.add(start_s, start_s + 1, produced_bytes)
        production_times_s.extend(start_s + (byte_index + 0.5) / produced_bytes for byte_index in range(produced_bytes))
        removed_bytes = min(requested_bytes, len(production_times_s))
        if removed_bytes:
            endpoint_buffer.remove(removed_bytes, start_s + 1, start_s + 2)
        for byte_index in range(removed_bytes):
            delivery_s = start_s + 1 + (byte_index + 0.5) / removed_bytes
            if delivery_s - production_times_s.popleft() > deadline_s:
                expected_late_bytes += 1
    assert endpoint_buffer.size_bytes == pytest.approx(len(production_times_s), abs=len(cycles))
    assert endpoint_buffer.late_bytes == pytest.approx(expected_late_bytes, abs=len(cycles))
    end_s = 2 * len(cycles)
    _, overdue_bytes = endpoint_buffer.get_queue_state(end_s)
    assert overdue_bytes == pytest.approx(sum(time_s < end_s - deadline_s for time_s in production_times_s), abs=2)


def test_starved_queue_has_few_segments_and_accurate_ages():
    endpoint_buffer = make_buffer(deadline_s=400, buffer_bytes=10**6)
    for time_s in range(5000):
        endpoint_buffer.add(time_s, time_s + 0.1, 64)
        if time_s >= 1000:
            endpoint_buffer.remove(64, time_s + 0.1, time_s + 0.2)
    queued_segments, overdue_bytes = endpoint_buffer.get_queue_state(5000)
    oldest_age_s, _, _ = queued_segments[0]
    assert len(queued_segments) <= 40
    assert oldest_age_s == pytest.approx(1000, rel=0.01)
    assert overdue_bytes == pytest.approx(600 * 64, rel=0.01)
