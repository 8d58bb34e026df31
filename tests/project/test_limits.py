"""Tests that input beyond each documented limit is rejected with a clear message, in bounded memory and CPU time."""

import resource
import subprocess
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.full
QASM_HEADER = 'OPENQASM 2.0;\ninclude "qelib1.inc";\n'
CONTENT_GENERATORS = {
    "nodes.csv": lambda: "id,service_rate,arrival_rate\n" + "".join(f"{index},2,1\n" for index in range(900_000)),
    "trace.csv": lambda: "time_s,node,arrival_rate\n" + "1,n1,1\n" * 5_000_000,
    "deep.toml": lambda: "x = " + "[" * 100_000,
    "wide.qasm": lambda: QASM_HEADER + "qreg q[2000000000];",
    "long.qasm": lambda: (
        QASM_HEADER
        + "gate g0 a { x a; }\n"
        + "".join(f"gate g{depth + 1} a {{ g{depth} a; g{depth} a; }}\n" for depth in range(40))
        + "qreg q[1];\ncreg c[1];\ng40 q;\nmeasure q -> c;"
    ),
}


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000, 1_500_000_000))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def create_input_file(name):
    """Create the input file `name`, with content that exceeds one of hwctl's input limits.

    `name` selects the content. It can be a key of `CONTENT_GENERATORS`, `huge.*` or `bomb.xlsx`. Other names are
    ignored.
    """
    if name in CONTENT_GENERATORS:
        Path(name).write_text(CONTENT_GENERATORS[name]())
    elif name.startswith("huge."):
        with Path(name).open("wb") as file:
            if name.endswith(".qpy"):
                file.write(b"QISKIT")
            file.truncate(5_000_000_000)
    elif name == "bomb.xlsx":
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("xl/worksheets/sheet1.xml", bytes(300_000_000))


@pytest.mark.parametrize(
    ("command", "expected_fragments"),
    [
        ("run huge.toml", "64 MB"),
        ("run deep.toml", "nested too deeply"),
        ("edge plan huge.xlsx", "64 MB"),
        ("edge plan bomb.xlsx", "256 MB"),
        ("edge plan nodes.csv", "200,000"),
        ("run edge --set workload.pattern=trace --set workload.trace=trace.csv", "1,000,000"),
        ("run edge --set workload.scale=1e6 --agent local", "20,000,000"),
        ("run edge --set system.nodes=300 --backend zmq", "400"),
        ("run mesh --set system.devices=1000000000", "20,000"),
        ("run quantum --set system.nodes=1000000", "500"),
        ("run quantum --duration 10000d", "2,000,000"),
        ("run usb --agent sarsa@huge.safetensors", "1,000 MB"),
        ("compare usb --seeds 1000000000", "1,000,000"),
        ("quantum run huge.qpy wide.qasm long.qasm --fleet fake_manila", "64 MB|100,000 bits|1,000,000"),
    ],
)
def test_input_over_limit_is_rejected(command, expected_fragments):
    for argument in command.replace("=", " ").replace("@", " ").split():
        create_input_file(argument)
    completed_process = subprocess.run(
        ["hwctl", *command.split()], capture_output=True, text=True, preexec_fn=set_resource_limits, check=False
    )
    output_text = " ".join((completed_process.stdout + completed_process.stderr).split())
    assert completed_process.returncode in (1, 2), output_text
    assert "Traceback" not in output_text, output_text
    for fragment in expected_fragments.split("|"):
        assert fragment in output_text, output_text
