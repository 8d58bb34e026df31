"""Measure the speed and peak memory of `hwctl run usb` when it captures a simulated minute and a simulated hour."""

import tempfile
from functools import partial
from pathlib import Path

from hwctl.cli.display import print_table
from tools.bench.commands import measure_peak_memory_mb
from tools.bench.timing import time_call


def measure_capture(duration_s: int) -> list[str]:
    """Run `hwctl run usb` for `duration_s` simulated seconds, writing one endpoint's data to a file.

    Return a table row with the speed relative to real time, the peak memory and the sizes of the output files.
    """
    with tempfile.TemporaryDirectory() as directory:
        command = f"run usb --duration {duration_s} --set workload.samples.file=samples.bin --out run"
        peak_memory_mb, elapsed_s = time_call(partial(measure_peak_memory_mb, command, Path(directory)))
        file_size_cells = [
            f"{Path(directory, file_name).stat().st_size / 1e6:,.0f} MB"
            for file_name in ("samples.bin", "run/steps.jsonl")
        ]
    return [f"{duration_s:,} s", f"{duration_s / elapsed_s:.0f}", f"{peak_memory_mb:.0f} MB", *file_size_cells]


if __name__ == "__main__":
    rows = [measure_capture(duration_s) for duration_s in (60, 3600)]
    print_table("sarsa on usb, recorded", ("run", "times real time", "peak memory", "capture", "steps"), rows)
