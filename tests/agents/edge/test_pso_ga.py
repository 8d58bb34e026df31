from hwctl.agents.edge.pso_ga import PsoGa
from hwctl.domains.edge.queueing.plan_report import evaluate_plan
from tools.bench.edge_clusters import generate_cluster


def compute_worst_latency_s(seed=0, **options):
    cluster = generate_cluster(15, 300)
    return evaluate_plan(cluster, PsoGa(PsoGa.Options(**options), cluster, seed)).worst_node_latency_s


def test_seed_determines_plan():
    latency_s = compute_worst_latency_s(iterations=3)
    assert compute_worst_latency_s(iterations=3) == latency_s
    assert compute_worst_latency_s(seed=1, iterations=3) != latency_s


def test_more_iterations_lower_latency():
    assert compute_worst_latency_s(iterations=300) < compute_worst_latency_s(iterations=3)


def test_time_budget_stops_search():
    assert compute_worst_latency_s(iterations=10**15, budget_s=0.2) < compute_worst_latency_s(iterations=3)
