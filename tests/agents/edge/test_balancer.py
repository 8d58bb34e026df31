"""Tests of the properties that all learned load-balancing agents and `pso-ga` must have."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import hwctl
from hwctl.core.factory import create_agent_factories
from hwctl.domains.edge import Cluster, Node
from hwctl.domains.edge.queueing.model import build_node_rates, predict_latencies
from hwctl.domains.edge.queueing.plan_report import build_nominal_observation, evaluate_plan
from hwctl.domains.edge.queueing.route_table import RouteTable
from tests.support.edge_rigs import draw_cluster, make_cluster, make_edge_rig
from tools.bench.baselines.slsqp import SlsqpSolver
from tools.bench.edge_clusters import generate_cluster, generate_star_cluster

LEARNED_AGENTS = ["dg-cbe", "c-dqn", "tdb-ec", "rf-clb"]
AGENTS = [*LEARNED_AGENTS, "pso-ga"]


def get_agent_overrides(agent_name):
    """Return a rig override that limits the iterations of `pso-ga` for speed, or no overrides for other agents."""
    return {"agent.iterations": 200} if agent_name == "pso-ga" else {}


def build_agent(agent_name, cluster):
    rig = make_edge_rig(cluster, get_agent_overrides(agent_name))
    [agent_factory] = create_agent_factories(rig, [agent_name])
    return agent_factory.build(rig, 0)


def evaluate_agent(agent_name, cluster):
    return evaluate_plan(cluster, build_agent(agent_name, cluster))


def compute_worst_latency_s(agent_name, cluster):
    return evaluate_agent(agent_name, cluster).worst_node_latency_s


def predict_plan(cluster, observation, plan):
    route_table = RouteTable(cluster)
    return predict_latencies(route_table.routes, build_node_rates(cluster, observation), route_table.encode_plan(plan))


@pytest.fixture(scope="module")
def slsqp_results():
    clusters = [generate_cluster(15, seed) for seed in range(300, 308)]
    return [(cluster, SlsqpSolver(cluster).minimise_worst_latency_s(4)) for cluster in clusters]


@pytest.mark.parametrize(
    ("agent_name", "max_mean_latency_gap"),
    [("dg-cbe", 0.022), ("c-dqn", 0.08), ("tdb-ec", 0.04), ("rf-clb", 0.04), ("pso-ga", 0.02)],
)
def test_agent_approaches_slsqp_and_outperforms_rule(slsqp_results, agent_name, max_mean_latency_gap):
    relative_latency_gaps = [
        compute_worst_latency_s(agent_name, cluster) / slsqp_latency_s - 1 for cluster, slsqp_latency_s in slsqp_results
    ]
    assert np.mean(relative_latency_gaps) < max_mean_latency_gap
    for cluster, _ in slsqp_results:
        assert compute_worst_latency_s(agent_name, cluster) < compute_worst_latency_s("rule", cluster)


@pytest.mark.parametrize(
    "cluster", [generate_cluster(150, 300), generate_star_cluster(200, 300)], ids=["150 nodes", "star"]
)
def test_dg_cbe_generalises_to_large_clusters(cluster):
    assert compute_worst_latency_s("dg-cbe", cluster) < 1.03 * compute_worst_latency_s("solver", cluster)


@pytest.mark.parametrize("agent_name", [*AGENTS, "dg-cbe-paper"])
@settings(max_examples=25)
@given(cluster=draw_cluster())
def test_plan_is_stable_and_sheds_minimum(agent_name, cluster):
    plan_report = evaluate_agent(agent_name, cluster)
    local_report = evaluate_agent("local", cluster)
    assert plan_report.peak_utilisation < 1
    assert sum(shed_load.rate for shed_load in plan_report.shed) == pytest.approx(plan_report.least_shed_rate, abs=1e-6)
    if local_report.peak_utilisation < 0.9:
        assert plan_report.peak_utilisation < 0.9
        assert plan_report.worst_node_latency_s <= local_report.worst_node_latency_s * (1 + 1e-6)


@pytest.mark.parametrize("agent_name", [*AGENTS, "dg-cbe-paper"])
@settings(max_examples=5)
@given(seed=st.integers(0, 100))
def test_plan_is_no_worse_than_active_solver_plan(agent_name, seed):
    cluster = generate_cluster(15, seed)
    observation = build_nominal_observation(cluster)
    active_plan = build_agent("solver", cluster).act(observation)
    new_plan = build_agent(agent_name, cluster).act(replace(observation, plan=active_plan)) or active_plan
    active_latency_s = predict_plan(cluster, observation, active_plan).worst_latency_s
    assert predict_plan(cluster, observation, new_plan).worst_latency_s <= active_latency_s * (1 + 1e-6)


@pytest.mark.parametrize("overloaded_nodes", [[], [Node("overloaded", 1, 5)]], ids=["stable", "shedding"])
@pytest.mark.parametrize("agent_name", AGENTS)
def test_search_starts_from_active_plan(agent_name, overloaded_nodes):
    base_cluster = generate_cluster(15, 1)
    cluster = Cluster([*base_cluster.nodes, *overloaded_nodes], base_cluster.links)
    observation = build_nominal_observation(cluster)
    active_plan = build_agent("solver", cluster).act(observation)
    initial_shares = []

    def record_initial_shares(rates, initial_plan):
        initial_shares.append(initial_plan.shares)
        return initial_plan.shares

    agent = build_agent(agent_name, cluster)
    agent.optimise_shares = record_initial_shares
    agent.act(replace(observation, plan=active_plan))
    assert len(active_plan.shed) == len(overloaded_nodes)
    assert initial_shares[0] == pytest.approx(RouteTable(cluster).encode_plan(active_plan))


@pytest.mark.parametrize("agent_name", AGENTS)
@pytest.mark.parametrize(
    "cluster",
    [
        make_cluster({"a": (10, 8.55), "b": (10, 1)}, [("a", "b", 0)]),
        make_cluster({"a": (100, 0), "b": (5, 10, 4), "c": (10, 0, 16)}, [("a", "b", 0), ("b", "c", 0)]),
    ],
    ids=["zero delay", "node forwards all tasks"],
)
def test_agent_approaches_solver_on_degenerate_clusters(agent_name, cluster):
    assert compute_worst_latency_s(agent_name, cluster) < 1.15 * compute_worst_latency_s("solver", cluster)


def test_plan_changes_under_noise_never_raise_estimated_latency():
    rig = hwctl.load_rig("edge", {"workload.pattern": "bursts"})
    improvement_count = 0
    for step in hwctl.run(rig, agent="dg-cbe", out="run").turns():
        active_plan_prediction = predict_plan(rig.system, step.observation, step.observation.plan)
        new_plan_prediction = predict_plan(rig.system, step.observation, step.action)
        if active_plan_prediction.utilisation.max() < 0.9 and not step.observation.plan.shed:
            assert new_plan_prediction.worst_latency_s <= active_plan_prediction.worst_latency_s * (1 + 1e-6)
            if new_plan_prediction.worst_latency_s < active_plan_prediction.worst_latency_s:
                improvement_count += 1
    assert improvement_count > 5


@pytest.mark.parametrize("agent_name", ["dg-cbe", "pso-ga"])
@pytest.mark.parametrize(
    "isolated_node", [Node("slow", 0.02, 0.01), Node("overloaded", 1, 5)], ids=lambda node: node.id
)
def test_isolated_slow_node_does_not_prevent_balancing(agent_name, isolated_node):
    cluster = generate_cluster(15, 0)
    plan_report = evaluate_agent(agent_name, Cluster([*cluster.nodes, isolated_node], cluster.links))
    max_latency_s = 1.3 * compute_worst_latency_s("solver", cluster)
    assert max(node.latency_s for node in plan_report.nodes[:-1]) < max_latency_s
    assert max_latency_s < compute_worst_latency_s("local", cluster) / 2


@pytest.mark.parametrize("agent_name", AGENTS)
def test_agent_outperforms_rule_in_closed_loop(agent_name):
    overrides = {"system.draw_seed": 5, "workload.scale": 1.2}
    metrics = hwctl.run("edge", agent=agent_name, duration=40, set=overrides | get_agent_overrides(agent_name)).metrics
    rule_metrics = hwctl.run("edge", agent="rule", duration=40, set=overrides).metrics
    assert metrics["worst_node_latency_s"] < rule_metrics["worst_node_latency_s"]


@pytest.mark.parametrize("agent_name", AGENTS)
def test_agent_forwards_nothing_to_down_node(agent_name):
    cluster = make_cluster({"a": (10, 9), "down": (50, 1), "c": (20, 2)}, [("a", "down", 0.01), ("a", "c", 0.05)])
    plan = build_agent(agent_name, cluster).act(replace(build_nominal_observation(cluster), up=[True, False, True]))
    assert plan.shares["a"].keys() == {"c"}


@pytest.mark.full
@pytest.mark.parametrize("agent_name", AGENTS)
def test_agent_balances_live_daemons(agent_name):
    cluster = make_cluster({"a": (20, 18), "b": (60, 4)}, [("a", "b", 0.01)], period_s=0.5)
    rig = make_edge_rig(cluster, get_agent_overrides(agent_name))
    metrics = hwctl.run(rig, agent=agent_name, backend="zmq", duration=3).metrics
    assert metrics["completed"] == metrics["tasks"]
    assert metrics["forwarded"] > metrics["tasks"] / 3


def test_learned_agents_plan_without_torch_or_scikit_learn():
    python_source = (
        "import hwctl, sys; sys.modules.update(torch=None, sklearn=None)\n"
        f"for name in {LEARNED_AGENTS}: print(hwctl.run('edge', agent=name, steps=1).metrics['forwarded'])"
    )
    stdout = subprocess.run([sys.executable, "-c", python_source], capture_output=True, text=True, check=True).stdout
    assert min(map(int, stdout.split())) > 0
