import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import hwctl

ENV_ID = "hwctl.gym:hwctl/Edge-v0"
TWO_NODE_OVERRIDES = {
    "system.nodes": [
        {"id": "slow", "service_rate": 9, "arrival_rate": 6},
        {"id": "quick", "service_rate": 90, "arrival_rate": 6},
    ],
    "system.links": [{"a": "slow", "b": "quick", "delay_s": 0.01}],
}


@pytest.mark.parametrize("clusters", ["rig", "random"])
def test_env_passes_checker_and_observations_stay_in_space(clusters):
    env = gymnasium.make(ENV_ID, clusters=clusters).unwrapped
    check_env(env)
    observation, _ = env.reset(seed=0)
    for _ in range(2000):
        observation, *_ = env.step(env.action_space.sample(observation["action_mask"]))
        assert observation in env.observation_space


def test_action_moves_load_between_observed_endpoints():
    offload_action = 0  # from "slow" to "quick"
    end_stage_action = 2
    env = gymnasium.make(ENV_ID, set=TWO_NODE_OVERRIDES)
    observation, _ = env.reset(seed=0)
    assert observation["ends"].tolist() == [[0, 1], [1, 0]]
    rewards = []
    terminated = False
    while not terminated:
        action = offload_action if observation["action_mask"][offload_action] else end_stage_action
        observation, reward, terminated, _, info = env.step(np.int64(action))
        rewards.append(reward)
    assert rewards[0] > 0
    assert info["worst_latency_cut"] > 0.8


def test_env_rejects_rig_of_other_domain():
    with pytest.raises(hwctl.InputError, match="domain usb"):
        gymnasium.make(ENV_ID, rig="usb")
