import subprocess
import sys

import networkx as nx
import pytest

import hwctl


@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        ("system.every_node.qbits", 3, 'did you mean "qubits"'),
        ("system.every_node.coupling", [[0, 9]], r"nodes\[0\].coupling has \[0, 9\]"),
        ("system.every_node.readout_error", [0.1], "has 1 values, and the node has 5 qubits"),
        ("system.nodes", [{"id": "a"}, {"id": "a"}], 'duplicate id "a"'),
        ("system.nodes", 10**6, "from 1 to 500 nodes"),
        ("system.links", [["fast", "cleen"]], 'did you mean "clean"'),
        ("system.links", [["fast", "clean"]], 'no path from "fast" to "medium"'),
        ("system.reward.preset", "fair", '"fairness"'),
        ("workload.widths", [2, 3], "2 widths and 6 width_shares"),
        ("workload.gates", [50, 10], "lower number comes first"),
        ("faults", [{"at_s": 1, "node": "slow"}], 'unknown node "slow"'),
    ],
)
def test_load_rig_with_invalid_value_reports_cause(key, value, expected_message):
    with pytest.raises(hwctl.InputError, match=expected_message):
        hwctl.load_rig("quantum", {key: value})


def test_coupling_and_links_accept_networkx_graphs():
    node_tables = [{"id": "a", "qubits": 4, "coupling": nx.star_graph(3)}, {"id": "b"}]
    fleet = hwctl.load_rig("quantum", {"system.nodes": node_tables, "system.links": nx.path_graph("ab")}).system
    assert fleet.nodes[0].coupling == [(0, 1), (0, 2), (0, 3)]
    assert fleet.links == [("a", "b")]


def test_reward_weight_overrides_thesis_preset():
    reward_options = {"preset": "strict", "table": "dqn", "failure": 0}
    reward_weights = hwctl.load_rig("quantum", {"system.reward": reward_options}).system.reward
    assert reward_weights["completion"] == 3
    assert reward_weights["deadline"] == -10
    assert reward_weights["failure"] == 0


@pytest.mark.parametrize(
    ("command", "needs_qiskit"),
    [("run quantum", False), ("run quantum --backend qiskit", True), ("quantum run a.qasm", True)],
)
def test_command_without_qiskit_runs_or_names_extra(command, needs_qiskit):
    script = "import sys; sys.modules['qiskit'] = None; from hwctl.cli.main import main; main()"
    command_line = [sys.executable, "-c", script, *command.split()]
    completed_process = subprocess.run(command_line, capture_output=True, text=True, check=False)
    assert completed_process.returncode == (2 if needs_qiskit else 0), completed_process.stderr
    assert ("pip install '.[quantum]'" in completed_process.stderr) == needs_qiskit, completed_process.stderr
