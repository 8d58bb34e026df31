"""A benchmark of every command and public function.

It measures the time with a cold JIT cache, with a warm cache, and with a ten times larger input.
"""

import csv
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import astuple

import hwctl
from hwctl.cli.display import print_table
from hwctl.core import registry
from hwctl.domains.edge import Link, Node
from tests.support.processes import find_free_addresses, start_process, wait_until
from tools.bench.edge_clusters import generate_cluster
from tools.bench.timing import time_call

HWCTL_PATH = Path(sys.executable).with_name("hwctl")
LARGE_OVERRIDES = {
    "edge": ("system.nodes", 150),
    "mesh": ("system.devices", 300),
    "quantum": ("workload.tasks", 2000),
    "usb": ("run.duration_s", 600),
}
"""For each domain, the rig key and value that give ten times the built-in rig's nodes, tasks or duration."""
LEARNERS = {"edge": "tdb-ec", "mesh": "q-learning", "quantum": "ppo", "usb": "sarsa"}
STEP_COUNTS = {"edge": 2, "mesh": 5, "quantum": 100, "usb": 500}
CLUSTER_SIZES = (150, 1500)
CIRCUIT_COUNTS = {"one": 1, "ten": 10}
"""The number of circuit files in each directory."""
CIRCUIT_TEMPLATE = (
    'OPENQASM 2.0; include "qelib1.inc"; qreg q[2]; creg c[2]; ry({}) q[0]; cx q[0], q[1]; measure q -> c;'
)
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class CommandCase(NamedTuple):
    command: str
    large_command: str | None = None
    """A variant of `command` with a ten times larger input, or None if there is none."""
    compiles_kernels: bool = False
    """Whether `command` needs JIT kernels that no earlier case compiles. If so, it is timed with a cold cache too."""


class FunctionCase(NamedTuple):
    title: str
    call: Callable[[], object]
    large_call: Callable[[], object]
    """A variant of `call` with a ten times larger input."""


class Measurement(NamedTuple):
    peak_memory_mb: float
    time_s: float


def iter_command_cases(server_address: str) -> Iterator[CommandCase]:
    for command in (
        "--help",
        "list",
        "doctor",
        "init edge --force",
        "usb list",
        "deploy pair.toml",
        "status pair.toml",
    ):
        yield CommandCase(command)
    for domain in LARGE_OVERRIDES:
        yield from iter_domain_command_cases(domain)
    for domain in ("edge", "mesh"):
        size_key, _ = LARGE_OVERRIDES[domain]
        yield CommandCase(f"run {domain} --backend zmq --duration 2 --set {size_key}=5")
    yield CommandCase("run quantum --backend qiskit --set workload.tasks=20", "run quantum --backend qiskit")
    yield CommandCase(
        f"run usb --backend remote --duration 1 --set backend.remote.address={server_address}",
        f"run usb --backend remote --duration 10 --set backend.remote.address={server_address}",
    )
    yield CommandCase("run edge --shadow rule")
    plan_command, large_plan_command = (
        f"edge plan nodes-{node_count}.csv links-{node_count}.csv" for node_count in CLUSTER_SIZES
    )
    yield CommandCase(plan_command, large_plan_command, compiles_kernels=True)
    yield CommandCase("quantum run one", "quantum run ten")
    yield CommandCase("demo", compiles_kernels=True)


def iter_domain_command_cases(domain: str) -> Iterator[CommandCase]:
    """Yield the `run`, `report`, `replay`, `calibrate`, `compare` and `train` commands to time for `domain`.

    The commands must be executed in this order, because `report`, `replay` and `calibrate` read the output of `run`.
    """
    size_key, large_size = LARGE_OVERRIDES[domain]
    yield CommandCase(
        f"run {domain} --out {domain} --force",
        f"run {domain} --set {size_key}={large_size} --out {domain}-10 --force",
        compiles_kernels=True,
    )
    analysis_options = {
        "report": "--force",
        "replay": f"--agent {registry.load_domain(domain).agents[-1]}",
        "calibrate": "--out fit.toml --force",
    }
    for command_name, option_text in analysis_options.items():
        yield CommandCase(f"{command_name} {domain} {option_text}", f"{command_name} {domain}-10 {option_text}")
    yield CommandCase(f"compare {domain} --seeds 2", None if domain == "usb" else f"compare {domain} --seeds 20")
    train_command = f"train {domain} --agent {LEARNERS[domain]} --out agent.safetensors --force"
    yield CommandCase(f"{train_command} --steps 2000", f"{train_command} --steps 20000")


def iter_function_cases() -> Iterator[FunctionCase]:
    """Yield the Python calls to time: `load_rig`, `load_run`, `run` with each agent, `plan_edge` and `run_circuits`."""
    for domain, (size_key, large_size) in LARGE_OVERRIDES.items():
        load_rig = partial(hwctl.load_rig, domain)
        yield FunctionCase(f"load_rig, {domain}", load_rig, partial(load_rig, {size_key: large_size}))
        yield FunctionCase(f"load_run, {domain}", partial(read_steps, domain), partial(read_steps, f"{domain}-10"))
        step_count = STEP_COUNTS[domain]
        for agent_name in registry.list_names("agent", domain):
            run_call = partial(hwctl.run, domain, agent=agent_name, steps=step_count)
            if domain in ("edge", "mesh"):
                large_run_call = partial(run_call, set={size_key: large_size})
            else:
                large_run_call = partial(run_call, steps=10 * step_count)
            yield FunctionCase(f"run, {domain}, {agent_name}, {step_count} steps", run_call, large_run_call)
    plan_calls = [
        partial(hwctl.plan_edge, f"nodes-{node_count}.csv", f"links-{node_count}.csv") for node_count in CLUSTER_SIZES
    ]
    yield FunctionCase("plan_edge", *plan_calls)
    circuit_calls = [partial(hwctl.run_circuits, sorted(Path(directory).iterdir())) for directory in CIRCUIT_COUNTS]
    yield FunctionCase("run_circuits", *circuit_calls)


def read_steps(run_directory: str) -> list[object]:
    return list(hwctl.load_run(run_directory).turns())


def write_cluster_tables(directory: Path, node_count: int) -> None:
    cluster = generate_cluster(node_count, 100)
    for table_name, row_type, rows in (("nodes", Node, cluster.nodes), ("links", Link, cluster.links)):
        with (directory / f"{table_name}-{node_count}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([row_type.__struct_fields__, *map(astuple, rows)])


def measure_peak_memory_mb(command: str, directory: Path, **environment: str) -> float:
    """Run an hwctl command in `directory`, and return the peak RSS of its largest process.

    Keyword arguments become environment variables.
    """
    # A small intermediate process starts the command, since a child's peak includes that of the process it forked from.
    arguments = [sys.executable, "-S", "-c", PEAK_MEMORY_SCRIPT, str(HWCTL_PATH), *command.split()]
    peak_memory_kib = int(subprocess.check_output(arguments, cwd=directory, env=os.environ | environment))
    return peak_memory_kib * 1024 / 1e6


def write_inputs(directory: Path) -> None:
    """Write the files that the timed commands read: cluster CSV files, QASM circuits and a two-node deployment.

    `directory` must be the current directory.
    """
    for node_count in CLUSTER_SIZES:
        write_cluster_tables(directory, node_count)
    for directory_name, circuit_count in CIRCUIT_COUNTS.items():
        (directory / directory_name).mkdir()
        for circuit_index in range(circuit_count):
            (directory / directory_name / f"{circuit_index}.qasm").write_text(
                CIRCUIT_TEMPLATE.format(circuit_index + 1)
            )
    address_a, address_b = find_free_addresses(2)
    Path("pair.toml").write_text(f'domain = "edge"\nbackend.zmq.addresses = {{ a = "{address_a}", b = "{address_b}" }}')
    hwctl.deploy("pair.toml")


def measure_command(command: str, directory: Path, **environment: str) -> Measurement:
    """Run an hwctl command once in `directory`, and return its peak memory and duration.

    An argument that is a key of `CIRCUIT_COUNTS` names a directory, and is replaced by that directory's files.
    """
    arguments = []
    for argument in command.split():
        if argument in CIRCUIT_COUNTS:
            arguments += map(str, Path(argument).iterdir())
        else:
            arguments.append(argument)
    return Measurement(*time_call(partial(measure_peak_memory_mb, " ".join(arguments), directory, **environment)))


def measure_warm_command(command: str, directory: Path) -> Measurement:
    """Run `command` up to three times in `directory`, and return the measurement of the fastest run.

    Repeating the command excludes JIT compilation from the result. The first run's duration sets the number of runs:

    - Under 2 s: three runs.
    - From 2 s to 30 s: two runs.
    - 30 s or more: one run.
    """
    first_measurement = measure_command(command, directory)
    if first_measurement.time_s < 2:
        repeat_count = 2
    elif first_measurement.time_s < 30:
        repeat_count = 1
    else:
        repeat_count = 0
    repeat_measurements = [measure_command(command, directory) for _ in range(repeat_count)]
    return min([first_measurement, *repeat_measurements], key=lambda measurement: measurement.time_s)


def benchmark_command(case: CommandCase, directory: Path) -> list[str]:
    cold_cell = ""
    if case.compiles_kernels:
        with tempfile.TemporaryDirectory() as empty_cache_directory:
            cold_cell = f"{measure_command(case.command, directory, XDG_CACHE_HOME=empty_cache_directory).time_s:.1f} s"
    measurements = [measure_warm_command(case.command, directory)]
    if case.large_command:
        measurements.append(measure_command(case.large_command, directory))
    warm_cells = [f"{time_s:.2f} s, {peak_memory_mb:.0f} MB" for peak_memory_mb, time_s in measurements]
    return [case.command, cold_cell, *warm_cells]


def benchmark_function(case: FunctionCase) -> list[str]:
    case.call()  # Warm up.
    row = [case.title]
    for call in (case.call, case.large_call):
        _, time_s = time_call(call)
        row.append(f"{1000 * time_s:,.1f} ms")
    return row


def main() -> None:
    [server_address] = find_free_addresses(1)
    background_commands = [("daemon", f"deploy/nodes/{node_id}/daemon.toml") for node_id in "ab"]
    background_commands.append(("serve", "usb", "--set", f"backend.remote.address={server_address}"))
    with tempfile.TemporaryDirectory() as directory_name, chdir(directory_name), ExitStack() as exit_stack:
        directory = Path(directory_name)
        write_inputs(directory)
        for arguments in background_commands:
            exit_stack.enter_context(start_process(HWCTL_PATH, *arguments, stderr=subprocess.DEVNULL))
        wait_until(Path("remote-keys/controller/other.pub").exists)
        command_rows = [benchmark_command(case, directory) for case in iter_command_cases(server_address)]
        print_table("Commands, including start-up", ("hwctl ...", "cold", "warm", "ten times the size"), command_rows)
        function_rows = [benchmark_function(case) for case in iter_function_cases()]
        print_table("Functions, after a warm-up call", ("", "warm", "ten times the size"), function_rows)


if __name__ == "__main__":
    main()
