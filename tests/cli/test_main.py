"""Tests of the `hwctl` command, run as a subprocess."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import hwctl
from hwctl.core.support.formatting import format_metric
from tests.support.processes import run_hwctl

PRINTING_AGENT_SOURCE = """
import hwctl

print(1)

class Printing(hwctl.Agent):
    def act(self, observation):
        print(2)
"""


def run_hwctl_json(*arguments):
    return json.loads(run_hwctl(*arguments, "--json").stdout)


def test_json_output_excludes_agent_prints():
    agent_spec = "printing.py:Printing"
    Path("printing.py").write_text(PRINTING_AGENT_SOURCE)
    run_summary = run_hwctl_json("run", "edge", "--agent", agent_spec, "--seed", 2, "--steps", 3)
    assert (
        run_summary.items() >= {"domain": "edge", "backend": "sim", "agent": agent_spec, "seed": 2, "steps": 3}.items()
    )
    assert run_summary["metrics"] == hwctl.load_run(run_summary["run_dir"]).metrics
    assert run_summary["metrics"] == hwctl.run("edge", agent="local", seed=2, steps=3).metrics


@pytest.mark.full
def test_plan_run_and_compare_handle_overloaded_cluster():
    # The first node's id is Rich markup, which must be printed literally.
    Path("nodes.csv").write_text("id,service_rate,arrival_rate\n[bold]a,10,30\nb,10,5\n")
    Path("links.csv").write_text("a,b,delay_s\n[bold]a,b,0.1\n")
    plan_arguments = ("edge", "plan", "nodes.csv", "links.csv")
    plan_report = run_hwctl_json(*plan_arguments)
    assert plan_report["shed"] == [{"node": "[bold]a", "rate": pytest.approx(15.2)}]
    assert plan_report["flows"][0].keys() == {"from", "to", "rate"}
    assert run_hwctl_json(*plan_arguments, "--agent", "local")["worst_node_latency_s"] is None
    stdout_text = run_hwctl(*plan_arguments).stdout
    assert "must shed 15.2" in stdout_text
    assert "[bold]a" in stdout_text

    set_options = ("--set", "system.nodes=nodes.csv", "--set", "system.links=links.csv")
    assert "failed" in run_hwctl("run", "edge", *set_options, "--out", "run").stdout
    assert hwctl.load_run("run").metrics["failed"] > 0
    [sweep_point] = run_hwctl_json("compare", "edge", *set_options, "--seeds", 2)["points"]
    assert sweep_point["agents"]["solver"]["failed"].keys() == {"mean", "ci95"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run egde", 'did you mean "edge"'),
        ("run edge --set system.period=1", '"system.period"'),
        ("run edge --set period", "expected KEY=VALUE"),
        ("run edge --duration soon", '"soon"'),
        ("compare edge --agents rule,rule", "each named once"),
        ("edge plan nodes.csv", "nodes.csv: No such file"),
        ("daemon daemon.toml", "daemon.toml: No such file"),
        ("deploy edge --out deploy", "lacks the node"),
    ],
)
def test_invalid_input_exits_with_status_2_and_one_error_line(command, message):
    result = run_hwctl(*command.split(), expected_status=2)
    [error_line] = result.stderr.splitlines()
    assert message in error_line
    assert result.stdout == ""
    assert list(Path().iterdir()) == []


def test_init_does_not_overwrite_existing_rig():
    run_hwctl("init", "edge")
    assert hwctl.load_rig("edge.toml").system == hwctl.load_rig("edge").system
    Path("edge.toml").write_text("edited")
    run_hwctl("init", "edge", expected_status=2)
    assert Path("edge.toml").read_text() == "edited"


def test_list_marks_default_agent_and_includes_backends():
    assert "solver (default)" in run_hwctl("list").stdout
    assert {backend_entry["name"] for backend_entry in run_hwctl_json("list")["backends"]} >= {"sim", "zmq"}


def test_cli_and_daemon_modules_do_not_import_heavy_packages():
    source_code = (
        "import sys, hwctl.cli.main, hwctl.backends.net.daemon.main, hwctl.backends.edge.node; print(*sys.modules)"
    )
    imported_modules = subprocess.check_output([sys.executable, "-c", source_code], text=True).split()
    assert not {"numpy", "numba", "scipy", "rich", "asyncio"} & set(imported_modules)


def test_format_metric_includes_unit():
    assert format_metric("wait_s", 0.2604, 0.0196) == "260 ± 20 ms"
    assert format_metric("wait_s", 12.34) == "12.3 s"
    assert format_metric("tasks", 12345) == "12,345"
    assert format_metric("wait_s", None) == "-"
