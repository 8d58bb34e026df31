"""Tests of policy validation, and of the scoring kernels compared with PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.agents.learn.networks import Scorer
from hwctl.agents.mesh.trained_policy import export_perceptron
from hwctl.domains.mesh import Perceptron, Policy, Table
from hwctl.domains.mesh.policy import features, scoring
from hwctl.domains.mesh.policy.features import FEATURES
from hwctl.domains.mesh.problem import OffloadingProblem


def trace_short_episode(policy):
    return OffloadingProblem(hwctl.load_rig("mesh"), 1).trace_episode(policy, np.random.default_rng(0), 10)


@pytest.mark.parametrize("width", [5, 32])
def test_perceptron_choices_match_torch_network(width):
    torch.manual_seed(width)
    network = Scorer(trace_short_episode(Policy("random", noise=1.0)).choices, width)
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    episode_trace = trace_short_episode(Policy("network", perceptron=export_perceptron(weights)))
    scores = network(episode_trace.choices).scores.detach().numpy()
    chosen_scores = scores[episode_trace.choices.row_offsets + episode_trace.actions]
    best_scores = scores[episode_trace.choices.row_offsets + episode_trace.choices.best(scores)]
    assert chosen_scores == pytest.approx(best_scores, abs=1e-5)
    assert episode_trace.actions.any()


def test_noise_samples_from_softmax():
    sample_count = 6000
    feature_rows = np.zeros((3, len(FEATURES)), np.float32)
    feature_rows[:, features.LOAD] = [0, 1, 2]
    compiled_policy = scoring.compile_policy(Policy("", {"load": 1}, noise=2))
    activations = np.zeros(scoring.ACTIVATIONS_SHAPE, np.float32)
    rng = np.random.default_rng(0)
    chosen_indices = [
        scoring.choose_candidate(compiled_policy, feature_rows, activations, rng) for _ in range(sample_count)
    ]
    softmax_weights = np.exp([0, 0.5, 1])
    assert np.bincount(chosen_indices) / sample_count == pytest.approx(
        softmax_weights / softmax_weights.sum(), abs=0.02
    )


@given(st.lists(st.floats(0, 4, width=32), min_size=len(FEATURES), max_size=len(FEATURES)))
def test_cell_index_matches_numpy(values):
    feature_row = np.array(values, np.float32)
    thresholds_by_feature = {"load": [1, 2, 3], "work": [], "own_load": [0.5]}
    bin_indices = [
        np.digitize(feature_row[FEATURES.index(feature_name)], thresholds, right=True)
        for feature_name, thresholds in thresholds_by_feature.items()
    ]
    assert scoring.compute_cell_index(scoring.compile_cuts(thresholds_by_feature), feature_row) == np.ravel_multi_index(
        bin_indices, (4, 1, 2)
    )


@pytest.mark.parametrize(
    ("policy", "expected_message"),
    [
        (Policy("", {"finnish_s": 1}), 'did you mean "finish_s"'),
        (Policy("", {"load": float("nan")}), "not well formed"),
        (Policy("", sample=-1), "not well formed"),
        (Policy("", perceptron=Perceptron(4, b"abc")), "has 3 bytes"),
        (Policy("", table=Table({"load": [1]}, [0])), "1 values for 2 cells"),
        (Policy("", table=Table({"true_finish_s": [1]}, [0, 0])), "unknown feature"),
        ({"finish_s": -1}, "is a Policy"),
    ],
)
def test_invalid_policy_is_rejected_and_keeps_previous_policy(policy, expected_message):
    with hwctl.open_backend("mesh") as backend:
        backend.reset()
        backend.step(Policy("previous", {"backlog_s": np.float32(-1)}))
        with pytest.raises(hwctl.ActionError, match=expected_message):
            backend.step(policy)
        assert backend.step().observation.policy == "previous"
