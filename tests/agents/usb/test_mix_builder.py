"""Tests of how the USB agents allocate packets to endpoints."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.domains.usb import Observation
from hwctl.domains.usb.frames import FrameBudget
from hwctl.domains.usb.host.quotas import QuotaConverter
from tests.support.usb_rigs import make_endpoint, make_usb_rig

RIG = make_usb_rig(
    make_endpoint("small", 1, 16, deadline_s=0.02, min_share=0),
    make_endpoint("valuable", 2, 32, deadline_s=0.2, weight=5, min_share=0),
    make_endpoint("large", 3, 64, deadline_s=0.06, min_share=0),
)
FRAME_BUDGET = FrameBudget(RIG.system)
QUEUE_STRATEGY = st.lists(st.tuples(st.floats(0.001, 0.3), st.integers(0, 500)), min_size=3, max_size=3)


def get_allocated_packet_counts(agent_name, queues):
    """Return the number of packets that an agent allocates to each endpoint.

    `queues` has one pair per endpoint: the age of its oldest packet in seconds, and its number of packets.
    """
    queue_segments = [
        [(age_s, 0.0, packet_count * endpoint.packet_bytes)] if packet_count else []
        for (age_s, packet_count), endpoint in zip(queues, FRAME_BUDGET.endpoints, strict=True)
    ]
    zero_per_endpoint = [0] * len(queues)
    observation = Observation(
        up=[True] * len(queues),
        queue=queue_segments,
        overdue_bytes=zero_per_endpoint,
        rate_bytes_per_s=zero_per_endpoint,
        moved_bytes=zero_per_endpoint,
        mix=[],
    )
    transaction_mix = hwctl.build_agent(RIG, agent_name).act(observation)
    return [packet_count for _, packet_count in sorted(QuotaConverter(FRAME_BUDGET).to_quotas(transaction_mix).items())]


def compute_bus_bytes(packet_counts):
    """Return the bytes that each endpoint occupies on the bus: its packet count times its bytes per transaction."""
    return [
        packet_count * size_bytes
        for packet_count, size_bytes in zip(packet_counts, FRAME_BUDGET.transaction_bytes, strict=True)
    ]


@pytest.mark.parametrize("agent_name", ["fcfs", "edf"])
@given(QUEUE_STRATEGY)
def test_fcfs_and_edf_match_per_packet_sort(agent_name, queues):
    packet_sort_keys = []
    for endpoint_index, (oldest_age_s, packet_count) in enumerate(queues):
        age_offset_s = FRAME_BUDGET.deadlines_s[endpoint_index] if agent_name == "edf" else 0
        for packet_index in range(packet_count):
            age_s = oldest_age_s * (1 - (packet_index + 0.5) / packet_count)
            packet_sort_keys.append((age_s - age_offset_s, endpoint_index))
    expected_packet_counts = Counter()
    remaining_bytes = FRAME_BUDGET.schedulable_bytes
    for _, endpoint_index in sorted(packet_sort_keys, reverse=True):
        remaining_bytes -= FRAME_BUDGET.transaction_bytes[endpoint_index]
        if remaining_bytes < 0:
            break
        expected_packet_counts[endpoint_index] += 1
    assert get_allocated_packet_counts(agent_name, queues) == pytest.approx(
        [expected_packet_counts[endpoint_index] for endpoint_index in range(3)], abs=3
    )


@pytest.mark.parametrize("agent_name", ["sarsa", "urgent-first", "max-weight", "edf", "round-robin", "fcfs"])
@given(QUEUE_STRATEGY)
def test_agents_are_work_conserving(agent_name, queues):
    queued_packet_counts = [packet_count for _, packet_count in queues]
    served_packet_counts = map(min, get_allocated_packet_counts(agent_name, queues), queued_packet_counts, strict=True)
    used_bytes = sum(compute_bus_bytes(served_packet_counts))
    demand_bytes = sum(compute_bus_bytes(queued_packet_counts))
    largest_transaction_bytes = 77
    assert used_bytes >= min(demand_bytes, FRAME_BUDGET.schedulable_bytes - largest_transaction_bytes)


def test_max_weight_serves_largest_weighted_queue_first():
    allocated_packet_counts = get_allocated_packet_counts("max-weight", [(0.3, 500), (0.01, 500), (0.1, 500)])
    assert allocated_packet_counts == [0, FRAME_BUDGET.schedulable_bytes // 45, 0]


def test_urgent_first_prioritises_high_weight_only_near_deadline():
    _, packet_count_before_urgent, _ = get_allocated_packet_counts("urgent-first", [(0.03, 500), (0.1, 500), (0.01, 0)])
    _, packet_count_when_urgent, _ = get_allocated_packet_counts("urgent-first", [(0.03, 500), (0.3, 500), (0.01, 0)])
    assert packet_count_before_urgent == 0
    assert packet_count_when_urgent > 200


def test_round_robin_divides_bus_time_by_weight():
    bus_bytes = compute_bus_bytes(get_allocated_packet_counts("round-robin", [(0.1, 500)] * 3))
    bus_time_fractions = [size_bytes / FRAME_BUDGET.schedulable_bytes for size_bytes in bus_bytes]
    assert bus_time_fractions == pytest.approx([1 / 7, 5 / 7, 1 / 7], abs=0.01)


@pytest.mark.full
def test_fcfs_utilisation_matches_paper():
    assert hwctl.run("usb-paper", agent="fcfs").metrics["utilisation"] == pytest.approx(0.6723, abs=0.02)
