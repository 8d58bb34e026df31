"""A comparison of the simulator with the QEMU guest's UHCI host controller.

The guest's clock counts instructions, so the load on the host machine does not affect the results.
"""

from typing import override

import pytest

import hwctl
from tests.backends.usb.guest.gadgets import parametrize_backends
from tests.support.usb_rigs import make_endpoint

TRANSACTIONS_PER_FRAME = {"ftdi-1": 2, "ftdi-2": 5, "ftdi-3": 12}


class FixedMixAgent(hwctl.Agent):
    @override
    def act(self, observation):
        return list(TRANSACTIONS_PER_FRAME.items())


@parametrize_backends
def test_endpoint_throughput_matches_simulator(backend):
    endpoint_names = list(TRANSACTIONS_PER_FRAME)
    device_tables = [
        {
            "id": "0403:6001",
            "name": endpoint_name,
            "serial": endpoint_name,
            "endpoints": [make_endpoint(endpoint_name, 2)],
        }
        for endpoint_name in endpoint_names
    ]
    overrides = {
        "system": {"devices": device_tables, "window_frames": 32},
        "workload": {endpoint_name: {} for endpoint_name in endpoint_names},
        f"backend.{backend}.generate": True,
    }
    sim_metrics = hwctl.run("usb", backend="sim", agent=FixedMixAgent, duration=1, set=overrides).metrics
    real_metrics = hwctl.run("usb", backend=backend, agent=FixedMixAgent, duration=1, set=overrides).metrics
    # The emulated controller fits 20 packets in a frame, where a physical one fits 19.
    assert real_metrics["throughput_bytes_per_s"] == pytest.approx(sim_metrics["throughput_bytes_per_s"], rel=0.06)
    for metrics in (sim_metrics, real_metrics):
        moved_bytes = [metrics[f"{endpoint_name}.moved_bytes"] for endpoint_name in endpoint_names]
        byte_fractions = [size_bytes / sum(moved_bytes) for size_bytes in moved_bytes]
        assert byte_fractions == pytest.approx([2 / 19, 5 / 19, 12 / 19], abs=0.02)
