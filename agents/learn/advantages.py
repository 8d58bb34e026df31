"""Generalised advantage estimation (Schulman et al., 2016)."""

import numpy as np

from hwctl.core.jit.arrays import FeatureArray, FloatArray, IntArray
from hwctl.core.jit.kernel import kernel


@kernel
def compute_advantages(
    rewards: FloatArray, discounts: FloatArray, values: FeatureArray, next_indices: IntArray, gae_lambda: float
) -> FeatureArray:
    """Estimate the advantage of each step of interleaved trajectories, by equation 16 of Schulman et al. (2016).

    Args:
        rewards: The reward of each step, in order of time within each trajectory.
        discounts: The discount factor between each step and its successor, which is zero at the end of an episode.
        values: The state value before each step, optionally followed by values to bootstrap from.
        next_indices: The index in `values` of each step's successor. A trajectory's last step has the index of a
            bootstrap value, or its own index to bootstrap from its own value.
        gae_lambda: The weight decay of later temporal-difference errors, from 0 to 1. With 0, an advantage is the
            one-step error. Higher values reduce bias and increase variance.

    Returns:
        The advantage of each step.
    """
    advantages = np.zeros_like(values)
    for step_index in range(len(rewards) - 1, -1, -1):
        next_index = next_indices[step_index]
        td_error = rewards[step_index] + discounts[step_index] * values[next_index] - values[step_index]
        advantages[step_index] = td_error + discounts[step_index] * gae_lambda * advantages[next_index]
    return advantages[: len(rewards)]
