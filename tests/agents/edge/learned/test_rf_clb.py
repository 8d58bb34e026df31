from itertools import product

import numpy as np
import pytest
from sklearn.svm import SVR

import hwctl
from hwctl.agents.edge.learned.rf_clb import HORIZON, RfClb, learn_q_values
from hwctl.domains.edge.problem import LocalBalancingProblem
from hwctl.domains.edge.training.features import MOVE_SOURCE_TIME_DECREASE, MOVE_TARGET_TIME_INCREASE
from hwctl.domains.edge.training.load_transfers import apply_local_move
from tests.support.edge_rigs import make_cluster
from tests.support.edge_training import load_default_agent, make_flow_state


def test_q_learning_matches_exhaustive_search():
    cluster = make_cluster({"a": (10, 8), "b": (20, 4), "c": (12, 6)}, [("a", "b", 0.05), ("a", "c", 0.1)])
    route_indices = np.array([1, 2])  # from a to b, and from a to c
    step_size = 0.05
    discount = 0.9
    best_returns = np.full(2, -np.inf)
    for action_indices in product(range(2), repeat=HORIZON):
        flow_state = make_flow_state(cluster)
        discounted_rewards = [
            discount**step_index * apply_local_move(*flow_state, route_indices[action_index], step_size, 0)
            for step_index, action_index in enumerate(action_indices)
        ]
        best_returns[action_indices[0]] = max(best_returns[action_indices[0]], np.cumsum(discounted_rewards).max())
    q_values = learn_q_values(
        *make_flow_state(cluster),
        route_indices,
        step_size,
        episode_count=3000,
        learning_rate=0.1,
        discount=discount,
        rng=np.random.default_rng(0),
    )
    assert q_values == pytest.approx([*best_returns, 0], rel=0.02)


def test_scores_match_scikit_learn_predictions():
    rig = hwctl.load_rig("edge")
    candidate_batch = LocalBalancingProblem(rig, 200).reset(0)
    agent = load_default_agent(RfClb, rig.system)
    is_move = candidate_batch.candidates.any(axis=1)
    regression_inputs = np.hstack([candidate_batch.candidates, candidate_batch.states[candidate_batch.owners]])[is_move]
    svr_model = SVR(gamma=0.5)
    agent.fit_regression(
        svr_model,
        regression_inputs,
        regression_inputs[:, MOVE_SOURCE_TIME_DECREASE] - regression_inputs[:, MOVE_TARGET_TIME_INCREASE],
    )
    scores = agent.score_candidates(candidate_batch)
    assert scores[is_move] == pytest.approx(svr_model.predict(regression_inputs * agent.weights["scale"]), abs=1e-3)
    assert not scores[~is_move].any()
