"""Tests of `hwctl quantum run`, `run_circuits` and `resume_circuits` on simulated devices."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
from qiskit import qasm2, qasm3, qpy, transpile
from qiskit_ibm_runtime.fake_provider import FakeAlgiers

import hwctl
from hwctl.qpu.device import Device
from tests.support.circuits import (
    get_most_frequent_outcome,
    make_bitstring_circuit,
    make_ghz_circuit,
    write_bitstring_circuits,
)
from tests.support.processes import run_hwctl, start_process, wait_until

QASM2_HEADER = 'OPENQASM 2.0;\ninclude "qelib1.inc";\n'
NESTED_GATES_QASM = "".join(f"gate g{depth + 1} a {{ g{depth} a; g{depth} a; }}\n" for depth in range(60))
INVALID_FILES = {
    "qasm2_syntax": (QASM2_HEADER + "qreg q[2];\nh r[0];", "not valid OpenQASM 2: line 4"),
    "qasm3_syntax": ("OPENQASM 3;\nqubit[2] q;\nh q[0] )", "Qiskit can read: line 3"),
    "unmeasured": (QASM2_HEADER + "qreg q[2];\nh q;", "has no measurement"),
    "unbound": (
        'OPENQASM 3; include "stdgates.inc"; input float a; qubit q; bit c; rx(a) q; c = measure q;',
        "unbound parameters: a",
    ),
    "too_wide": (qasm2.dumps(make_ghz_circuit(200)), "fits no device"),
    "out_of_memory": (qasm2.dumps(make_ghz_circuit(45)), "would exhaust memory"),
    "too_many_bits": (QASM2_HEADER + "qreg q[9000000000];", "more than the limit"),
    "nested": (
        QASM2_HEADER + "gate g0 a { x a; }\n" + NESTED_GATES_QASM + "qreg q[1]; creg c[1]; g60 q[0]; measure q -> c;",
        "more than the limit",
    ),
    "opaque": (
        QASM2_HEADER + "opaque magic a; qreg q[1]; creg c[1]; magic q[0]; measure q -> c;",
        "cannot be transpiled",
    ),
    "empty": ("// nothing\n", "contains no circuit"),
    "truncated": ("QISKIT\x0d\x02", "not valid QPY"),
}
"""The content of each invalid file and a fragment of its expected error message, by file name."""


def test_all_formats_run_and_invalid_files_fail_independently():
    transpiled_circuit = transpile(make_bitstring_circuit("011"), FakeAlgiers())
    Path("two.qasm").write_text("\ufeff" + qasm2.dumps(transpiled_circuit), newline="\r\n")
    Path("three.qasm").write_text(qasm3.dumps(make_bitstring_circuit("110")))
    with Path("many.qpy").open("wb") as file:
        qpy.dump([make_bitstring_circuit("10"), make_bitstring_circuit("0111")], file)
    for file_name, (content, _) in INVALID_FILES.items():
        Path(file_name).write_text(content)
    file_names = ("two.qasm", *INVALID_FILES, "missing", "three.qasm", "many.qpy")
    cli_options = ("--fleet", "fake_manila,fake_sherbrooke", "--shots", 200, "--json")
    batch_result = json.loads(run_hwctl("quantum", "run", *file_names, *cli_options, expected_status=1).stdout)
    completed_results = [result for result in batch_result["results"] if result["status"] == "completed"]
    assert [result["file"] for result in completed_results] == ["two.qasm", "three.qasm", "many.qpy", "many.qpy"]
    assert [get_most_frequent_outcome(result["counts"]) for result in completed_results] == ["011", "110", "10", "0111"]
    assert [sum(result["counts"].values()) for result in completed_results] == [200] * 4
    error_messages = {
        result["file"]: result["error"] for result in batch_result["results"] if result["status"] == "failed"
    }
    assert error_messages["missing"] == "No such file or directory"
    for file_name, (_, expected_fragment) in INVALID_FILES.items():
        assert expected_fragment in error_messages[file_name], file_name
    assert hwctl.load_run(batch_result["run_dir"]).metrics["on_time"] == 4


def test_interrupted_batch_keeps_saved_results_and_resumes():
    bitstrings = [f"{value:06b}" for value in range(64)]
    results_path = Path("run/results.jsonl")
    file_names = write_bitstring_circuits(*bitstrings)
    command = ("hwctl", "quantum", "run", *file_names, "--fleet", "fake_jakarta", "--out", "run")
    with start_process(*command, stderr=subprocess.PIPE) as process:
        wait_until(results_path.exists)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=60)
        assert "--resume run" in stderr
    interrupted_text = results_path.read_text()
    assert 0 < interrupted_text.count("\n") < 64
    assert [get_most_frequent_outcome(result.counts) for result in hwctl.resume_circuits("run").results] == bitstrings
    resumed_text = results_path.read_text()
    assert resumed_text.startswith(interrupted_text)
    assert resumed_text.count("\n") == 64
    with pytest.raises(hwctl.InputError, match="already holds a run"):
        hwctl.run_circuits(make_ghz_circuit(2), out="run")


def test_qiskit_panic_fails_only_its_circuit(monkeypatch):
    class PanicException(BaseException):
        pass

    original_compile = Device.compile_circuit

    def compile_or_panic(device, circuit, *args, **kwargs):
        if circuit.num_qubits == 3:
            raise PanicException("index out of bounds")
        return original_compile(device, circuit, *args, **kwargs)

    monkeypatch.setattr(Device, "compile_circuit", compile_or_panic)
    results = hwctl.run_circuits([make_ghz_circuit(3), make_ghz_circuit(2)], fleet="fake_manila").results
    assert [result.error for result in results] == ["cannot be transpiled: index out of bounds", None]


def test_circuit_that_would_miss_deadline_is_not_run():
    results = hwctl.run_circuits([make_ghz_circuit(5)] * 3, fleet="fake_manila", deadline="0.6s").results
    assert [result.error for result in results] == [None, None, "it could no longer end by its deadline"]
