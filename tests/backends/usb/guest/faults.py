"""Tests of recovery from stalls, disconnects, SIGINT and slow data consumers, on the QEMU guest's USB devices."""

import os
import signal
import subprocess
import threading
import time

import pytest

import hwctl
from hwctl.core.backend import RunContext
from hwctl.domains.usb import Pipes
from tests.backends.usb.guest.gadgets import (
    COUNTER_OPTIONS,
    is_counter_sequence,
    make_board_rig,
    parametrize_backends,
    read_start_stop_counts,
    step_until,
)

CONTINUOUS_OPTIONS = COUNTER_OPTIONS | {"continuous": True, "rate_bytes_per_s": 2e5}
parametrize_transfer_modes = pytest.mark.parametrize(
    ("backend", "endpoint_options"),
    [("pyusb", COUNTER_OPTIONS), ("libusb", COUNTER_OPTIONS), ("libusb", CONTINUOUS_OPTIONS)],
    ids=["pyusb", "libusb", "continuous"],
)


def halt_endpoint(host, address):
    """Halt an endpoint by sending SET_FEATURE(ENDPOINT_HALT)."""
    host.control(0x02, 3, 0, address)


@parametrize_transfer_modes
def test_stall_is_cleared_and_reported_with_offset(backend, endpoint_options):
    captured_data = bytearray()
    events = []
    rig = make_board_rig(fast=endpoint_options)
    with hwctl.open_backend(rig, backend, workload=Pipes({"fast": captured_data.extend})) as host:
        host.reset(context=RunContext(on_event=events.append))
        step_until(host, lambda: len(captured_data) > 10_000)
        halt_endpoint(host, 0x81)
        step_until(host, lambda: len(events) > 1 and len(captured_data) > events[0].details["offset"] + 10_000)
    stall_event, loss_event, *_ = events
    assert stall_event.kind == "stall"
    assert loss_event.kind == "possible loss"
    assert is_counter_sequence(captured_data[: loss_event.details["offset"]])


@parametrize_backends
def test_stalled_out_endpoint_receives_command_exactly_once(backend):
    echoed_data = bytearray()
    events = []
    endpoint_halted = threading.Event()

    def iter_commands():
        endpoint_halted.wait()
        yield b"once"

    pipes = Pipes({"echo": echoed_data.extend}, {"commands": iter_commands()})
    with hwctl.open_backend(make_board_rig(commands={}, echo={}), backend, workload=pipes) as host:
        host.reset(context=RunContext(on_event=events.append))
        halt_endpoint(host, 0x02)
        endpoint_halted.set()
        step_until(host, lambda: echoed_data)
    assert echoed_data == b"once"
    assert [event.kind for event in events] == ["possible repeat", "stall"]


@parametrize_backends
def test_existing_halt_is_cleared_by_start_sequence_and_write(backend):
    with hwctl.open_backend(make_board_rig(commands={}), backend) as host:
        host.reset()
        halt_endpoint(host, 0x02)
    echoed_data = bytearray()
    rig = make_board_rig({"start": [{"endpoint": "commands", "data": "31"}]}, commands={}, echo={})
    with hwctl.open_backend(rig, backend, workload=Pipes({"echo": echoed_data.extend})) as host:
        host.reset()
        halt_endpoint(host, 0x02)
        host.write("commands", b"2")
        step_until(host, lambda: len(echoed_data) > 1)
    assert echoed_data == b"12"


@parametrize_transfer_modes
def test_unplugged_device_is_reconnected_and_restarted(backend, endpoint_options):
    captured_data = bytearray()
    events = []
    rig = make_board_rig(fast=endpoint_options)
    with hwctl.open_backend(rig, backend, workload=Pipes({"fast": captured_data.extend})) as host:
        host.reset(context=RunContext(on_event=events.append))
        step_until(host, lambda: len(captured_data) > 10_000)
        with subprocess.Popen("usb-plug board off; sleep 1; usb-plug board on", shell=True):
            step_until(host, lambda: events and events[-1].kind == "restarted")
        restart_offset = [event.details["offset"] for event in events if event.kind == "possible loss"][-1]
        step = step_until(host, lambda: len(captured_data) > restart_offset + 10_000)
    assert step.metrics.summary()["lost_bytes"] is None
    assert "unplugged" in [event.kind for event in events]
    assert is_counter_sequence(captured_data[restart_offset:])
    assert is_counter_sequence(captured_data[:10_000])


@parametrize_transfer_modes
def test_sigint_stops_device_without_gap_in_capture(backend, endpoint_options):
    for delay_s in (0.2, 0.23, 0.27):
        captured_data = bytearray()
        start_count, stop_count = read_start_stop_counts()

        def capture_and_schedule_sigint(chunk, captured_data=captured_data, delay_s=delay_s):
            if not captured_data:
                threading.Timer(delay_s, os.kill, (os.getpid(), signal.SIGINT)).start()
            captured_data.extend(chunk)

        pipes = Pipes({"fast": capture_and_schedule_sigint})
        with pytest.raises(KeyboardInterrupt):
            hwctl.run(make_board_rig(fast=endpoint_options), backend=backend, workload=pipes)
        assert is_counter_sequence(captured_data)
        assert read_start_stop_counts() == (start_count + 1, stop_count + 1)


@parametrize_transfer_modes
def test_slow_sink_stops_device_and_reports_offset(backend, endpoint_options):
    captured_data = bytearray()
    _, stop_count_before = read_start_stop_counts()

    def capture_slowly(chunk):
        time.sleep(0 if captured_data else 2)
        captured_data.extend(chunk)

    pipes = Pipes({"fast": capture_slowly}, max_queue_bytes=50_000)
    with pytest.raises(hwctl.BackendError, match="too slow") as exc_info:
        hwctl.run(make_board_rig(fast=endpoint_options), backend=backend, workload=pipes)
    assert f"offset {len(captured_data)}:" in str(exc_info.value)
    assert is_counter_sequence(captured_data)
    _, stop_count_after = read_start_stop_counts()
    assert stop_count_after == stop_count_before + 1
