"""Tests of an edge daemon's state machine, without sockets or a clock."""

import pytest
import zmq

from hwctl.backends.edge.node import EdgeNode, SetPlan
from hwctl.backends.net.config import DaemonConfig, PeerConfig
from hwctl.backends.net.daemon.node_metrics import ReportRequest
from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.server_connections import Sender

CLIENT = Sender(b"client", "client")
CONTROLLER = Sender(b"controller", "controller")
PEER = Sender(b"peer", "peer")
FORWARD_ALL = SetPlan({"b": 1}, shed=0, shed_for_s=0)


@pytest.fixture
def node():
    """Return a ready `EdgeNode` "a" with the handlers "job" and "quick". Its peer "b" handles "job" and "rare"."""
    public_key, _ = zmq.curve_keypair()
    peer_configs = {"b": PeerConfig("127.0.0.1:1", public_key.decode(), emulated_delay_s=0.1)}
    config = DaemonConfig(
        domain="edge", id="a", handlers={"job": "x:y", "quick": "x:y"}, peers=peer_configs, max_queue_bytes=100_000
    )
    node = EdgeNode(config, 0.0)
    node.on_workers_changed(True, 0.0)
    node.on_heartbeat("b", messages.Pong("ready", {"job": None, "rare": None}), 0.0)
    return node


def send_command(node, command, sender=CONTROLLER):
    node.handle_request(sender, messages.Command(0, messages.encode(command)), 0.0)
    return node.replies[sender.connection_id].pop()


def submit_tasks(node, count=1, sender=CLIENT, now_s=0.0, payload=b"", handler="job", retries=0):
    for task_id in range(count):
        node.handle_request(sender, messages.Task(task_id, handler, payload, retries), now_s)


def get_client_errors(node):
    return [reply.error_type for reply in node.replies[CLIENT.connection_id]]


def count_queued_tasks(node):
    return len(node.task_queue.waiting)


def record_slow_service_times(node):
    """Complete eight tasks on `node`, so that its admission control expects the handler "job" to take 10 s per task."""
    submit_tasks(node, 8)
    while node.task_queue.waiting:
        node.on_task_finished(node.task_queue.waiting.pop(), messages.Result(0, b""), 10.0, 0.0)


def test_tasks_follow_plan_and_leave_after_link_delay(node):
    send_command(node, SetPlan({"b": 0.3}, shed=0.2, shed_for_s=5))
    submit_tasks(node, 200)
    assert node.process_timers(0.09) == 0.1
    assert dict(node.requests) == {}
    node.process_timers(0.1)
    assert count_queued_tasks(node) == pytest.approx(100, abs=36)
    assert len(node.requests["b"]) == pytest.approx(60, abs=36)
    assert len(get_client_errors(node)) == pytest.approx(40, abs=36)


def test_forwarded_task_gets_one_response_with_original_id(node):
    send_command(node, FORWARD_ALL)
    node.handle_request(CLIENT, messages.Task(77, "job", b""), 0.0)
    node.process_timers(1.0)
    [forwarded_task] = node.requests["b"]
    for _ in range(2):
        node.on_response("b", messages.Result(forwarded_task.id, b"x"), 1.5)
    assert node.replies[CLIENT.connection_id] == [messages.Result(77, b"x")]
    report = messages.decode(send_command(node, ReportRequest()).payload)
    assert report["counts"]["latency_s"] == 1.5


def test_task_from_peer_is_not_forwarded_again(node):
    send_command(node, FORWARD_ALL)
    submit_tasks(node, 5, PEER)
    assert count_queued_tasks(node) == 5


def test_disconnected_peer_fails_its_tasks_and_gets_no_more(node):
    send_command(node, FORWARD_ALL)
    submit_tasks(node, 2)
    node.on_disconnect("b", "connection closed", 0.0)
    submit_tasks(node, 3)
    node.process_timers(1.0)
    assert get_client_errors(node) == ["NodeLost"] * 2
    assert count_queued_tasks(node) == 3
    assert dict(node.requests) == {}


def test_disconnected_peer_tasks_retry_locally_and_overflow_reports_node_lost(node):
    send_command(node, FORWARD_ALL)
    submit_tasks(node, 5, payload=bytes(30_000), retries=1)
    node.on_disconnect("b", "connection closed", 0.0)
    # Overloaded would imply that the two tasks that do not fit were never executed.
    assert get_client_errors(node) == ["NodeLost"] * 2
    assert count_queued_tasks(node) == 3


def test_routing_follows_handler_shares_and_handler_availability(node):
    send_command(node, SetPlan({"b": 1}, shed=0, shed_for_s=0, handler_shares={"job": {}}))
    for handler_name in ("job", "rare", "rar"):
        submit_tasks(node, handler=handler_name)
    node.process_timers(1.0)
    assert [task.handler for task in node.requests["b"]] == ["rare"]
    assert count_queued_tasks(node) == 1
    assert 'did you mean "rare"' in node.replies[CLIENT.connection_id][0].message


def test_node_without_workers_forwards_tasks_that_peers_can_run(node):
    submit_tasks(node, 2)
    submit_tasks(node, 1, handler="quick")
    submit_tasks(node, 1, PEER)
    node.on_workers_changed(False, 0.0)
    node.process_timers(1.0)
    assert len(node.requests["b"]) == 2
    assert [job.task.handler for job in node.task_queue.waiting] == ["quick"]
    assert [reply.retry_status for reply in node.replies[PEER.connection_id]] == [messages.RetryStatus.NOT_EXECUTED]


def test_failing_handler_is_avoided_temporarily_if_peer_has_it(node):
    for handler_name in ["job", "quick"] * 5:
        submit_tasks(node, handler=handler_name)
        failure = messages.Failure(0, "HandlerError", "unplugged")
        node.on_task_finished(node.task_queue.pop_next_job(), failure, None, 0.0)
    for handler_name in ("job", "quick"):
        submit_tasks(node, handler=handler_name)
    node.process_timers(1.0)
    assert len(node.requests["b"]) == 1
    assert count_queued_tasks(node) == 1
    assert not node.build_pong().can_serve("job")
    node.task_queue.refresh_handler_stats(6.0)
    assert node.build_pong().can_serve("job")


def test_mean_service_time_excludes_warm_up_and_expires(node):
    mean_service_times_s = []
    for service_s in (20.0, 0.1, 0.3):
        submit_tasks(node)
        node.on_task_finished(node.task_queue.pop_next_job(), messages.Result(0, b""), service_s, 0.0)
        mean_service_times_s.append(node.build_pong().handlers["job"])
    assert mean_service_times_s == [None, pytest.approx(0.1), pytest.approx(0.2)]
    node.task_queue.refresh_handler_stats(100.0)
    assert node.build_pong().handlers["job"] is None


def test_tasks_waiting_for_worker_are_forwarded_when_peer_becomes_ready(node):
    node.on_heartbeat("b", messages.Pong("loading", {"job": None}), 0.0)
    node.on_workers_changed(False, 0.0)
    submit_tasks(node, 3)
    assert count_queued_tasks(node) == 3
    node.on_heartbeat("b", messages.Pong("ready", {"job": None}), 0.0)
    assert count_queued_tasks(node) == 0
    assert len(node.peers["b"].pending_jobs) == 3


def test_cancel_removes_queued_task_or_propagates_to_peer(node):
    submit_tasks(node, 2)
    node.handle_request(CLIENT, messages.Task(9, "rare", b""), 0.0)
    node.process_timers(1.0)
    for task_id in (1, 9):
        node.handle_request(CLIENT, messages.Cancel(task_id), 1.0)
    node.process_timers(1.0)
    forwarded_task, forwarded_cancel = node.requests["b"]
    assert get_client_errors(node) == ["Cancelled"]
    assert [job.task.id for job in node.task_queue.waiting] == [0]
    assert forwarded_cancel == messages.Cancel(forwarded_task.id)


def test_link_delay_is_round_trip_minus_processing_time(node):
    submit_tasks(node, handler="rare")
    node.process_timers(1.0)
    node.on_response("b", messages.Result(node.requests["b"][0].id, b"", processing_s=2.0), 2.25)
    assert node.build_report(3.0).peer_delays_s == {"b": 0.25}


def test_peer_without_handler_gets_no_tasks(node):
    node.on_heartbeat("b", messages.Pong("ready", {"other": None}), 0.0)
    send_command(node, FORWARD_ALL)
    submit_tasks(node, 3)
    assert count_queued_tasks(node) == 3


def test_shedding_expires_without_new_plan(node):
    send_command(node, SetPlan({}, shed=1, shed_for_s=5))
    submit_tasks(node, now_s=4)
    submit_tasks(node, now_s=6)
    assert get_client_errors(node) == ["Overloaded"]
    assert count_queued_tasks(node) == 1


def test_queue_rejects_tasks_beyond_byte_limit(node):
    submit_tasks(node, 5, payload=bytes(30_000))
    assert get_client_errors(node) == ["Overloaded"] * 2
    assert count_queued_tasks(node) == 3


def test_queue_rejects_tasks_beyond_max_wait(node):
    record_slow_service_times(node)
    submit_tasks(node, 20)
    # One task runs, three start within max_wait_s, and one starts exactly at that limit.
    assert count_queued_tasks(node) == 5


def test_slow_handler_does_not_cause_rejection_of_fast_handler(node):
    record_slow_service_times(node)
    submit_tasks(node, 100, handler="quick")
    assert count_queued_tasks(node) == 100


def test_backpressure_pauses_only_tasks_of_slow_reader(node):
    submit_tasks(node, 2)
    submit_tasks(node, 1, PEER)
    node.task_queue.update_backpressure({CLIENT.connection_id: 10**7})
    assert node.task_queue.pop_next_job().sender == PEER
    assert node.task_queue.pop_next_job() is None
    node.task_queue.update_backpressure({})
    assert [node.task_queue.pop_next_job().task.id for _ in range(2)] == [0, 1]


@pytest.mark.parametrize(
    ("sender", "plan"),
    [(CLIENT, SetPlan({}, shed=1, shed_for_s=9)), (CONTROLLER, SetPlan({}, shed=7, shed_for_s=9))],
    ids=["sent_by_client", "shed_above_one"],
)
def test_unauthorised_or_invalid_plan_is_rejected(node, sender, plan):
    assert isinstance(send_command(node, plan, sender), messages.Failure)
    submit_tasks(node)
    assert count_queued_tasks(node) == 1
