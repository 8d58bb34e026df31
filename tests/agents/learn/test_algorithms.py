import os
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from hwctl.agents.learn import settings
from hwctl.agents.learn.a2c import a2c
from hwctl.agents.learn.a3c import a3c
from hwctl.agents.learn.dqn import dqn
from hwctl.agents.learn.networks import NetworkOutput, Scorer
from hwctl.agents.learn.ppo import ppo
from hwctl.core.budget import Budget
from hwctl.core.training.problem import evaluate_policy
from tests.support.toy_env import CHAIN_LENGTH, OPTIMAL_RETURN, ChainProblem

DISCOUNT = 0.9
COMMON_SETTINGS = {"episodes": 64, "discount": DISCOUNT, "learning_rate": 0.01}
SETTINGS_BY_ALGORITHM = {
    dqn: settings.Dqn(**COMMON_SETTINGS, batch=128, target_every=20, lookahead=2, memory=5000, exploration=0.1),
    a2c: settings.A2c(**COMMON_SETTINGS, rollout=8),
    a3c: settings.A3c(**COMMON_SETTINGS, rollout=8),
    ppo: settings.Ppo(**COMMON_SETTINGS, rollout=16, batch=256),
}


@pytest.fixture(autouse=True)
def _make_tests_importable_in_workers(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])


class BilinearNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.score_layer = nn.Bilinear(1, 2, 1)
        self.value_layer = nn.Linear(2, 1)

    def forward(self, choices):
        states = torch.from_numpy(choices.states)
        scores = self.score_layer(torch.from_numpy(choices.candidates), states[choices.owners])
        return NetworkOutput(scores[:, 0], self.value_layer(states)[:, 0])


def make_scorer():
    return Scorer(ChainProblem(1).reset(0), 16)


def train_and_evaluate(algorithm, network, step_count=50_000):
    """Train `network` on `ChainProblem`, and return the mean episode return of its greedy policy."""
    budget = Budget(step_count)
    with closing(algorithm(network, ChainProblem, SETTINGS_BY_ALGORITHM[algorithm], budget, 0)) as training_rounds:
        while budget.fraction < 1:
            budget.spent_steps += next(training_rounds)

    def choose_greedily(candidate_batch):
        return candidate_batch.best(network(candidate_batch).scores.detach().numpy())

    return evaluate_policy(ChainProblem(200), choose_greedily, 1).mean()


@pytest.mark.parametrize("algorithm", SETTINGS_BY_ALGORITHM, ids=lambda algorithm: algorithm.__name__)
def test_algorithm_learns_optimal_policy(algorithm):
    assert train_and_evaluate(algorithm, make_scorer()) == OPTIMAL_RETURN


def test_dqn_learns_true_q_values():
    network = make_scorer()
    train_and_evaluate(dqn, network, 100_000)
    candidate_batch = ChainProblem(100).reset(0)
    network_output = network(candidate_batch)
    advantages = network_output.scores.detach().numpy()
    max_advantages = np.maximum.reduceat(advantages, candidate_batch.row_offsets)
    mean_advantages = np.add.reduceat(advantages, candidate_batch.row_offsets) / candidate_batch.counts
    max_q_values = network_output.values.detach().numpy() + max_advantages - mean_advantages
    assert max_q_values.mean() == pytest.approx(DISCOUNT ** (CHAIN_LENGTH - 1), abs=0.1)


@pytest.mark.parametrize("algorithm", [dqn, ppo], ids=lambda algorithm: algorithm.__name__)
def test_algorithm_with_custom_network_learns_optimal_policy(algorithm):
    assert train_and_evaluate(algorithm, BilinearNetwork()) == OPTIMAL_RETURN


@pytest.mark.full
def test_a3c_with_suspended_worker_keeps_training():
    initial_children = set(psutil.Process().children())

    def create_problem_with_pid_file(episode_count):
        Path(f"{os.getpid()}.pid").touch()
        return ChainProblem(episode_count)

    def find_workers():
        return [psutil.Process(int(pid_file.stem)) for pid_file in Path().glob("*.pid")]

    network = make_scorer()
    budget = Budget(seconds=600)
    with closing(a3c(network, create_problem_with_pid_file, SETTINGS_BY_ALGORITHM[a3c], budget, 0)) as training_rounds:
        while len(find_workers()) < 2:
            next(training_rounds)
        worker_processes = find_workers()
        worker_processes[0].suspend()
        try:
            next(training_rounds)
            weights_at_suspension = network.score.weight.clone()
            step_count = 0
            while step_count < 5000:
                step_count += next(training_rounds)
        finally:
            worker_processes[0].resume()
    assert not torch.equal(weights_at_suspension, network.score.weight)
    assert initial_children.union(psutil.Process().children()).isdisjoint(worker_processes)
