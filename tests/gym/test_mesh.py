import pettingzoo
import pytest
from pettingzoo.test import api_test, seed_test

import hwctl.gym  # noqa: F401

FINISH_TIME_COLUMN = 6


def make_env():
    return pettingzoo.make("aec", "hwctl/Mesh-v0", set={"system.devices": 6})


def run_episode(policy):
    """Run one episode under `policy`, and return the mean reward per decision and `info["mean_latency_s"]`."""
    env = make_env()
    env.reset(seed=1)
    total_reward = 0.0
    task_count = 0
    for _ in env.agent_iter():
        observation, reward, _, truncated, info = env.last()
        total_reward += reward
        if truncated:
            env.step(None)
        else:
            task_count += 1
            env.step(policy(observation))
    return total_reward / task_count, info["mean_latency_s"]


def choose_earliest_finish(observation):
    return observation["observation"][observation["action_mask"] > 0, FINISH_TIME_COLUMN].argmin()


# The API test warns about dictionary observations in every masked environment except PettingZoo's own.
@pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo.test.api_test")
def test_env_passes_pettingzoo_checks():
    api_test(make_env(), num_cycles=100)
    seed_test(make_env)


def test_rewards_match_latencies_and_offloading_reduces_latency():
    offloading_reward, offloading_latency_s = run_episode(choose_earliest_finish)
    local_reward, local_latency_s = run_episode(lambda observation: 0)
    assert -offloading_reward == pytest.approx(offloading_latency_s, rel=0.02)
    assert -local_reward == pytest.approx(local_latency_s, rel=0.02)
    assert offloading_latency_s < local_latency_s
