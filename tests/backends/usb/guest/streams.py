"""Tests of data transfer to and from the emulated USB devices in the QEMU guest."""

import os
import time
from pathlib import Path
from typing import override

import pytest

import hwctl
from hwctl.domains.usb import Pipes
from hwctl.testing import check_backend
from tests.backends.usb.guest.gadgets import (
    COUNTER_OPTIONS,
    is_counter_sequence,
    make_board_rig,
    make_loopback_rig,
    parametrize_backends,
    step_until,
)


@parametrize_backends
def test_backend_passes_conformance_suite(backend):
    check_backend(make_board_rig(fast=COUNTER_OPTIONS, commands={}), backend)


@parametrize_backends
def test_numbered_streams_reach_file_and_callable_intact(backend, tmp_path):
    capture_path = tmp_path / "fast.bin"
    slow_data = bytearray()
    pipes = Pipes({"fast": capture_path, "slow": slow_data.extend})
    rig = make_board_rig(fast=COUNTER_OPTIONS, slow={})
    metrics = hwctl.run(rig, backend=backend, workload=pipes, duration=1).metrics
    assert is_counter_sequence(capture_path.read_bytes())
    assert is_counter_sequence(slow_data)
    assert metrics["fast.verified_bytes"] == capture_path.stat().st_size
    assert metrics["lost_bytes"] is None  # The rig declares no counter for "slow".


@parametrize_backends
@pytest.mark.parametrize("size_bytes", [100_001, 65_536 + 1024])
def test_loopback_is_byte_exact_and_configuration_is_restored(backend, size_bytes):
    sent_data = os.urandom(size_bytes)
    received_data = bytearray()
    pipes = Pipes({"in": received_data.extend}, {"out": sent_data})
    with hwctl.open_backend(make_loopback_rig(configuration=2), backend, workload=pipes) as host:
        host.reset()
        step_until(host, lambda: len(received_data) >= size_bytes)
    assert received_data == sent_data
    assert Path("/sys/bus/usb/devices/2-1/bConfigurationValue").read_text() == "1\n"


@parametrize_backends
def test_short_packets_zero_length_packets_and_timeouts_lose_no_data(backend):
    received_data = bytearray()
    message_sizes_bytes = [1, 0, 64, 0, 128, 63, 200]
    pipes = Pipes({"scripted": received_data.extend})
    with hwctl.open_backend(make_board_rig(scripted={}), backend, workload=pipes) as host:
        host.reset()
        for size_bytes in message_sizes_bytes:
            host.control(0x40, 3, size_bytes)  # The board's SEND request.
            host.step()
        step_until(host, lambda: len(received_data) >= sum(message_sizes_bytes))
    assert received_data == b"".join(bytes(range(size_bytes)) for size_bytes in message_sizes_bytes)


@parametrize_backends
def test_commands_from_write_or_blocking_iterable_are_echoed(backend):
    def iter_messages():
        for index in range(3):
            time.sleep(0.2)
            yield b"message %d;" % index

    for sources in ({}, {"commands": iter_messages()}):
        echoed_data = bytearray()
        pipes = Pipes({"echo": echoed_data.extend}, sources)
        with hwctl.open_backend(make_board_rig(commands={}, echo={}), backend, workload=pipes) as host:
            host.reset()
            if not sources:
                for message in iter_messages():
                    host.write("commands", message)
            step_until(host, lambda echoed_data=echoed_data: len(echoed_data) >= 30)
        assert echoed_data == b"message 0;message 1;message 2;"


@parametrize_backends
def test_idle_endpoint_does_not_block_busy_endpoint(backend):
    rig = make_board_rig(scripted={"weight": 9}, fast=COUNTER_OPTIONS)
    run = hwctl.run(rig, backend=backend, duration=1.5, out=f"idle-{backend}")
    moved_bytes_by_window = [record.metrics.moved_bytes for record in run.turns()]
    assert not any(moved_bytes["scripted"] for moved_bytes in moved_bytes_by_window)
    assert sum(moved_bytes["fast"] > 4000 for moved_bytes in moved_bytes_by_window) > len(moved_bytes_by_window) / 2


@parametrize_backends
def test_no_data_is_generated_without_generate_option(backend):
    rig = make_board_rig(commands={"rate_bytes_per_s": 1000}, echo={})
    assert hwctl.run(rig, backend=backend, duration=0.3).metrics["throughput_bytes_per_s"] == 0


def test_continuous_endpoint_streams_while_agent_blocks():
    class BlockingAgent(hwctl.Agent):
        @override
        def act(self, observation):
            time.sleep(1)

    captured_data = bytearray()
    rig = make_board_rig(fast=COUNTER_OPTIONS | {"continuous": True, "rate_bytes_per_s": 1e5})
    run = hwctl.run(rig, backend="libusb", agent=BlockingAgent, workload=Pipes({"fast": captured_data.extend}), steps=2)
    ring_bytes = 16 * 3200  # 16 transfers, each with 32 ms of data.
    assert is_counter_sequence(captured_data)
    assert len(captured_data) == run.metrics["fast.verified_bytes"]
    assert len(captured_data) > 4 * ring_bytes  # That is more than two full rings for each step.
