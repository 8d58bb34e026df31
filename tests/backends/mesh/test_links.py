"""Tests of how a mesh peer measures the cost of its links with probe messages."""

import pytest

from hwctl.backends.mesh.links import MeasuredLinks


@pytest.mark.parametrize("task_bytes", [0, 500_000], ids=["idle", "busy"])
def test_probes_measure_delay_and_throughput(task_bytes):
    links = MeasuredLinks()
    now_s = 0.0
    for preceding_bytes in (0, task_bytes) * 10:
        now_s += 2
        [probe] = links.create_probes("b", preceding_bytes, now_s)
        assert links.create_probes("b", 200_000, now_s) == []  # At most one probe is pending.
        links.on_probe_response("b", probe.id, now_s + 0.03 + (preceding_bytes + len(probe.payload)) / 1e6)
    assert links.get_cost("b").s_per_byte == pytest.approx(1e-6)
    assert links.get_cost("b").delay_s == pytest.approx(0.03)
