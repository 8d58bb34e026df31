"""Fuzz tests of the readers of users' files.

Each reader returns the exact content of a valid file, however the file is formatted. Given a corrupted copy, it either
succeeds or raises an InputError.
"""

import csv
import io
import json
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path

import msgspec
import openpyxl
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import hwctl
from hwctl.backends.net.config import ClientConfig, DaemonConfig, read_config
from hwctl.core.config.rig import load_rig
from hwctl.core.results.comparisons import load_comparison
from hwctl.qpu.circuit_files import read_circuits
from hwctl.qpu.errors import CircuitError

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "stored" / "1"
SCALAR_STRATEGY = st.sampled_from(
    [0, -1, 3, 10**12, 0.5, -0.5, 1e300, float("inf"), float("nan"), True, "", "x", "n1", "\0"]
)
VALUE_STRATEGY = (
    SCALAR_STRATEGY
    | st.lists(SCALAR_STRATEGY, max_size=2)
    | st.dictionaries(st.sampled_from(["id", "x"]), SCALAR_STRATEGY, max_size=1)
)
NOISE_STRATEGY = st.binary(max_size=4) | st.sampled_from([b'"', b",", b";", b"\n", b"[", b"{", b"9" * 20, b"-", b"\r"])
CODECS_BY_SUFFIX = {".toml": (tomllib.loads, tomli_w.dumps), ".json": (json.loads, json.dumps)}
NODE_IDS_STRATEGY = st.lists(
    st.sampled_from(["a", "007", "1e3", "Malmö", "São Paulo", "x;y", "Oslo, east", 'the "hub"']),
    min_size=2,
    unique=True,
)
RATE_STRATEGY = st.integers(1, 99_999).map(lambda hundredths: hundredths / 100)
QASM_PREAMBLES = ['2.0;\ninclude "qelib1.inc";\nqreg q[2];', '3;\ninclude "stdgates.inc";\nqubit[2] q;']
CONFIG_FILES = [("daemon.toml", DaemonConfig), ("client.toml", ClientConfig)]
limit_examples = settings(max_examples=15)


def write_text_variant(data, text, target):
    """Write `text` to the file `target` in a random format, and return the file's path.

    Hypothesis's `data` object selects the line endings, the trailing blank lines and whether the file has a BOM.
    """
    padded_text = text.rstrip("\n") + data.draw(st.sampled_from(["", "\n", "\n\n  \n"]))
    Path(target).write_text(
        padded_text,
        encoding=data.draw(st.sampled_from(["utf-8", "utf-8-sig"])),
        newline=data.draw(st.sampled_from(["\n", "\r\n"])),
    )
    return Path(target)


def write_table_variant(data, records, stem):
    """Write `records`, one dict per row, to `<stem>.csv` or `<stem>.xlsx`. Return the file name.

    Hypothesis's `data` object selects the file type, the column order, the header style and the CSV dialect.
    """
    column_names = data.draw(st.permutations([*records[0], "remark"]))
    format_heading = data.draw(st.sampled_from([str, str.upper, lambda name: name.replace("_", " ").title()]))
    rows = data.draw(st.sampled_from([[], [["Inventory of May"], []]]))
    rows = [*rows, [format_heading(column_name) for column_name in column_names]]
    rows += [[record.get(column_name, "checked") for column_name in column_names] for record in records]
    separator = data.draw(st.sampled_from([",", ";", "\t", None]))
    if separator is None:
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(f"{stem}.xlsx")
        return f"{stem}.xlsx"
    if separator == ";":
        rows = [[str(cell).replace(".", ",") for cell in row] for row in rows]
    csv_buffer = io.StringIO()
    quoting = data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    line_end = data.draw(st.sampled_from(["\n", "\r\n", "\r"]))
    csv.writer(csv_buffer, delimiter=separator, quoting=quoting, lineterminator=line_end).writerows(rows)
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    Path(f"{stem}.csv").write_bytes(csv_buffer.getvalue().encode(encoding))
    return f"{stem}.csv"


def assert_contains(actual, expected):
    """Assert that every value in the tree `expected` is at the same path in `actual`, which may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key] if isinstance(actual, dict) else getattr(actual, key), value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def corrupt_bytes(data, content):
    """Return `content` with one to three byte ranges replaced by noise. `data` is Hypothesis's data object."""
    for _ in range(data.draw(st.integers(1, 3))):
        start_offset = data.draw(st.integers(0, len(content)))
        noise_bytes = data.draw(NOISE_STRATEGY)
        deleted_length = data.draw(st.sampled_from([0, 1, 5, 10**9]))
        content = content[:start_offset] + noise_bytes + content[start_offset + deleted_length :]
    return content


def corrupt_value(data, tree):
    """Replace one random value in `tree`, a nested structure of dicts and lists, and return the result.

    A nested value is replaced in place. If the root itself is selected, a new value is returned and `tree` is
    unchanged. `data` is Hypothesis's data object.
    """
    if isinstance(tree, dict | list) and tree and data.draw(st.integers(0, 9)):
        key = data.draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree))))
        tree[key] = corrupt_value(data, tree[key])
        return tree
    return data.draw(VALUE_STRATEGY)


def write_corrupted_copy(data, source, target):
    """Write a corrupted copy of the file `source` to `target`, using random draws from Hypothesis's `data`.

    A TOML or JSON file usually has one value replaced. In all other cases, raw bytes are corrupted.

    Returns:
        `target` as a `Path`.
    """
    content = source.read_bytes()
    if source.suffix in CODECS_BY_SUFFIX and data.draw(st.integers(0, 3)):
        parse_text, serialise_tree = CODECS_BY_SUFFIX[source.suffix]
        tree = corrupt_value(data, parse_text(content.decode()))
        Path(target).write_text(serialise_tree(tree if isinstance(tree, dict) else {"x": tree}))
    else:
        Path(target).write_bytes(corrupt_bytes(data, content))
    return Path(target)


@pytest.mark.parametrize("domain", ["edge", "mesh", "quantum", "usb"])
@limit_examples
@given(data=st.data())
def test_valid_rig_variant_equals_recorded_rig(domain, data):
    rig_text = (SAMPLES_DIRECTORY / f"{domain}.toml").read_text()
    rig_text = data.draw(
        st.sampled_from([rig_text, f"# Malmö 北京\n{rig_text}", tomli_w.dumps(tomllib.loads(rig_text))])
    )
    rig = load_rig(write_text_variant(data, rig_text, "rig.toml"))
    recorded_rig = hwctl.load_run(SAMPLES_DIRECTORY / f"{domain}-run").read_rig()
    assert rig.system == recorded_rig.system
    assert rig.workload == recorded_rig.workload
    assert rig.faults == recorded_rig.faults


@given(data=st.data(), node_ids=NODE_IDS_STRATEGY)
def test_valid_edge_table_variants_are_read_exactly(data, node_ids):
    # Equal worker counts ensure that the last row is not the sum of the others.
    nodes = [
        {
            "id": node_id,
            "service_rate": data.draw(RATE_STRATEGY),
            "arrival_rate": data.draw(RATE_STRATEGY),
            "workers": 2,
        }
        for node_id in node_ids
    ]
    links = [{"a": node_ids[0], "b": node_id, "delay_s": data.draw(RATE_STRATEGY)} for node_id in node_ids[1:]]
    trace = [
        {"time_s": 7.5 * index, "node": node_id, "arrival_rate": data.draw(RATE_STRATEGY)}
        for index, node_id in enumerate(node_ids)
    ]
    overrides = {
        "system.nodes": write_table_variant(data, nodes, "nodes"),
        "system.links": write_table_variant(data, links, "links"),
        "workload.pattern": "trace",
        "workload.trace": write_table_variant(data, trace, "trace"),
    }
    rig = load_rig("edge", overrides)
    assert_contains(rig.system, {"nodes": nodes, "links": links})
    assert_contains(rig.workload.trace, trace)


@limit_examples
@given(data=st.data(), device_ids=NODE_IDS_STRATEGY)
def test_valid_mesh_table_variant_is_read_exactly(data, device_ids):
    devices = [
        {"id": device_id, "cpu_hz": 2_400_000_000, "x_m": data.draw(RATE_STRATEGY), "y_m": data.draw(RATE_STRATEGY)}
        for device_id in device_ids
    ]
    overrides = {"system.devices": write_table_variant(data, devices, "devices"), "system.side_m": 1000}
    assert_contains(load_rig("mesh", overrides).system.devices, devices)


@pytest.mark.parametrize("preamble", QASM_PREAMBLES)
@limit_examples
@given(data=st.data(), angle=RATE_STRATEGY, control=st.integers(0, 1))
def test_valid_circuit_variant_is_read_exactly(preamble, data, angle, control):
    comment = data.draw(st.sampled_from(["", "// état, not OPENQASM 3 or OPENQASM 2\n"]))
    qasm_source = f"{comment}OPENQASM {preamble}\nrx({angle}) q[{control}];\ncx q[{control}], q[{1 - control}];\n"
    expected_circuit = QuantumCircuit(2)
    expected_circuit.rx(angle, control)
    expected_circuit.cx(control, 1 - control)
    assert read_circuits(write_text_variant(data, qasm_source, "circuit.qasm")) == [expected_circuit]


@pytest.mark.parametrize(("domain", "agent"), [("quantum", "ppo"), ("usb", "sarsa")])
def test_valid_checkpoint_variant_reproduces_recorded_actions(domain, agent):
    source_path = SAMPLES_DIRECTORY / f"{agent}.safetensors"
    with safe_open(source_path, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(source_path), "agent.safetensors", metadata | {"comment": "saved by another program"})
    replay_result = hwctl.replay(SAMPLES_DIRECTORY / f"{domain}-run", agent=f"{agent}@agent.safetensors")
    assert replay_result.steps > 0
    assert replay_result.disagreements == 0


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_valid_run_variant_is_read_exactly(line_end):
    shutil.copytree(SAMPLES_DIRECTORY / "usb-run", "run")
    records_by_file = {}
    for file_stem in ("steps", "events"):
        path = Path(f"run/{file_stem}.jsonl")
        records_by_file[file_stem] = [json.loads(line) for line in path.read_text().splitlines()]
        path.write_text("".join(json.dumps(record) + line_end for record in records_by_file[file_stem]))
    metadata = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(metadata, indent=4, sort_keys=True), newline=line_end)
    run = hwctl.load_run("run")
    assert run.metrics == metadata["metrics"]
    assert_contains(
        run.turns(), [{"time_s": step["time_s"], "reward": step["reward"]} for step in records_by_file["steps"]]
    )
    assert_contains(run.events(), records_by_file["events"])


def test_valid_comparison_variant_is_read_exactly():
    comparison_json = json.loads((SAMPLES_DIRECTORY / "comparison" / "comparison.json").read_text())
    Path("comparison.json").write_text(json.dumps(comparison_json, indent="\t", sort_keys=True), newline="\r\n")
    assert_contains(msgspec.to_builtins(load_comparison(Path())), comparison_json)


@pytest.mark.parametrize(("file_name", "config_type"), CONFIG_FILES)
@limit_examples
@given(data=st.data())
def test_valid_config_variant_is_read_exactly(file_name, config_type, data):
    config_text = (SAMPLES_DIRECTORY / file_name).read_text()
    expected_values = tomllib.loads(config_text)
    del expected_values["format"]
    assert_contains(read_config(write_text_variant(data, config_text, file_name), config_type), expected_values)


@pytest.mark.parametrize("domain", ["edge", "mesh", "quantum", "usb"])
@given(data=st.data())
def test_corrupted_rig_loads_or_is_rejected(domain, data):
    with suppress(hwctl.InputError):
        assert (
            load_rig(write_corrupted_copy(data, SAMPLES_DIRECTORY / f"{domain}.toml", "rig.toml")).domain.name == domain
        )


@pytest.mark.parametrize("name", ["nodes.csv", "nodes.xlsx"])
@given(data=st.data())
def test_corrupted_table_loads_or_is_rejected(name, data):
    rows = [["id", "service_rate", "arrival_rate"], ["a", 10, 2.5], ["b", 20, 1]]
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    if not Path("valid.xlsx").exists():  # it is written once, because its length depends on its timestamp
        workbook.save("valid.xlsx")
    Path("valid.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    with suppress(hwctl.InputError):
        table_path = write_corrupted_copy(data, Path(name).with_stem("valid"), name)
        rig = load_rig("edge", {"system.nodes": table_path, "system.links": []})
        assert all(node.service_rate > 0 for node in rig.system.nodes)


@given(data=st.data())
def test_corrupted_trace_loads_or_is_rejected(data):
    content = b"Time,n1,n2\n2026-10-12 08:00:00,1,2.5\n2026-10-12 08:00:30,3,\nTotal,4,2.5\n"
    Path("trace.csv").write_bytes(corrupt_bytes(data, content))
    overrides = {"system.links": [], "workload.pattern": "trace", "workload.trace": "trace.csv"}
    with suppress(hwctl.InputError):
        assert {point.node for point in load_rig("edge", overrides).workload.trace} <= {"n1", "n2"}


@pytest.mark.parametrize("preamble", QASM_PREAMBLES)
@given(data=st.data())
def test_corrupted_circuit_loads_or_is_rejected(preamble, data):
    Path("valid.qasm").write_text(f"OPENQASM {preamble}\nh q[0];\ncx q[0], q[1];\n")
    with suppress(CircuitError):
        assert len(read_circuits(write_corrupted_copy(data, Path("valid.qasm"), "bell.qasm"))) == 1


@pytest.mark.parametrize(("domain", "agent"), [("quantum", "ppo"), ("usb", "sarsa")])
@given(data=st.data())
def test_corrupted_checkpoint_loads_or_is_rejected(domain, agent, data):
    checkpoint_path = write_corrupted_copy(data, SAMPLES_DIRECTORY / f"{agent}.safetensors", "agent.safetensors")
    with suppress(hwctl.InputError):
        assert hwctl.build_agent(domain, f"{agent}@{checkpoint_path}").system


@pytest.mark.parametrize("file_name", ["run.json", "steps.jsonl", "events.jsonl"])
@given(data=st.data())
def test_corrupted_run_loads_or_is_rejected(file_name, data):
    shutil.copytree(SAMPLES_DIRECTORY / "usb-run", "run", dirs_exist_ok=True)
    write_corrupted_copy(data, SAMPLES_DIRECTORY / "usb-run" / file_name, f"run/{file_name}")
    with suppress(hwctl.InputError):
        assert hwctl.replay("run", agent="fcfs").steps <= 5
        assert len(list(hwctl.load_run("run").events())) < 9


@given(data=st.data())
def test_corrupted_comparison_loads_or_is_rejected(data):
    write_corrupted_copy(data, SAMPLES_DIRECTORY / "comparison" / "comparison.json", "comparison.json")
    with suppress(hwctl.InputError):
        assert load_comparison(Path()).format == 1


@pytest.mark.parametrize(("file_name", "config_type"), CONFIG_FILES)
@given(data=st.data())
def test_corrupted_config_loads_or_is_rejected(file_name, config_type, data):
    with suppress(hwctl.InputError):
        assert isinstance(
            read_config(write_corrupted_copy(data, SAMPLES_DIRECTORY / file_name, file_name), config_type), config_type
        )
