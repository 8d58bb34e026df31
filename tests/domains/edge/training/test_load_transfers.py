import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwctl.domains.edge.queueing.model import predict_latencies
from hwctl.domains.edge.queueing.overload import find_feasible_plan
from hwctl.domains.edge.training import load_transfers
from hwctl.domains.edge.training.load_transfers import STEP_SIZES
from hwctl.domains.edge.training.random_clusters import build_cluster_model
from tests.support.edge_rigs import draw_cluster, make_cluster
from tests.support.edge_training import make_flow_state


@given(draw_cluster(), st.lists(st.tuples(st.integers(0, 100), st.sampled_from(list(STEP_SIZES))), max_size=40))
def test_moves_conserve_flow_respect_limits_and_match_model(cluster, moves):
    routes, node_rates = build_cluster_model(cluster)
    initial_plan = find_feasible_plan(routes, node_rates, cluster.max_utilisation)
    flow_state = load_transfers.build_flow_state(routes, node_rates, initial_plan)
    for route_index, step_size in moves:
        load_transfers.apply_global_move(*flow_state, route_index % len(flow_state.routes), step_size)
    shares = flow_state.compute_shares(node_rates)
    prediction = predict_latencies(routes, node_rates, shares)
    initial_prediction = predict_latencies(routes, node_rates, initial_plan.shares)
    assert (shares >= 0).all()
    assert prediction.admitted_rate == pytest.approx(initial_prediction.admitted_rate)
    assert (prediction.utilisation < initial_plan.utilisation_limits).all()
    assert flow_state.nodes["latency_s"] == pytest.approx(prediction.latency_s)


def test_transfer_returns_reverse_flow_before_forwarding():
    flow_state = make_flow_state(make_cluster({"a": (10, 5), "b": (10, 5)}, [("a", "b", 0.1)]))
    route_a_to_b = 1
    route_b_to_a = 3
    for route_index, requested_load in ((route_a_to_b, 1.0), (route_b_to_a, 1.5)):
        returned_load, forwarded_load = load_transfers.clip_transfer(*flow_state, route_index, requested_load)
        load_transfers.apply_transfer(*flow_state, route_index, returned_load, forwarded_load)
    assert flow_state.routes["flow"].tolist() == [5, 0, 4.5, 0.5]
