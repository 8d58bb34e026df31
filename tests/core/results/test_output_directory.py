import json
import os
import resource
import subprocess
from pathlib import Path

import pytest
from qiskit import QuantumCircuit

import hwctl
from hwctl.core.support.locks import lock_output_directory, lock_output_file

FOREIGN_CONTENT = '{"experiment": "no final newline"}'
RUN_FILES = ["run.json", "steps.jsonl", "events.jsonl", "shadow.json"]


def run_usb(**options):
    return hwctl.run("usb", steps=2, **options)


def compare_usb(**options):
    return hwctl.compare("usb", agents="fcfs", seeds=1, steps=2, **options)


def run_batch(**options):
    circuit = QuantumCircuit(1)
    circuit.measure_all()
    return hwctl.run_circuits(circuit, fleet="fake_manila", shots=1, **options)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        *((run_usb, name) for name in RUN_FILES),
        *((run_batch, name) for name in [*RUN_FILES, "batch.json", "circuits.zip", "results.jsonl", "jobs.jsonl"]),
        *((compare_usb, name) for name in ["trials.jsonl", "runs.csv", "means.csv", "report.html"]),
    ],
)
def test_foreign_file_is_unchanged_without_force(command, file_name):
    Path("out").mkdir()
    Path("out", file_name).write_text(FOREIGN_CONTENT)
    with pytest.raises(hwctl.InputError, match="--force"):
        command(out="out")
    assert read_files("out") == {file_name: FOREIGN_CONTENT.encode()}


def test_force_replaces_foreign_batch_files():
    Path("out").mkdir()
    for file_name in ("results.jsonl", "jobs.jsonl"):
        Path("out", file_name).write_text(FOREIGN_CONTENT + "\n")
    assert run_batch(out="out", force=True).results[0].status == "completed"
    assert json.loads(Path("out/results.jsonl").read_text())["status"] == "completed"


@pytest.mark.parametrize(
    "contents",
    [{"trials.jsonl": FOREIGN_CONTENT}, {"trials.jsonl": "", "report.html": "mine"}],
    ids=["trials", "report"],
)
def test_resume_does_not_replace_foreign_file(contents):
    Path("out").mkdir()
    for file_name, content in contents.items():
        Path("out", file_name).write_text(content)
    with pytest.raises(hwctl.InputError, match="--force"):
        compare_usb(out="out", resume=True)
    assert read_files("out") == {name: content.encode() for name, content in contents.items()}


@pytest.mark.parametrize("out", ["out", True])
@pytest.mark.parametrize("first_command", [run_usb, compare_usb, run_batch])
def test_second_command_is_refused_while_directory_is_in_use(first_command, out):
    checked_directories = []

    def run_second_commands(_):
        output_directory = next(Path("runs").iterdir()) if out is True else Path(out)
        for command_function in (run_usb, compare_usb, run_batch):
            with pytest.raises(hwctl.InputError, match="another process is working on"):
                command_function(out=output_directory, force=True)
        with pytest.raises(hwctl.InputError, match="another process is working on"):
            compare_usb(out=output_directory, resume=True)
        with pytest.raises(hwctl.InputError, match="another process is working on"):
            hwctl.resume_circuits(output_directory)
        checked_directories.append(output_directory)

    first_command(out=out, progress=run_second_commands)
    with lock_output_directory(checked_directories[0]):
        pass


def test_commands_are_refused_while_output_file_is_in_use():
    run = run_usb(out="run")
    with lock_output_file(Path("out"), force=False):
        for command_function in (
            hwctl.demo,
            lambda out: hwctl.report(run, out=out),
            lambda out: hwctl.calibrate(run, out=out),
        ):
            with pytest.raises(hwctl.InputError, match="another process is working on out"):
                command_function(out="out")


def test_report_accepts_comparison_directory_as_any_path_like():
    compare_usb(out="out")
    with os.scandir() as directory_entries:
        [directory_entry] = directory_entries
    assert "Agents compared on usb" in hwctl.report(directory_entry, out="page.html").read_text()


def test_failed_write_names_file_and_marks_run_as_failed():
    process = subprocess.run(
        ["hwctl", "run", "usb", "--steps", "5000", "--out", "run"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 1
    assert process.stderr.startswith("error: run/steps.jsonl: File too large")
    run = hwctl.load_run("run")
    assert run.status == "failed"
    assert "run/steps.jsonl" in run.read_metadata().error
    assert run.steps == Path("run/steps.jsonl").read_text().count("\n") > 0
