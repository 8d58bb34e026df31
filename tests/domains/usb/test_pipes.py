"""Tests of sinks and sources, through the simulator and a device model."""

import asyncio
import io
import os
import threading
import time
from pathlib import Path
from typing import override

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.backends.usb.model import DeviceModel
from hwctl.domains.usb import Pipes, Stall
from hwctl.domains.usb.host import sinks
from hwctl.domains.usb.host.sequence_numbers import generate_numbered_stream
from hwctl.domains.usb.types import CounterFormat
from tests.support.usb_rigs import list_events, make_endpoint, make_usb_rig

STREAM_ENDPOINT = make_endpoint("in", 0x81, rate_bytes_per_s=2e5, counter={})
MESSAGE_STRATEGY = st.binary(max_size=40) | st.integers(0, 900).map(lambda packet_count: bytes(16 * packet_count))


def make_recording_backend_table(transfers):
    """Return a `[backend]` table for a simulated device that appends each OUT transfer's data to `transfers`."""

    class RecordingModel(DeviceModel):
        @override
        def receive(self, endpoint, data):
            transfers.append(data)

    return {"sim": {"models": {"board": RecordingModel}}}


@given(st.lists(MESSAGE_STRATEGY, max_size=8), st.booleans())
def test_source_messages_arrive_complete_and_in_order(messages, is_paced):
    transfer_payloads = []
    out_endpoint = make_endpoint("out", 2, 16, zlp=True)
    if is_paced:
        out_endpoint["rate_bytes_per_s"] = 5e4
    rig = make_usb_rig(out_endpoint, STREAM_ENDPOINT, backend=make_recording_backend_table(transfer_payloads))
    hwctl.run(rig, workload=Pipes(sources={"out": iter(messages)}))
    received_messages = [b""]
    for payload in transfer_payloads:
        received_messages[-1] += payload
        if len(payload) % 16 or not payload:  # For a device, a short or zero-length packet ends a message.
            received_messages.append(b"")
    assert received_messages == [*messages, b""]


def test_file_source_is_paced_and_only_last_packet_is_short():
    file_content = os.urandom(2_500_001)
    transfer_payloads = []
    Path("wave.bin").write_bytes(file_content)
    rig = make_usb_rig(
        make_endpoint("out", 2, rate_bytes_per_s=5e5),
        workload={"out": {"file": "wave.bin"}},
        backend=make_recording_backend_table(transfer_payloads),
    )
    run = hwctl.run(rig)
    assert b"".join(transfer_payloads) == file_content
    assert not any(len(payload) % 64 for payload in transfer_payloads[:-1])
    assert run.metrics["throughput_bytes_per_s"] == pytest.approx(5e5, rel=0.01)
    assert run.metrics["late_fraction"] == pytest.approx(0, rel=0.01)


def test_unfinished_source_emits_unsent_event_with_offset():
    rig = make_usb_rig(make_endpoint("out", 2))
    run = hwctl.run(rig, workload=Pipes(sources={"out": bytes(10**6)}), steps=3, out="run")
    [event] = run.events()
    assert event.kind == "unsent"
    assert event.details["offset"] == run.metrics["out.moved_bytes"]


def test_source_error_fails_run_after_earlier_messages_are_sent():
    def iter_messages():
        yield b"abc"
        raise OSError("gone")

    transfer_payloads = []
    rig = make_usb_rig(make_endpoint("out", 2), backend=make_recording_backend_table(transfer_payloads))
    with pytest.raises(hwctl.BackendError, match='source of "out" stopped at offset 3: OSError: gone'):
        hwctl.run(rig, workload=Pipes(sources={"out": iter_messages()}))
    assert transfer_payloads == [b"abc"]


def test_capture_equals_stream_and_is_overwritten_only_with_force():
    rig = make_usb_rig(STREAM_ENDPOINT, workload={"in": {"file": "in.bin"}})
    moved_bytes = hwctl.run(rig, duration=1).metrics["in.moved_bytes"]
    assert moved_bytes == pytest.approx(2e5, rel=0.01)
    with pytest.raises(hwctl.InputError, match=r"in\.bin exists"):
        hwctl.run(rig, steps=1)
    hwctl.compare(rig, seeds=1, steps=2)
    hwctl.train(rig, steps=2, out="table")
    assert Path("in.bin").read_bytes() == generate_numbered_stream(CounterFormat(), 0, moved_bytes)
    assert hwctl.run(rig, steps=1, force=True).metrics["in.moved_bytes"] == Path("in.bin").stat().st_size


def test_failed_start_preserves_existing_capture_despite_force():
    class StallingModel(DeviceModel):
        @override
        def control(self, request):
            raise Stall

    Path("in.bin").write_bytes(b"old")
    rig = make_usb_rig(
        STREAM_ENDPOINT, device={"start": [{"request": 1}]}, backend={"sim": {"models": {"board": StallingModel}}}
    )
    with pytest.raises(hwctl.BackendError, match="start"):
        hwctl.run(rig, workload=Pipes({"in": "in.bin"}), force=True)
    assert Path("in.bin").read_bytes() == b"old"


def test_open_file_source_is_one_message_and_cannot_be_reused():
    transfer_payloads = []
    pipes = Pipes(sources={"out": io.BytesIO(b"a\nb\n")})
    rig = make_usb_rig(make_endpoint("out", 2), backend=make_recording_backend_table(transfer_payloads))
    hwctl.run(rig, workload=pipes)
    assert transfer_payloads == [b"a\nb\n"]
    with pytest.raises(hwctl.InputError, match="consumed by an earlier run"):
        hwctl.run(rig, workload=pipes)


def test_capture_reports_silent_device_and_fails_without_reconnect():
    rig = make_usb_rig(STREAM_ENDPOINT, workload={"in": {"duty": 0}}, faults=[{"unplug": "board", "at_s": 4}])
    with pytest.raises(hwctl.BackendError, match='did not reconnect; "in" ends at offset 0'):
        hwctl.run(rig, workload=Pipes({"in": len}), duration=5, out="run")
    assert list_events(hwctl.load_run("run"))[0] == ("silent", "board")


def test_full_disk_stops_device_and_fails_run_with_offset():
    request_codes = []

    class RequestRecordingModel(DeviceModel):
        @override
        def control(self, request):
            request_codes.append(request.request)

    command_sequences = {"start": [{"request": 1}], "stop": [{"request": 2}]}
    rig = make_usb_rig(
        STREAM_ENDPOINT, device=command_sequences, backend={"sim": {"models": {"board": RequestRecordingModel}}}
    )
    with pytest.raises(hwctl.BackendError, match='"in" stopped at offset 0: No space left'):
        hwctl.run(rig, workload=Pipes({"in": "/dev/full"}), out="run")
    run = hwctl.load_run("run")
    assert request_codes == [1, 2]
    assert run.status == "failed"
    assert list_events(run) == []


@pytest.mark.parametrize(
    ("pipes", "message"),
    [
        (Pipes({"out": "file"}), "a sink needs an IN endpoint"),
        (Pipes({"in": []}), "must be a file or callable"),
        (Pipes({"in": asyncio.sleep}), "is async"),
        (Pipes({"in": "rig.toml"}), "is the rig itself"),
        (Pipes({"in": "no/directory"}), "its directory is missing"),
        (Pipes(sources={"out": "missing"}), "No such file"),
        (Pipes({"in": __file__}, {"out": __file__}), "the file of two endpoints"),
    ],
)
def test_invalid_pipe_is_rejected_before_start(pipes, message):
    with pytest.raises(hwctl.InputError, match=message):
        hwctl.run(make_usb_rig(STREAM_ENDPOINT, make_endpoint("out", 2)), workload=pipes)


def test_slow_sink_fails_but_receives_all_queued_data():
    written_chunks = []
    unblock_event = threading.Event()

    def write_when_unblocked(data):
        unblock_event.wait()
        written_chunks.append(data)

    sink = sinks.QueuedSink("in", write_when_unblocked, max_queue_bytes=5000)
    sink.activate()
    for chunk_index in range(5):
        sink.put(bytes([chunk_index]) * 1000)
    with pytest.raises(sinks.SinkFailed):
        sink.put(b"one too many")
    unblock_event.set()
    with pytest.raises(hwctl.BackendError, match="offset 5000: it is too slow"):
        sink.close()
    assert [chunk[0] for chunk in written_chunks] == [0, 1, 2, 3, 4]


def test_blocked_sink_times_out_on_close(monkeypatch):
    monkeypatch.setattr(sinks, "FLUSH_TIMEOUT_S", 0.1)
    sink = sinks.QueuedSink("in", lambda data: time.sleep(1), max_queue_bytes=5000)
    sink.activate()
    sink.put(b"data")
    with pytest.raises(hwctl.BackendError, match="offset 0: it accepted no data"):
        sink.close()
