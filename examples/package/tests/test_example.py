"""Example tests. Run them on the simulator with `pytest`, and on real daemons with `pytest --hwctl-backend zmq`."""

import pytest


def test_overloaded_node_forwards_tasks(hwctl_run):
    assert hwctl_run(steps=8).metrics["forwarded"] > 0


def test_failed_node_receives_no_tasks(hwctl_backend, hwctl_run):
    hwctl_backend.inject(step=3, node="idle")
    last_record = hwctl_run(steps=6).turns[-1]
    assert last_record.observation.up == [True, False]
    assert last_record.action.shares == {}


@pytest.mark.hwctl(backend="coarse")
def test_backend_conforms(hwctl_conformance):
    hwctl_conformance()
