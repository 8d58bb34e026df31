"""The forward pass of a trained `Scorer` in NumPy, so that agents can run without torch."""

import numpy as np

from hwctl.core.jit.arrays import FeatureArray
from hwctl.core.training.problem import Choices
from hwctl.core.training.trained_agent import Weights


def compute_scores(weights: Weights, choices: Choices) -> FeatureArray:
    """Return the score that a trained `Scorer` network gives each candidate action in `choices`.

    `weights` is the network's state dict, as NumPy arrays.
    """
    state_embeddings = choices.states @ weights["state.weight"].T + weights["state.bias"]
    first_preactivations = choices.candidates @ weights["candidate.weight"].T
    first_preactivations += state_embeddings[choices.owners]
    second_preactivations = np.maximum(first_preactivations, 0) @ weights["hidden.weight"].T + weights["hidden.bias"]
    return np.asarray(np.maximum(second_preactivations, 0) @ weights["score.weight"][0])
