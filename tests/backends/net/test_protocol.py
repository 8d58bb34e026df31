"""Tests of the delivery rules in the protocol's state machines, on a simulated network."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.server_connections import Sender, ServerConnections
from tests.support import message_strategies
from tests.support.network_simulator import LARGE_QUEUE_BYTES, NetworkSimulation, check_delivery_rules

DOMAINS = ["edge", "mesh"]
SCHEDULE_COUNT = 60


def check_schedules(domain):
    return sum((check_delivery_rules(domain, seed) for seed in range(SCHEDULE_COUNT)), Counter())


@pytest.mark.parametrize("domain", DOMAINS)
def test_protocol_under_random_faults_satisfies_delivery_rules(domain):
    event_counts = check_schedules(domain)
    expected_events = {"dropped", "duplicated", "reordered", "re-executed", "NodeLost", "Overloaded", "TaskTimeout"}
    assert expected_events < event_counts.keys()


def test_simulator_detects_server_that_ignores_sequence_numbers(monkeypatch):
    original_handle_frame = ServerConnections.handle_frame

    def accept_any_sequence_number(self, sender, frame, now_s):
        if sender.connection_id in self._connections and not messages.parse_handshake(frame):
            sequence_number, _ = messages.decode_requests(frame)
            self._connections[sender.connection_id].received_count = sequence_number
        return original_handle_frame(self, sender, frame, now_s)

    monkeypatch.setattr(ServerConnections, "handle_frame", accept_any_sequence_number)
    with pytest.raises(AssertionError):
        check_schedules("edge")


@pytest.mark.parametrize("domain", DOMAINS)
@given(st.lists(st.tuples(st.sampled_from(["client", "controller", "peer"]), message_strategies.requests), max_size=8))
def test_node_keeps_serving_after_arbitrary_requests(domain, roles_and_requests):
    simulation = NetworkSimulation(domain, seed=1)
    simulation.frame_error_rate = 0
    simulation.max_queue_bytes = LARGE_QUEUE_BYTES
    simulation.run_until(simulation.is_quiescent)
    for role, request in roles_and_requests:
        simulation.daemons["a"].node.handle_request(Sender(b"unknown", role, "b"), request, simulation.now_s)
    simulation.submit_task(b"probe", "a", "common", retries=0)
    simulation.run_until(simulation.is_quiescent)
    assert [response.payload for response in simulation.responses[b"probe"]] == [b"probe"]
