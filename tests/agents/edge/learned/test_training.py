"""End-to-end training of the learned edge agents."""

import pytest

import hwctl
from tools.bench.edge_clusters import generate_cluster


@pytest.mark.full
@pytest.mark.parametrize(("agent_name", "step_count"), [("dg-cbe", 30_000), ("tdb-ec", 60_000), ("rf-clb", 30_000)])
def test_short_training_outperforms_rule_on_unseen_cluster(agent_name, step_count):
    hwctl.train("edge", agent=agent_name, steps=step_count, out="checkpoint")
    cluster = generate_cluster(30, 300)
    plan_report = hwctl.plan_edge(cluster.nodes, cluster.links, agent=f"{agent_name}@checkpoint")
    rule_report = hwctl.plan_edge(cluster.nodes, cluster.links, agent="rule")
    assert plan_report.worst_node_latency_s < 0.85 * rule_report.worst_node_latency_s


@pytest.mark.full
@pytest.mark.parametrize("agent_name", ["c-dqn", "dg-cbe-paper", "tdb-ec"])
def test_training_on_rig_cluster_is_reproducible_and_resumable(agent_name):
    overrides = {"agent.clusters": "rig", "agent.episodes": 4, "system.nodes": 6}
    first_result = hwctl.train("edge", agent=agent_name, steps=80, out="first", set=overrides)
    second_result = hwctl.train("edge", agent=agent_name, steps=80, out="second", set=overrides)
    assert [evaluation.score for evaluation in first_result.curve] == [
        evaluation.score for evaluation in second_result.curve
    ]
    resumed_result = hwctl.train("edge", agent=agent_name, steps=40, out="first", set=overrides, resume=True)
    assert resumed_result.curve[-1].steps == 120
