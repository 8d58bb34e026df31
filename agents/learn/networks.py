"""The output type that the algorithms require of a network, and the default MLP scoring network."""

from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, from_numpy, nn

from hwctl.agents.learn.scorer_specs import VALUE_WIDTH
from hwctl.core.training.problem import Choices


class NetworkOutput(NamedTuple):
    """The candidate actions' scores and the state values, which a network's `forward(choices)` returns."""

    scores: Tensor
    """One score for each candidate: a policy logit in PPO, A2C and A3C, and an advantage in DQN."""
    values: Tensor
    """One state value for each episode."""


class Scorer(nn.Module):
    """The default network, with two MLPs: one scores each candidate action, and the other estimates the state value.

    Args:
        example_choices: Any `Choices` of the problem. Only its numbers of feature columns are used.
        width: The number of units in each hidden layer of the scoring MLP. The value MLP always has 64.
        encoded_state_size: The number of columns that `encode_states` returns. With the default, None, it is the
            number of state features.
    """

    def __init__(self, example_choices: Choices, width: int, encoded_state_size: int | None = None) -> None:
        super().__init__()
        encoded_state_size = encoded_state_size or example_choices.states.shape[1]
        critic_input_size = encoded_state_size + example_choices.critic_features.shape[1]
        # Checkpoints store these attribute names.
        self.candidate = nn.Linear(example_choices.candidates.shape[1], width, bias=False)
        """The first layer's weights for the candidate features."""
        self.state = nn.Linear(encoded_state_size, width)
        """The first layer's weights for the encoded state."""
        self.hidden = nn.Linear(width, width)
        """The second layer."""
        self.score = nn.Linear(width, 1, bias=False)
        """The output layer, which gives one score per candidate."""
        self.value = nn.Sequential(
            nn.Linear(critic_input_size, VALUE_WIDTH),
            nn.ReLU(inplace=True),
            nn.Linear(VALUE_WIDTH, VALUE_WIDTH),
            nn.ReLU(inplace=True),
            nn.Linear(VALUE_WIDTH, 1),
        )
        """The value network, which only training uses."""

    @override
    def forward(self, choices: Choices) -> NetworkOutput:
        """Score the candidates and estimate the state values.

        Args:
            choices: One decision in each episode. Its `critic_features` affect only the values.

        Returns:
            A score for each row of `choices.candidates`, and a value for each episode.
        """
        encoded_states = self.encode_states(from_numpy(choices.states))
        state_embeddings = self.state(encoded_states).index_select(0, from_numpy(choices.owners))
        activations = torch.addmm(state_embeddings, from_numpy(choices.candidates), self.candidate.weight.T).relu_()
        scores = self.hidden(activations).relu_() @ self.score.weight[0]
        critic_inputs = torch.hstack([encoded_states, from_numpy(choices.critic_features)])
        return NetworkOutput(scores, self.value(critic_inputs).squeeze(1))

    def encode_states(self, states: Tensor) -> Tensor:
        """Transform the state features before both MLPs read them; subclasses may override this.

        Args:
            states: One row of features for each episode.

        Returns:
            One row of `encoded_state_size` columns for each episode. By default, `states` unchanged.
        """
        return states


def sum_by_episode(candidate_values: Tensor, choices: Choices) -> Tensor:
    """Return each episode's sum of `candidate_values`, which has one value per row of `choices.candidates`."""
    return candidate_values.new_zeros(len(choices)).index_add(0, from_numpy(choices.owners), candidate_values)


def compute_log_probs(scores: Tensor, choices: Choices) -> Tensor:
    """Return each candidate's log-probability, by applying a log-softmax to `scores` within each episode."""
    max_scores = np.maximum.reduceat(scores.detach().numpy(), choices.row_offsets)
    shifted_scores = scores - from_numpy(max_scores[choices.owners])
    log_normalisers = sum_by_episode(shifted_scores.exp(), choices).log()
    return shifted_scores - log_normalisers.index_select(0, from_numpy(choices.owners))
