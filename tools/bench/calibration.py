"""A benchmark of calibration: fit a rig to one live run, then predict new live runs of a different agent."""

import json
import subprocess
import sys
import tempfile
import tomllib
from contextlib import chdir
from pathlib import Path
from statistics import fmean

import tomli_w

import hwctl
from hwctl.cli.display import print_table
from tests.support import miscalibrated_rigs

USB_VM_DIRECTORY = Path(__file__).resolve().parents[1] / "usb_vm"
LIVE_DURATION_S = 60
VALIDATION_SEEDS = (101, 102)
PREDICTION_SEEDS = range(200, 220)
ORIGINAL_RIG_PATH = "original.toml"
FITTED_RIG_PATH = "fitted.toml"


def predict_metric(rig: str, agent: str, metric: str, duration_s: float | None) -> float:
    [sweep_point] = hwctl.compare(rig, agents=[agent], seeds=PREDICTION_SEEDS, duration=duration_s).points
    return sweep_point.agents[agent][metric].mean


def build_row(case_name: str, agent: str, metric: str, live_value: float, duration_s: float | None = None) -> list[str]:
    """Return a table row that compares `live_value`, a measured value of `metric`, with two simulated predictions.

    One prediction uses the original rig, and the other uses the calibrated rig. The row shows each prediction's error.
    For a fidelity metric, the error is `predicted - live`. For other metrics, it is a percentage of `live_value`.
    """
    row = [case_name, agent, metric, f"{live_value:.4g}"]
    for rig_path in (ORIGINAL_RIG_PATH, FITTED_RIG_PATH):
        predicted_value = predict_metric(rig_path, agent, metric, duration_s)
        if "fidelity" in metric:
            row.append(f"{predicted_value - live_value:+.3f}")
        else:
            row.append(f"{predicted_value / live_value - 1:+.1%}")
    return row


def benchmark_daemons(domain: str, calibration_agent: str, validation_agent: str) -> list[str]:
    miscalibrated_rigs.write_rig(domain, ORIGINAL_RIG_PATH)
    run = miscalibrated_rigs.run_live(
        domain, ORIGINAL_RIG_PATH, agent=calibration_agent, duration=LIVE_DURATION_S, out="run"
    )
    hwctl.calibrate(run, out=FITTED_RIG_PATH)
    validation_runs = [
        miscalibrated_rigs.run_live(
            domain, FITTED_RIG_PATH, agent=validation_agent, duration=LIVE_DURATION_S, seed=seed
        )
        for seed in VALIDATION_SEEDS
    ]
    mean_latency_s = fmean(run.metrics["mean_latency_s"] for run in validation_runs)
    return build_row(domain, validation_agent, "mean_latency_s", mean_latency_s, LIVE_DURATION_S)


def benchmark_quantum() -> list[str]:
    builtin_rig = hwctl.load_rig("quantum")
    nodes = [
        {
            "id": node.id,
            "qubits": node.qubits,
            "gate_error": [2 * gate_error for gate_error in node.gate_error],
            "readout_error": 0.04,
        }
        for node in builtin_rig.system.nodes
    ]
    rig_tables = {"system": {"nodes": nodes}, "workload": {"tasks": 200, "widths": [2, 3, 5, 7], "work_s": 3}}
    Path(ORIGINAL_RIG_PATH).write_text(
        tomli_w.dumps({"domain": "quantum", **rig_tables, "backend": builtin_rig.backend_options})
    )
    hwctl.calibrate(hwctl.run(ORIGINAL_RIG_PATH, backend="qiskit", agent="edf", out="run"), out=FITTED_RIG_PATH)
    validation_runs = [
        hwctl.run(FITTED_RIG_PATH, backend="qiskit", agent="best-fidelity", seed=seed) for seed in VALIDATION_SEEDS
    ]
    mean_fidelity = fmean(run.metrics["mean_fidelity"] for run in validation_runs)
    return build_row("quantum", "best-fidelity", "mean_fidelity", mean_fidelity)


def benchmark_usb(case_name: str, vm_options: list[str], tables: dict[str, object], duration_s: float) -> list[str]:
    def measure_throughput_in_vm(rig_path: str, agent_name: str, run_name: str) -> float:
        # The run is recorded inside the VM and copied afterwards, since the shared directory slows down with host load.
        command = (
            f"hwctl run {rig_path} --backend pyusb --agent {agent_name} --duration {duration_s} "
            f"--out /run/{run_name} --json"
        )
        script = f"{command} && cp -r /run/{run_name} ."
        output = subprocess.check_output([USB_VM_DIRECTORY / "run", *vm_options, "sh", "-c", script])
        return json.loads(output)["metrics"]["throughput_bytes_per_s"]

    Path(ORIGINAL_RIG_PATH).write_text(
        tomli_w.dumps({"domain": "usb", **tables, "backend": {"pyusb": {"generate": True}}})
    )
    measure_throughput_in_vm(ORIGINAL_RIG_PATH, "round-robin", "run")
    hwctl.calibrate("run", out=FITTED_RIG_PATH)
    throughput_bytes_per_s = measure_throughput_in_vm(FITTED_RIG_PATH, "max-weight", "validation")
    return build_row(case_name, "max-weight", "throughput_bytes_per_s", throughput_bytes_per_s, duration_s)


def benchmark_uhci(window_frames: int) -> list[str]:
    devices = [
        {
            "id": "0403:6001",
            "name": device_name,
            "serial": device_name,
            "endpoints": [{"name": device_name, "address": 2, "packet_bytes": 64, "weight": weight}],
        }
        for weight, device_name in enumerate(("ftdi-1", "ftdi-2", "ftdi-3"), 1)
    ]
    rig_tables = {
        "system": {"devices": devices, "call_s": 5e-5, "window_frames": window_frames},
        "workload": {device["name"]: {} for device in devices},
    }
    return benchmark_usb(f"usb, UHCI, {window_frames} frames", ["--uhci"], rig_tables, duration_s=4)


def benchmark_gadget() -> list[str]:
    system_table = tomllib.loads((USB_VM_DIRECTORY / "rig.toml").read_text())["system"]
    return benchmark_usb("usb, gadget", [], {"system": system_table}, duration_s=10)


CASES = {
    "edge": lambda: benchmark_daemons("edge", "solver", "rule"),
    "mesh": lambda: benchmark_daemons("mesh", "earliest-finish", "two-choices"),
    "quantum": benchmark_quantum,
    "uhci-8": lambda: benchmark_uhci(8),
    "uhci-32": lambda: benchmark_uhci(32),
    "board": benchmark_gadget,
}


def main() -> None:
    rows = []
    for case_name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            rows.append(CASES[case_name]())
    headings = ("", "agent", "metric", "live", "before", "after")
    print_table("Simulator error against new live runs", headings, rows, text_column_count=3)


if __name__ == "__main__":
    main()
