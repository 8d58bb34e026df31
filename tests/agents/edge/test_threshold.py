import pytest
from hypothesis import given
from msgspec.structs import replace

from hwctl.agents.edge.threshold import Rule
from hwctl.domains.edge import Plan
from hwctl.domains.edge.queueing.plan_report import build_nominal_observation, evaluate_plan
from tests.support.edge_rigs import draw_cluster, make_cluster


def test_busy_node_forwards_to_least_loaded_neighbour_until_under_threshold():
    cluster = make_cluster({"a": (10, 8), "b": (10, 5), "c": (10, 1)}, [("a", "b", 0.1), ("a", "c", 0.1)])
    [flow] = evaluate_plan(cluster, Rule(Rule.Options(), cluster, 0)).flows
    assert flow.source == "a"
    assert flow.target == "c"
    assert flow.rate == pytest.approx(4 * 0.3)


def test_idle_node_stops_forwarding():
    cluster = make_cluster({"a": (10, 2), "b": (10, 5)}, [("a", "b", 0.1)])
    observation = replace(build_nominal_observation(cluster), plan=Plan({"a": {"b": 0.6}}))
    assert Rule(Rule.Options(), cluster, 0).act(observation) == Plan()


@given(draw_cluster())
def test_forwarding_keeps_receivers_under_cap(cluster):
    for node in evaluate_plan(cluster, Rule(Rule.Options(), cluster, 0)).nodes:
        assert node.utilisation <= max(0.9, node.arrival_rate / node.capacity) + 1e-9
