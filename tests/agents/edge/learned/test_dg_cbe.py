import numpy as np
import pytest

import hwctl
from hwctl.agents.edge.learned.dg_cbe import CDqn, DgCbe
from hwctl.core.training.checkpoints import write_checkpoint
from hwctl.domains.edge.queueing.plan_report import evaluate_plan
from hwctl.domains.edge.training import features
from tests.support.edge_rigs import make_cluster
from tests.support.edge_training import load_default_agent, make_flow_state


@pytest.mark.parametrize(("agent_class", "has_convolutions"), [(DgCbe, True), (CDqn, False)])
def test_score_depends_on_third_node_only_with_convolutions(agent_class, has_convolutions):
    cluster = make_cluster({"a": (10, 8), "b": (10, 4), "c": (10, 2)}, [("a", "b", 0.1), ("b", "c", 0.1)])
    agent = load_default_agent(agent_class, cluster)
    flow_states = make_flow_state(cluster).as_batch()
    candidate_batch = features.build_global_features(
        flow_states, np.array([0.1]), np.array([features.STOP_ROUTE])
    ).choices
    original_score = agent.score_candidates(candidate_batch)[0]  # the move from a to b
    candidate_batch.states["nodes"][0, cluster.ids.index("c")] += 1
    has_changed = agent.score_candidates(candidate_batch)[0] != original_score
    assert has_changed == has_convolutions


def test_dg_cbe_with_zero_weights_forwards_nothing():
    cluster = make_cluster({"a": (10, 8), "b": (20, 2)}, [("a", "b", 0.01)])
    agent = load_default_agent(DgCbe, cluster)
    assert evaluate_plan(cluster, agent).flows
    agent.weights = {name: np.zeros_like(array) for name, array in agent.weights.items()}
    assert not evaluate_plan(cluster, agent).flows


def test_subclass_loads_default_checkpoint_only_with_same_layers():
    class FilteringDgCbe(DgCbe):
        def score_moves(self, flow_state, step_size):
            route_indices, advantages = super().score_moves(flow_state, step_size)
            is_allowed = flow_state.routes["target"][route_indices] != self.route_table.node_indices["n3"]
            return route_indices, advantages * is_allowed

    class DeeperDgCbe(DgCbe):
        convolution_count = 3

    assert hwctl.run("edge", agent=FilteringDgCbe, steps=1).metrics["forwarded"]
    with pytest.raises(hwctl.InputError, match="has 2 convolution and 2 MLP layers, but DeeperDgCbe has 3 and 2"):
        hwctl.run("edge", agent=DeeperDgCbe)


def test_checkpoint_with_extra_layer_is_rejected():
    class ShallowerDgCbe(DgCbe):
        convolution_count = 1

    with pytest.raises(hwctl.InputError, match='array "convolution1" is unexpected'):
        hwctl.build_agent("edge", ShallowerDgCbe)


def test_checkpoint_of_other_agent_is_rejected():
    with pytest.raises(hwctl.InputError, match="checkpoint of the agent CDqn"):
        hwctl.run("edge", agent=f"dg-cbe@{CDqn.default_checkpoint}")


def test_checkpoint_with_missing_weights_is_rejected(tmp_path):
    write_checkpoint(tmp_path / "incomplete", {"embed": np.zeros((2, 2))}, "the agent DgCbe for a Cluster")
    with pytest.raises(hwctl.InputError, match=r'incomplete has 0 convolution .* array "convolution0" is missing'):
        hwctl.run("edge", agent="dg-cbe@incomplete")
