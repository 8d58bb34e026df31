import numpy as np
import pytest

import hwctl
from hwctl.core.training.problem import evaluate_policy
from hwctl.domains.edge.problem import (
    GlobalBalancingProblem,
    LocalBalancingProblem,
    PaperBalancingProblem,
    apply_paper_move,
)
from hwctl.domains.edge.training.features import CANDIDATE_SOURCE_NODE, CANDIDATE_TARGET_NODE
from tests.support.edge_rigs import make_cluster
from tests.support.edge_training import make_flow_state

PROBLEM_CLASSES = [GlobalBalancingProblem, LocalBalancingProblem, PaperBalancingProblem]


def make_random_policy(seed):
    rng = np.random.default_rng(seed)
    return lambda choices: rng.integers(choices.counts)


def get_move_ends(candidate):
    return {candidate[CANDIDATE_SOURCE_NODE], candidate[CANDIDATE_TARGET_NODE]}


def test_paper_reward_is_latency_decrease_or_minus_one_if_illegal():
    flow_state = make_flow_state(make_cluster({"a": (10, 8.5), "b": (20, 4)}, [("a", "b", 0.1)]))
    route_a_to_b = 1
    route_b_to_a = 3
    assert apply_paper_move(*flow_state, route_b_to_a) == -1
    latency_after_s = (8.2 / 1.8 + 0.3 * (1 / 15.7 + 0.1)) / 8.5
    assert apply_paper_move(*flow_state, route_a_to_b) == pytest.approx(1 / 1.5 - latency_after_s)


def test_move_chain_offers_only_adjacent_moves_until_stop():
    problem = GlobalBalancingProblem(hwctl.load_rig("edge"), 1, "rig")
    first_move_ends = get_move_ends(problem.reset(0).candidates[0])
    move_transition = problem.step(np.array([0]))
    assert all(first_move_ends & get_move_ends(candidate) for candidate in move_transition.choices.candidates[:-1])
    assert move_transition.elapsed[0] == 1

    stop_transition = problem.step(move_transition.choices.counts - 1)
    assert stop_transition.elapsed[0] == np.inf
    assert stop_transition.rewards[0] == 0
    assert problem.stage_indices[0] == 0
    assert stop_transition.choices.counts > move_transition.choices.counts


@pytest.mark.parametrize("problem_class", PROBLEM_CLASSES)
def test_seed_determines_episodes(problem_class):
    problem = problem_class(hwctl.load_rig("edge"), 4)
    scores = evaluate_policy(problem, make_random_policy(0), seed=1)
    other_seed_scores = evaluate_policy(problem, make_random_policy(0), seed=2)
    same_seed_scores = evaluate_policy(problem, make_random_policy(0), seed=1)
    assert same_seed_scores.tolist() == scores.tolist()
    assert other_seed_scores.tolist() != scores.tolist()
    assert (scores >= 0).all()
    assert (scores < 1).all()


@pytest.mark.parametrize("problem_class", PROBLEM_CLASSES)
def test_episodes_on_single_idle_node_score_zero(problem_class):
    rig = hwctl.load_rig("edge", {"system.nodes": [{"id": "a", "service_rate": 1, "arrival_rate": 0}]})
    assert evaluate_policy(problem_class(rig, 2, "rig"), make_random_policy(0), 0).tolist() == [0, 0]


def test_problem_rejects_rig_with_too_many_routes():
    with pytest.raises(hwctl.InputError, match="too large to train on"):
        GlobalBalancingProblem(hwctl.load_rig("edge", {"system.nodes": 400}), 1, "rig")
