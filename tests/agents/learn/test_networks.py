import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hwctl.agents.learn.networks import Scorer, compute_log_probs
from hwctl.agents.learn.numpy_inference import compute_scores
from tests.support.toy_env import make_random_choices


@given(st.integers(0, 10**6))
def test_numpy_scores_log_probs_and_argmax_match_torch(seed):
    candidate_batch = make_random_choices(seed)
    network = Scorer(candidate_batch, 8)
    scores = network(candidate_batch).scores.detach()
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    assert np.allclose(compute_scores(weights, candidate_batch), scores, atol=1e-6)

    logits = 50 * scores
    logits_by_episode = logits.split(candidate_batch.counts.tolist())
    expected_log_probs = torch.cat([episode_logits.log_softmax(0) for episode_logits in logits_by_episode])
    assert np.allclose(compute_log_probs(logits, candidate_batch), expected_log_probs, atol=1e-5)

    expected_actions = [int(episode_logits.argmax()) for episode_logits in logits_by_episode]
    assert candidate_batch.best(scores.numpy()).tolist() == expected_actions
