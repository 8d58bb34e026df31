import struct
import subprocess
import sys
import tracemalloc
from itertools import pairwise
from typing import override

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.backends.usb.bus_clock import BusClock
from hwctl.backends.usb.model import DeviceModel
from hwctl.domains.usb import Pipes, Stall
from hwctl.domains.usb.frames import FrameBudget
from tests.support.edge_rigs import make_constant_agent
from tests.support.usb_rigs import list_events, make_endpoint, make_usb_rig

STREAM_ENDPOINT = make_endpoint("in", 0x81, rate_bytes_per_s=3e5, counter={})
FULL_SPEED_BULK_BYTES = 1497
FULL_SPEED_OVERHEAD_BYTES = 13
START_REQUEST = 1
STOP_REQUEST = 2
STATUS_REQUEST = 3


class BoardModel(DeviceModel):
    """A simulated USB device that echoes commands in upper case.

    `START_REQUEST` sets the `streaming` flag, and `STOP_REQUEST` clears it. `STATUS_REQUEST` only reads the flag.
    """

    streaming = False

    @override
    def control(self, request):
        if request.request == START_REQUEST:
            self.streaming = True
        elif request.request == STOP_REQUEST:
            self.streaming = False
        elif request.request != STATUS_REQUEST:
            raise Stall
        return bytes([self.streaming])

    @override
    def receive(self, endpoint, data):
        self.send("replies", data.upper())


def make_board_rig(model_class=BoardModel, **tables):
    return make_usb_rig(
        STREAM_ENDPOINT,
        make_endpoint("commands", 2),
        make_endpoint("replies", 0x83, rate_bytes_per_s=1),
        device={
            "start": [{"request": START_REQUEST}, {"endpoint": "commands", "data": "68 69"}],
            "stop": [{"request": STOP_REQUEST}],
        },
        backend={"sim": {"models": {"board": model_class}}},
        **tables,
    )


@given(st.lists(st.tuples(st.integers(1, 200), st.sampled_from([0, 8, 32, 64])), max_size=10))
def test_bus_clock_matches_per_transaction_reference(transfers):
    bus_clock = BusClock(FrameBudget(make_usb_rig(STREAM_ENDPOINT).system))
    frame_index = 0
    used_bytes = 0
    for packet_count, packet_bytes in transfers:
        bus_clock.transfer_packets(packet_count, packet_bytes)
        transaction_bytes = packet_bytes + FULL_SPEED_OVERHEAD_BYTES
        for _ in range(packet_count):
            if used_bytes + transaction_bytes > FULL_SPEED_BULK_BYTES:
                frame_index += 1
                used_bytes = 0
            used_bytes += transaction_bytes
    assert bus_clock.now_s == pytest.approx((frame_index + used_bytes / FULL_SPEED_BULK_BYTES) / 1000)


@pytest.mark.parametrize("address", [0x81, 0x01])
@pytest.mark.parametrize(
    ("system", "packet_bytes", "expected_packets_per_frame"),
    [({}, 16, 51), ({}, 32, 33), ({}, 64, 19), ({"speed": "high"}, 512, 13), ({"reserved": 0.5}, 64, 9)],
)
def test_saturated_bus_matches_specified_packets_per_frame(address, system, packet_bytes, expected_packets_per_frame):
    endpoint_table = make_endpoint("only", address, packet_bytes)
    rig = make_usb_rig(endpoint_table, system=system | {"call_s": 0}, workload={"only": {}})
    metrics = hwctl.run(rig, agent="fcfs", duration=5).metrics
    assert metrics["payload_bytes_per_frame"] == pytest.approx(expected_packets_per_frame * packet_bytes, rel=0.005)


def test_superspeed_streams_without_utilisation_metric():
    rig = make_usb_rig(make_endpoint("in", 0x81, 1024, rate_bytes_per_s=2e8), system={"speed": "super"})
    metrics = hwctl.run(rig, duration=1).metrics
    assert metrics["throughput_bytes_per_s"] == pytest.approx(2e8, rel=0.02)
    assert metrics["utilisation"] is None


def test_saturated_endpoints_follow_mix_without_starvation():
    rig = make_usb_rig(
        *(make_endpoint(endpoint_name, 0x81 + index, min_share=0.05) for index, endpoint_name in enumerate("abc"))
    )
    metrics = hwctl.run(rig, agent=make_constant_agent([("a", 12), ("b", 5)]), duration=2).metrics
    assert metrics["a.moved_bytes"] / metrics["c.moved_bytes"] == pytest.approx(12, rel=0.03)
    assert metrics["b.moved_bytes"] / metrics["c.moved_bytes"] == pytest.approx(5, rel=0.03)


@pytest.mark.parametrize("when_empty", ["nak", "short"])
def test_idle_endpoint_uses_little_bus_time(when_empty):
    idle_endpoint = make_endpoint("idle", 0x82, rate_bytes_per_s=1e6, when_empty=when_empty)
    rig = make_usb_rig(idle_endpoint, make_endpoint("busy", 0x81), workload={"idle": {"duty": 0}})
    metrics = hwctl.run(rig, duration=5).metrics
    assert metrics["idle.moved_bytes"] == 0
    assert metrics["payload_bytes_per_frame"] > 0.85 * 1216


def test_bursts_produce_configured_mean_rate():
    rig = make_usb_rig(STREAM_ENDPOINT, workload={"in": {"duty": 0.3, "burst_s": 0.02, "scale": 2}})
    assert hwctl.run(rig, agent="edf", duration=200).metrics["throughput_bytes_per_s"] == pytest.approx(1.8e5, rel=0.05)


def test_overflow_events_match_gaps_in_captured_data():
    received_chunks = []
    rig = make_usb_rig(STREAM_ENDPOINT | {"buffer_bytes": 1024}, system={"window_frames": 16})
    run = hwctl.run(rig, workload=Pipes({"in": received_chunks.append}), duration=1, out="run")
    sequence_numbers = [value for (value,) in struct.iter_unpack("<I", b"".join(received_chunks))]
    gap_bytes_by_offset = {
        4 * index: 4 * (current_number - previous_number - 1)
        for index, (previous_number, current_number) in enumerate(pairwise(sequence_numbers), start=1)
        if current_number != previous_number + 1
    }
    missing_bytes = sum(gap_bytes_by_offset.values())
    assert missing_bytes > 0
    assert {event.details["offset"] for event in run.events()} <= gap_bytes_by_offset.keys()
    assert sum(event.details["missing_bytes"] for event in run.events()) == missing_bytes
    assert run.metrics["lost_bytes"] == pytest.approx(missing_bytes, rel=0.05)


def test_small_buffer_with_long_deadline_does_not_overflow():
    rig = make_usb_rig(
        STREAM_ENDPOINT | {"buffer_bytes": 8192, "deadline_s": 10},
        make_endpoint("bulk", 0x82, when_empty="short"),
        workload={"in": {"duty": 0.5}},
    )
    for agent_name in ("sarsa", "urgent-first", "edf"):
        assert hwctl.run(rig, agent=agent_name, duration=20).metrics["lost_bytes"] == 0


def test_continuous_endpoint_with_small_buffer_loses_no_data():
    rig = make_usb_rig(STREAM_ENDPOINT | {"buffer_bytes": 64, "continuous": True}, make_endpoint("busy", 0x82))
    metrics = hwctl.run(rig, agent=make_constant_agent([("busy", 19)]), duration=2).metrics
    assert metrics["lost_bytes"] == 0
    assert metrics["in.verified_bytes"] == pytest.approx(6e5, rel=0.02)


def test_device_model_handles_sequences_control_and_write():
    replies = []
    with hwctl.open_backend(make_board_rig(), workload=Pipes({"replies": replies.append})) as host:
        host.reset()
        assert host.control(0xC0, STATUS_REQUEST, data_or_length=1) == b"\1"
        with pytest.raises(Stall):
            host.control(0x40, 9)
        host.write("commands", b"again")
        with pytest.raises(hwctl.InputError, match="not an OUT endpoint"):
            host.write("in", b"x")
        assert sum(host.step().observation.moved_bytes[0] for _ in range(30)) > 0
    assert replies == [b"HI", b"AGAIN"]
    assert not host.get_model("board").streaming


def test_write_clears_stall_and_does_not_starve_streams_while_blocked():
    class BoundedBufferModel(BoardModel):
        free_bytes = 1000

        @override
        def room(self, endpoint):
            return self.free_bytes

    rig = make_board_rig(BoundedBufferModel, faults=[{"stall": "commands", "at_s": 0}])
    replies = []
    with hwctl.open_backend(rig, workload=Pipes({"replies": replies.append})) as host:
        host.reset()
        host.step(hwctl.build_agent(rig).act(host.step().observation))
        host.write("commands", b"once")
        host.get_model("board").free_bytes = 0
        with pytest.raises(hwctl.BackendError, match="accepted no data for 5 s, at offset 4"):
            host.write("commands", b"never")
        metrics = host.step().metrics.summary()
        host.get_model("board").free_bytes = 1000
    assert replies == [b"HI", b"ONCE"]
    assert metrics["lost_bytes"] == 0
    assert metrics["in.verified_bytes"] > 4.9 * 3e5


def test_default_model_streams_until_stop_and_buffers_are_drained():
    endpoint_tables = [
        make_endpoint(endpoint_name, 0x81 + index, rate_bytes_per_s=7e5, buffer_bytes=4 << 20)
        for index, endpoint_name in enumerate("ab")
    ]
    rig = make_usb_rig(
        *endpoint_tables, device={"start": [{"request": START_REQUEST}], "stop": [{"request": STOP_REQUEST}]}
    )
    metrics = hwctl.run(rig, duration=10).metrics
    assert metrics["a.moved_bytes"] == pytest.approx(7e6, rel=0.002)
    assert metrics["b.moved_bytes"] == pytest.approx(7e6, rel=0.002)
    with hwctl.open_backend(rig) as host:
        host.reset()
        host.control(0x40, STOP_REQUEST)
        assert not host.get_model("board").streaming


def test_overflow_without_counter_is_reported_as_possible_loss():
    rig = make_usb_rig(make_endpoint("in", 0x81, rate_bytes_per_s=3e5, buffer_bytes=1024), system={"window_frames": 16})
    run = hwctl.run(rig, steps=4, out="run")
    assert run.metrics["lost_bytes"] > 0
    assert ("possible loss", "in") in list_events(run)


@pytest.mark.parametrize("seed", range(5))
def test_sarsa_exploration_causes_no_loss_in_lossless_capture(seed):
    rig = make_usb_rig(make_endpoint("a", 0x81, rate_bytes_per_s=5e5, buffer_bytes=8192), make_endpoint("b", 0x82))
    metrics = hwctl.run(rig, seed=seed, duration=10).metrics
    assert metrics["lost_bytes"] == 0
    assert metrics["doubts"] == 0


def test_invalid_action_stops_device_and_next_step_restarts_it():
    with hwctl.open_backend(make_board_rig()) as host:
        host.reset()
        with pytest.raises(hwctl.ActionError):
            host.step([("in", 99)])
        assert not host.get_model("board").streaming
        step = host.step()
        assert all(step.observation.up)
        assert step.metrics.doubts == 2
        assert host.get_model("board").streaming


def test_stall_is_cleared_and_unplugged_device_is_restarted():
    fault_tables = [{"stall": "in", "at_s": 0.5}, {"unplug": "board", "at_s": 1, "for_s": 0.9}]
    run = hwctl.run(make_board_rig(faults=fault_tables), duration=3, out="run")
    assert list_events(run) == [
        ("stall", "in"),
        ("possible loss", "in"),
        ("unplugged", "board"),
        ("possible loss", "in"),
        ("possible loss", "replies"),
        ("waiting", "board"),
        ("restarted", "board"),
    ]
    assert run.metrics["in.moved_bytes"] == pytest.approx(6e5, rel=0.03)
    assert run.metrics["in.verified_bytes"] == run.metrics["in.moved_bytes"]


def test_persistent_stall_fails_run():
    class StallingModel(DeviceModel):
        @override
        def room(self, endpoint):
            raise Stall

    endpoint = make_endpoint("out", 2, rate_bytes_per_s=1e4)
    rig = make_usb_rig(endpoint, backend={"sim": {"models": {"board": StallingModel}}})
    with pytest.raises(hwctl.BackendError, match='"out" has failed for 3 s, at offset 0'):
        hwctl.run(rig, out="run")
    assert list_events(hwctl.load_run("run")) == [("possible repeat", "out"), ("stall", "out")]


def test_partial_writes_deliver_every_byte_exactly_once():
    received_chunks = []

    class SmallBufferModel(DeviceModel):
        @override
        def room(self, endpoint):
            return 100 if len(received_chunks) % 2 else 200

        @override
        def receive(self, endpoint, data):
            received_chunks.append(data)

    sent_data = bytes(range(251)) * 40
    rig = make_usb_rig(make_endpoint("out", 2), backend={"sim": {"models": {"board": SmallBufferModel}}})
    hwctl.run(rig, workload=Pipes({}, {"out": sent_data}))
    assert b"".join(received_chunks) == sent_data


@pytest.mark.full
def test_capture_memory_does_not_grow_with_duration():
    def measure_peak_bytes(duration_s):
        tracemalloc.start()
        hwctl.run("usb", workload=Pipes({"samples": len}), duration=duration_s, out=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(1)  # Warm up, so that imports are not measured.
    assert measure_peak_bytes(40) < measure_peak_bytes(4) + 50_000


def test_usb_run_does_not_import_numba():
    script_source = (
        "import sys, hwctl, hwctl.backends.usb.hardware.pyusb; hwctl.run('usb', steps=2); print('numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script_source], text=True) == "False\n"
