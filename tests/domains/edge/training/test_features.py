import numpy as np
import pytest
from msgspec.structs import replace

from hwctl.domains.edge import Cluster
from hwctl.domains.edge.training import features
from tests.support.edge_rigs import make_cluster
from tests.support.edge_training import make_flow_state
from tools.bench.edge_clusters import generate_cluster

STEP_SIZES = np.array([0.1])


def build_global_choices(cluster):
    flow_states = make_flow_state(cluster).as_batch()
    return features.build_global_features(flow_states, STEP_SIZES, np.array([features.STOP_ROUTE])).choices


def build_local_choices(cluster, node_indices=None):
    """Return a `Choices` batch with the state features and candidate load transfers of each node in `node_indices`.

    The features describe only that node and its neighbours. `node_indices` defaults to all nodes of `cluster`.
    """
    node_indices = np.arange(len(cluster.nodes)) if node_indices is None else np.array(node_indices)
    flow_states = make_flow_state(cluster).as_batch()
    return features.build_local_features(flow_states, STEP_SIZES, np.zeros_like(node_indices), node_indices).choices


def test_features_are_invariant_to_time_unit():
    cluster = generate_cluster(15, 3)
    scaled_nodes = [
        replace(node, service_rate=1024 * node.service_rate, arrival_rate=1024 * node.arrival_rate)
        for node in cluster.nodes
    ]
    scaled_cluster = Cluster(scaled_nodes, [replace(link, delay_s=link.delay_s / 1024) for link in cluster.links])
    for build_choices in (build_global_choices, build_local_choices):
        candidate_batch = build_choices(cluster)
        scaled_choices = build_choices(scaled_cluster)
        assert candidate_batch.states.tobytes() == scaled_choices.states.tobytes()
        assert candidate_batch.candidates == pytest.approx(scaled_choices.candidates)


def test_local_features_ignore_non_adjacent_nodes():
    def build_candidates(node_index, last_arrival_rate):
        rates_by_node_id = {"a": (10, 7), "b": (10, 4), "c": (10, last_arrival_rate)}
        cluster = make_cluster(rates_by_node_id, [("a", "b", 0.1), ("b", "c", 0.1)])
        return build_local_choices(cluster, [node_index]).candidates

    assert np.array_equal(build_candidates(0, last_arrival_rate=2), build_candidates(0, last_arrival_rate=8))
    assert not np.array_equal(build_candidates(1, last_arrival_rate=2), build_candidates(1, last_arrival_rate=8))
