import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from sb3_contrib import MaskablePPO

import hwctl

ENV_ID = "hwctl.gym:hwctl/Quantum-v0"


def compute_mean_score(env, policy, episode_count):
    scores = []
    for seed in range(episode_count):
        observation, info = env.reset(seed=seed)
        terminated = False
        while not terminated:
            observation, _, terminated, _, info = env.step(policy(observation))
        scores.append(info["weighted_success_rate"])
    return np.mean(scores)


@pytest.mark.parametrize("rig", ["quantum", "quantum-paper"])
def test_env_passes_gymnasium_checker(rig):
    env = gymnasium.make(ENV_ID, rig=rig).unwrapped
    check_env(env)
    assert env.observation_space.keys() == {"nodes", "tasks", "global", "action_mask"}


def test_first_legal_action_policy_matches_fifo_score():
    [comparison_point] = hwctl.compare("quantum", agents="fifo", seeds=60).points
    mean_score = compute_mean_score(gymnasium.make(ENV_ID), lambda observation: observation["action_mask"].argmax(), 60)
    assert mean_score == pytest.approx(comparison_point.agents["fifo"]["weighted_success_rate"].mean, abs=0.04)


def test_masked_action_is_penalised_and_keeps_state():
    env = gymnasium.make(ENV_ID)
    observation, _ = env.reset(seed=0)
    next_observation, reward, *_ = env.step(observation["action_mask"].argmin())
    assert reward < 0
    assert all(np.array_equal(observation[key], next_observation[key]) for key in observation)


@pytest.mark.full
def test_maskable_ppo_improves_with_training():
    env = gymnasium.make(ENV_ID, rig="quantum-paper")
    model = MaskablePPO(
        "MultiInputPolicy", env, n_steps=512, batch_size=128, n_epochs=4, learning_rate=3e-3, gamma=0.9, seed=0
    )

    def sample_action(observation):
        action, _ = model.predict(observation, action_masks=observation["action_mask"].astype(bool))
        return action

    untrained_score = compute_mean_score(env, sample_action, 10)
    model.learn(8192)
    assert compute_mean_score(env, sample_action, 10) > untrained_score + 0.05
