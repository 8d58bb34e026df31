"""A benchmark that compares the task overhead of hwctl's daemon (encrypted) and Dask distributed (unencrypted)."""

import logging
from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import hwctl
from hwctl.cli.display import print_table
from tools.bench.timing import time_call

SOAK_BURST_SIZE = 10_000


class BenchmarkCase(NamedTuple):
    label: str
    worker_count: int
    payload: Any
    task_count: int


class Measurement(NamedTuple):
    round_trip_s: float
    tasks_per_s: float
    peak_memory_text: str = "-"


CASES = [
    BenchmarkCase("no-op, 1 worker", 1, 0, 50_000),
    BenchmarkCase("no-op, 2 workers", 2, 0, 50_000),
    BenchmarkCase("200 kB, 2 workers", 2, bytes(range(200)) * 1000, 1000),
]


def build_rig_overrides(worker_count: int) -> dict[str, Any]:
    return {
        "system.nodes": [{"id": "only", "service_rate": 1, "arrival_rate": 0, "workers": worker_count}],
        "backend.zmq": {"handlers": {"echo": "copy:copy"}, "generate": False},
    }


def measure_executor(run_task: Callable[[], Any], run_burst: Callable[[], list[Any]], payload: Any) -> Measurement:
    """Return the median duration of `run_task`, and the median tasks per second of `run_burst`.

    `run_task` runs one task. `run_burst` runs many and returns their results, each of which must equal `payload`.
    """
    _, round_trip_s = time_call(run_task, 200)
    results, burst_s = time_call(run_burst, 3)
    if any(result != payload for result in results):
        raise AssertionError("a result differs from its payload")
    return Measurement(round_trip_s, len(results) / burst_s)


def read_peak_rss_bytes(pid: int) -> int:
    _, _, text_after_key = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")
    peak_kib, *_ = text_after_key.split()
    return int(peak_kib) * 1024


def measure_hwctl(worker_count: int, payload: Any, task_count: int) -> Measurement:
    with hwctl.open_backend("edge", "zmq", set=build_rig_overrides(worker_count)) as backend:
        backend.reset()
        with hwctl.Client(backend.client_config) as client:

            def run_burst() -> list[Any]:
                futures = [client.submit("echo", payload) for _ in range(task_count)]
                return [future.result() for future in futures]

            measurement = measure_executor(lambda: client.submit("echo", payload).result(), run_burst, payload)
        [daemon] = [child for child in psutil.Process().children() if "daemon" in child.cmdline()]
        return measurement._replace(peak_memory_text=f"{read_peak_rss_bytes(daemon.pid) / 1e6:.0f} MB")


def measure_dask(worker_count: int, payload: Any, task_count: int) -> Measurement:
    from distributed import Client

    client_options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    with Client(n_workers=worker_count, threads_per_worker=1, **client_options) as client:

        def run_burst() -> list[Any]:
            return client.gather(client.map(copy, [payload] * task_count, pure=False))

        return measure_executor(lambda: client.submit(copy, payload, pure=False).result(), run_burst, payload)


def run_soak_test(task_count: int = 1_000_000, sample_count: int = 10) -> float:
    """Run many tasks, and return the throughput in tasks per second.

    To reveal leaks, print each process's memory and open file count at `sample_count` points during the run.
    """
    tasks_per_sample = task_count // sample_count
    rows = []
    total_s = 0.0
    with hwctl.open_backend("edge", "zmq", set=build_rig_overrides(1)) as backend:
        backend.reset()
        with hwctl.Client(backend.client_config) as client:

            def run_bursts() -> None:
                for _ in range(tasks_per_sample // SOAK_BURST_SIZE):
                    futures = [client.submit("echo", value) for value in range(SOAK_BURST_SIZE)]
                    if [future.result() for future in futures] != list(range(SOAK_BURST_SIZE)):
                        raise AssertionError("a result differs from its payload")
                    del futures  # Otherwise, the client's peak memory would include two bursts.

            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            for sample_index in range(sample_count):
                _, elapsed_s = time_call(run_bursts)
                total_s += elapsed_s
                usage_cells = [
                    f"{process.memory_info().rss / 1e6:.1f} MB, {process.num_fds()}" for process in processes
                ]
                rows.append((f"{(sample_index + 1) * tasks_per_sample:,}", *usage_cells))
    print_table("Memory and open files", ("tasks", "client", "daemon", "worker"), rows)
    return task_count / total_s


def format_row(label: str, executor_name: str, measurement: Measurement) -> tuple[str, ...]:
    round_trip_text = f"{measurement.round_trip_s * 1e3:.2f} ms"
    return label, executor_name, round_trip_text, f"{measurement.tasks_per_s:,.0f}", measurement.peak_memory_text


def main() -> None:
    print(f"A million tasks ran at {run_soak_test():,.0f} per second.")
    # hwctl runs first, because Dask changes the malloc settings in the environment of every later process.
    hwctl_measurements = [measure_hwctl(case.worker_count, case.payload, case.task_count) for case in CASES]
    rows = []
    for case, hwctl_measurement in zip(CASES, hwctl_measurements, strict=True):
        dask_measurement = measure_dask(case.worker_count, case.payload, max(case.task_count // 25, 200))
        round_trip_ratio = dask_measurement.round_trip_s / hwctl_measurement.round_trip_s
        throughput_ratio = hwctl_measurement.tasks_per_s / dask_measurement.tasks_per_s
        rows.append(format_row(case.label, "hwctl", hwctl_measurement))
        rows.append(format_row(case.label, "Dask", dask_measurement))
        rows.append((case.label, "ratio", f"{round_trip_ratio:.0f}", f"{throughput_ratio:.0f}", ""))
    headings = ("tasks", "", "round trip", "tasks per second", "daemon's peak memory")
    print_table("On loopback", headings, rows, text_column_count=2)


if __name__ == "__main__":
    main()
