import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from hwctl.domains.edge.queueing.model import compute_loads
from hwctl.domains.edge.queueing.overload import UTILISATION_AFTER_SHEDDING, find_feasible_plan
from hwctl.domains.edge.training.random_clusters import build_cluster_model
from tests.support.edge_rigs import draw_cluster


def solve_max_served_rate(routes, rates, max_utilisation):
    identity_matrix = np.eye(len(rates.up))
    constraint_matrix = np.vstack([identity_matrix[:, routes.source], identity_matrix[:, routes.target]])
    upper_bounds = np.append(rates.arrival_rate, rates.capacity * max_utilisation)
    return -linprog(-np.ones(len(routes.source)), A_ub=constraint_matrix, b_ub=upper_bounds).fun


@given(draw_cluster())
def test_feasible_plan_sheds_no_more_than_linear_programme(cluster):
    routes, node_rates = build_cluster_model(cluster)
    shares, utilisation_limits = find_feasible_plan(routes, node_rates, 0.9)
    node_loads = compute_loads(routes, node_rates.arrival_rate, shares)
    assert (node_loads < node_rates.capacity * utilisation_limits).all()
    assert node_loads.sum() >= solve_max_served_rate(routes, node_rates, UTILISATION_AFTER_SHEDDING) - 1e-3
    if solve_max_served_rate(routes, node_rates, 0.899) > node_rates.arrival_rate.sum() - 1e-9:
        assert (utilisation_limits == 0.9).all()


@given(draw_cluster(), st.integers(0, 100))
def test_warm_start_sheds_same_load_and_keeps_feasible_shares(cluster, seed):
    routes, node_rates = build_cluster_model(cluster)
    initial_shares = np.random.default_rng(seed).random(len(routes.source))
    initial_shares /= np.add.reduceat(initial_shares, routes.first[:-1])[routes.source]
    cold_plan = find_feasible_plan(routes, node_rates, 0.9)
    warm_plan = find_feasible_plan(routes, node_rates, 0.9, initial_shares)
    cold_loads = compute_loads(routes, node_rates.arrival_rate, cold_plan.shares)
    warm_loads = compute_loads(routes, node_rates.arrival_rate, warm_plan.shares)
    assert warm_loads.sum() == pytest.approx(cold_loads.sum())
    assert (warm_loads < node_rates.capacity * cold_plan.utilisation_limits).all()
    if (compute_loads(routes, node_rates.arrival_rate, initial_shares) < 0.9 * node_rates.capacity).all():
        assert warm_plan.shares == pytest.approx(initial_shares)
