"""Tests of the mesh peers' state machines, connected in memory, without sockets or a clock."""

import msgspec
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from hwctl.backends.mesh.messages import PeerOptions, SetPolicy
from hwctl.backends.mesh.peer import MeshPeer
from hwctl.backends.net.config import DaemonConfig, PeerConfig
from hwctl.backends.net.daemon.node_metrics import ReportRequest
from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.server_connections import Sender
from hwctl.domains.mesh import Policy
from hwctl.domains.mesh.types import EARLIEST_FINISH

CLIENT = Sender(b"client", "client")
CONTROLLER = Sender(b"controller", "controller")
PEER_B = Sender(b"b", "peer", "b")
TASK_ID = 7
TIME_STEP_S = 0.01


class LineNetwork:
    """An in-memory network of three mesh peers, linked as a-b-c.

    The peers' offloading policy sends each task to the device that is the most hops away.
    """

    def __init__(self):
        self.now_s = 0.0
        self.peers = {}
        peer_options = msgspec.to_builtins(
            PeerOptions(policy=Policy("max-hops", {"hops": 1.0}), devices=["a", "b", "c"])
        )
        for peer_name, neighbour_names in {"a": ["b"], "b": ["a", "c"], "c": ["b"]}.items():
            peer_configs = {neighbour_name: make_peer_config() for neighbour_name in neighbour_names}
            config = DaemonConfig(
                domain="mesh", id=peer_name, handlers={"job": "x:y"}, peers=peer_configs, options=peer_options
            )
            peer = MeshPeer(config, 0.0)
            peer.on_workers_changed(True, 0.0)
            for neighbour_name in neighbour_names:
                peer.on_heartbeat(neighbour_name, messages.Pong("ready", {"job": None}), 0.0)
            self.peers[peer_name] = peer
        self.advance_time(0.5)

    def advance_time(self, duration_s):
        """Advance the simulated clock by `duration_s`, running the peers' timers and delivering their messages."""
        for _ in range(round(duration_s / TIME_STEP_S)):
            self.now_s += TIME_STEP_S
            for source_name, source_peer in self.peers.items():
                source_peer.process_timers(self.now_s)
                for target_name, target_peer in self.peers.items():
                    for request in source_peer.requests.pop(target_name, []):
                        target_peer.handle_request(
                            Sender(source_name.encode(), "peer", source_name), request, self.now_s
                        )
                    for reply in source_peer.replies.pop(target_name.encode(), []):
                        target_peer.on_response(source_name, reply, self.now_s)

    def submit_task(self, payload=b"x", retries=2):
        self.peers["a"].handle_request(CLIENT, messages.Task(TASK_ID, "job", payload, retries), self.now_s)
        self.advance_time(0.05)

    def complete_task(self, name):
        """Complete the next queued task on the peer `name`, with that name as the result, and deliver the replies."""
        job = self.peers[name].task_queue.pop_next_job()
        self.peers[name].on_task_finished(job, messages.Result(job.task.id, name.encode()), 0.01, self.now_s)
        self.advance_time(0.05)

    def kill_peer(self, name):
        del self.peers[name]
        for peer in self.peers.values():
            if name in peer.peers:
                peer.on_disconnect(name, "connection closed", self.now_s)
        self.advance_time(0.05)

    def send_command(self, name, command):
        self.peers[name].handle_request(CONTROLLER, messages.Command(0, messages.encode(command)), self.now_s)
        return self.peers[name].replies[CONTROLLER.connection_id].pop()

    def get_extra_counters(self, name):
        return messages.decode(self.send_command(name, ReportRequest()).payload)["extras"]

    def get_queued_jobs(self, name):
        return self.peers[name].task_queue.waiting

    @property
    def client_responses(self):
        return self.peers["a"].replies[CLIENT.connection_id]


def make_peer_config():
    public_key, _ = zmq.curve_keypair()
    return PeerConfig("127.0.0.1:1", public_key.decode())


def make_gossip_record(device="b", hops=0, state=(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)):
    """Return a `GossipRecord` as a list of field values. `state` holds the six fields from `backlog_s` to `delay_s`."""
    worker_count = 1
    age_s = 0.0
    cpu_hz = 1e9
    return [device, hops, worker_count, age_s, cpu_hz, *state]


def encode_gossip(*records):
    return messages.Gossip(messages.encode(list(records)))


def test_task_is_relayed_to_device_known_only_by_gossip():
    network = LineNetwork()
    network.submit_task()
    network.complete_task("c")
    assert network.client_responses == [messages.Result(TASK_ID, b"c")]


@pytest.mark.parametrize(("killed_peer_name", "expected_target"), [("c", "b"), ("b", "a")], ids=["target", "relay"])
def test_disconnected_peer_causes_one_retry(killed_peer_name, expected_target):
    network = LineNetwork()
    network.submit_task()
    network.kill_peer(killed_peer_name)
    network.complete_task(expected_target)
    assert network.client_responses == [messages.Result(TASK_ID, expected_target.encode())]
    assert network.get_extra_counters("a")["retries"] == 1


def test_disconnected_peer_fails_task_without_retries():
    network = LineNetwork()
    network.submit_task(retries=0)
    network.kill_peer("c")
    assert [response.error_type for response in network.client_responses] == ["NodeLost"]


def test_task_goes_to_fastest_device_that_has_its_handler():
    network = LineNetwork()
    network.send_command("b", SetPolicy(EARLIEST_FINISH, 0.0))
    origin_peer = network.peers["b"]
    reported_service_times_s = [
        {"a": {"job": 0.001}, "c": {"job": 5.0}},
        {"a": {"job": 5.0}, "c": {"job": 0.001}},
        {"a": {}, "c": {}},
    ]
    for task_id, service_times_by_peer in enumerate(reported_service_times_s):
        local_stats = origin_peer.task_queue._handler_stats["job"]
        local_stats.sample_count = 2
        local_stats.mean_service_s = 1.0
        for peer_name, service_times_s in service_times_by_peer.items():
            origin_peer.on_heartbeat(peer_name, messages.Pong("ready", service_times_s), network.now_s)
        origin_peer.handle_request(CLIENT, messages.Task(task_id, "job", b""), network.now_s)
        network.advance_time(0.02)
    # The time of receipt identifies each task.
    for peer_name, expected_received_s in {"a": 0.51, "c": 0.53, "b": 0.54}.items():
        assert [job.received_s for job in network.get_queued_jobs(peer_name)] == [
            pytest.approx(expected_received_s, abs=0.011)
        ]


def test_handler_error_is_not_retried():
    network = LineNetwork()
    network.submit_task()
    job = network.peers["c"].task_queue.pop_next_job()
    network.peers["c"].on_task_finished(job, messages.Failure(job.task.id, "HandlerError", "no"), 0.01, network.now_s)
    network.advance_time(0.05)
    assert network.client_responses == [messages.Failure(TASK_ID, "HandlerError", "no")]


def test_peer_that_stops_gossiping_gets_no_tasks():
    network = LineNetwork()
    del network.peers["c"]
    network.advance_time(0.6)
    network.submit_task()
    assert len(network.get_queued_jobs("b")) == 1


VALID_RECORD = make_gossip_record()
INVALID_MESSAGES = {
    "invalid_msgpack": (PEER_B, messages.Gossip(b"\xc1")),
    "no_records": (PEER_B, encode_gossip()),
    "too_many_records": (PEER_B, encode_gossip(VALID_RECORD, *[make_gossip_record("c", hops=1)] * 64)),
    "two_records_with_zero_hops": (PEER_B, encode_gossip(VALID_RECORD, make_gossip_record("c", hops=0))),
    "nan_backlog": (PEER_B, encode_gossip(make_gossip_record(state=(float("nan"), 0.0, 0.0, 0.0, 0.0, 0.0)))),
    "oversized_gossip": (PEER_B, encode_gossip([*VALID_RECORD, "x" * 100_000])),
    "first_record_not_sender": (PEER_B, encode_gossip(make_gossip_record("c"))),
    "gossip_from_client": (CLIENT, encode_gossip(VALID_RECORD)),
    "unknown_target": (PEER_B, messages.Task(1, "job", b"", target="nobody", hops=1)),
    "negative_hops": (PEER_B, messages.Task(1, "job", b"", target="a", hops=-9)),
    "oversized_task": (PEER_B, messages.Task(1, "job", bytes(messages.MAX_PAYLOAD_BYTES + 1), target="a", hops=1)),
}


@pytest.mark.parametrize(("sender", "message"), INVALID_MESSAGES.values(), ids=INVALID_MESSAGES)
def test_invalid_message_is_dropped_and_counted(sender, message):
    network = LineNetwork()
    network.peers["a"].handle_request(sender, message, network.now_s)
    network.peers["a"].replies.clear()
    network.submit_task()
    network.complete_task("c")
    assert network.get_extra_counters("a")["dropped"] == 1
    assert network.client_responses == [messages.Result(TASK_ID, b"c")]


@given(
    relayed_records=st.lists(
        st.tuples(st.sampled_from("abcz"), st.integers(1, 2), st.integers(1, 9), *[st.floats(1e3, 1e9)] * 8), max_size=9
    ),
    sender_state=st.tuples(*[st.floats(0, 1e9)] * 6),
)
def test_task_completes_after_any_valid_gossip(relayed_records, sender_state):
    network = LineNetwork()
    gossip_request = encode_gossip(make_gossip_record(state=sender_state), *relayed_records)
    network.peers["a"].handle_request(PEER_B, gossip_request, network.now_s)
    network.now_s += 0.1
    network.peers["a"].process_timers(network.now_s)
    network.submit_task()
    network.complete_task(next(peer_name for peer_name in network.peers if network.get_queued_jobs(peer_name)))
    assert [type(response) for response in network.client_responses] == [messages.Result]


@pytest.mark.parametrize(
    "weights", [{"true_finish_s": -1.0}, {"colour": 1.0}], ids=["privileged_feature", "unknown_feature"]
)
def test_unsupported_policy_is_rejected(weights):
    network = LineNetwork()
    assert isinstance(network.send_command("a", SetPolicy(Policy("invalid", weights), 0.0)), messages.Failure)
    network.submit_task()
    assert network.get_queued_jobs("c")


def test_task_is_offloaded_when_local_queue_is_full():
    network = LineNetwork()
    network.send_command("a", SetPolicy(Policy("min-hops", {"hops": -1.0}), 0.0))
    for _ in range(3):
        network.submit_task(bytes(6_000_000))
    assert network.client_responses == []
    assert [len(network.get_queued_jobs(peer_name)) for peer_name in "abc"] == [2, 1, 0]
