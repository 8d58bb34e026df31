"""Tests that a `RunContext` does not affect later runs, and that commands reject backends that lack a feature."""

import pytest

import hwctl
from hwctl.core.backend import RunContext
from hwctl.domains.usb import Pipes
from tests.support.usb_rigs import make_endpoint, make_usb_rig

RIG = make_usb_rig(make_endpoint("in", 0x81))


def run_one_step(backend, context=None):
    backend.reset(horizon=hwctl.Horizon(steps=1), context=context)
    return backend.step([("in", 4)]).metrics.moved_bytes["in"]


def test_discard_mode_does_not_affect_next_run():
    received_data = bytearray()
    backend = hwctl.open_backend(RIG, workload=Pipes({"in": received_data.extend}))
    assert run_one_step(backend, RunContext(output_mode="discard")) > 0
    assert received_data == b""
    assert run_one_step(backend) == len(received_data) > 0


def test_event_callback_does_not_receive_next_run():
    events = []
    backend = hwctl.open_backend(RIG, workload=Pipes({"in": "capture.bin"}), force=True)
    run_one_step(backend, RunContext(on_event=events.append))
    run_one_step(backend)
    assert [event.kind for event in events] == ["capturing simulated data"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (lambda: hwctl.deploy("usb"), "has no daemons to deploy"),
        (lambda: hwctl.status("usb"), "has no daemons to monitor"),
        (lambda: hwctl.init("edge", device="1209:0001"), "does not support --device"),
    ],
    ids=["deploy", "status", "init"],
)
def test_command_rejects_backend_without_its_protocol(command, message):
    with pytest.raises(hwctl.InputError, match=message):
        command()
