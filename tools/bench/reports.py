"""Measure the time, memory and output size of `hwctl report` for a run of 100,000 steps in each domain."""

import tempfile
from functools import partial
from pathlib import Path

import hwctl
from hwctl.cli.display import print_table
from tools.bench.commands import measure_peak_memory_mb
from tools.bench.timing import time_call

RUN_ARGUMENTS_BY_DOMAIN = {
    "edge": {"agent": "rule"},
    "mesh": {"set": {"system.period_s": 0.2}},
    "quantum": {"agent": "value-density"},
    "usb": {},
}

if __name__ == "__main__":
    rows = []
    for domain, run_arguments in RUN_ARGUMENTS_BY_DOMAIN.items():
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            hwctl.run(domain, steps=100_000, out=directory / "run", **run_arguments)
            memory_mb, time_s = time_call(partial(measure_peak_memory_mb, "report run --force", directory), repeats=3)
            sizes = [f"{(directory / name).stat().st_size / 1e6:.2f} MB" for name in ("run/steps.jsonl", "report.html")]
            rows.append([domain, *sizes, f"{time_s:.1f} s", f"{memory_mb:.0f} MB"])
    print_table("The median of three", ("", "steps", "page", "time", "peak memory"), rows)
