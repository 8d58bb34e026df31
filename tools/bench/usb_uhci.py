"""A benchmark of the pyusb backend on the test VM's emulated UHCI controller.

It measures the throughput and each endpoint's share of it. The baseline makes one pyusb call per packet.
"""

import os
import sys
from pathlib import Path
from time import perf_counter
from typing import override

import hwctl
from hwctl.cli.display import print_table

MAX_THROUGHPUT_BYTES_PER_S = 1_280_000
TRANSACTIONS_PER_FRAME = {"ftdi-1": 2, "ftdi-2": 5, "ftdi-3": 12}
DURATION_S = 2.0


class FixedMixAgent(hwctl.Agent):
    """An agent whose action is constant: it allocates `TRANSACTIONS_PER_FRAME[name]` transactions to each endpoint."""

    @override
    def act(self, observation: object) -> list[tuple[str, float]]:
        return list(TRANSACTIONS_PER_FRAME.items())


def measure_baseline_throughput() -> float:
    """Return the bytes per second of a loop that writes one packet per pyusb call."""
    import usb.core
    import usb.util

    devices = list(usb.core.find(find_all=True, idVendor=0x0403))
    moved_bytes = 0
    start_s = perf_counter()
    while perf_counter() - start_s < DURATION_S / 4:
        moved_bytes += sum(device.write(0x02, bytes(64)) for device in devices)
    throughput_bytes_per_s = moved_bytes / (perf_counter() - start_s)
    for device in devices:
        usb.util.dispose_resources(device)
    return throughput_bytes_per_s


def measure_agent(agent: str | type[FixedMixAgent], window_frames: int, baseline_bytes_per_s: float) -> list[str]:
    """Run `agent` on the pyusb backend, and return a table row with its throughput and its share error.

    The share error is the largest difference between an endpoint's fraction of the transferred bytes and its fraction
    of `TRANSACTIONS_PER_FRAME`. It is omitted for `sarsa`, which chooses its own shares.
    """
    endpoint_fields = {"address": 0x02, "packet_bytes": 64}
    device_tables = [
        {
            "id": "0403:6001",
            "name": endpoint_name,
            "serial": endpoint_name,
            "endpoints": [endpoint_fields | {"name": endpoint_name, "weight": weight}],
        }
        for endpoint_name, weight in TRANSACTIONS_PER_FRAME.items()
    ]
    overrides = {
        "system": {"devices": device_tables, "window_frames": window_frames},
        "workload": {endpoint_name: {} for endpoint_name in TRANSACTIONS_PER_FRAME},
        "backend.pyusb.generate": True,
    }
    metrics = hwctl.run("usb", backend="pyusb", agent=agent, duration=DURATION_S, set=overrides).metrics
    throughput_bytes_per_s = metrics["throughput_bytes_per_s"]
    total_bytes = sum(metrics[f"{endpoint_name}.moved_bytes"] for endpoint_name in TRANSACTIONS_PER_FRAME)
    total_transactions = sum(TRANSACTIONS_PER_FRAME.values())
    max_share_error = max(
        abs(metrics[f"{endpoint_name}.moved_bytes"] / total_bytes - transaction_count / total_transactions)
        for endpoint_name, transaction_count in TRANSACTIONS_PER_FRAME.items()
    )
    return [
        agent if isinstance(agent, str) else "2:5:12",
        str(window_frames),
        f"{throughput_bytes_per_s:,.0f}",
        f"{throughput_bytes_per_s / MAX_THROUGHPUT_BYTES_PER_S:.1%}",
        f"{throughput_bytes_per_s / baseline_bytes_per_s:.1f}",
        "-" if agent == "sarsa" else f"{max_share_error * 100:.1f}",
    ]


def main() -> None:
    """Benchmark USB throughput on an emulated UHCI host controller, and print the results.

    The benchmark must run in the test VM. Unless the command-line argument is `in-guest`, this function starts the VM
    and runs this module there with that argument.
    """
    if sys.argv[1:] != ["in-guest"]:
        runner_path = Path(__file__).parents[1] / "usb_vm" / "run"
        os.execv(runner_path, [runner_path, "--uhci", "python", "-m", __spec__.name, "in-guest"])
    baseline_bytes_per_s = measure_baseline_throughput()
    rows = [
        measure_agent(agent, window_frames, baseline_bytes_per_s)
        for agent in (FixedMixAgent, "sarsa")
        for window_frames in (8, 32, 64)
    ]
    print_table(
        f"The baseline of one call per packet transfers {baseline_bytes_per_s:,.0f} bytes per second",
        ("mix", "window", "bytes per second", "of the maximum", "times the baseline", "max share error (points)"),
        rows,
    )


if __name__ == "__main__":
    main()
