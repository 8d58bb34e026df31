import json
from pathlib import Path
from typing import override

import pytest

import hwctl
from hwctl.agents.usb.sarsa_mdp import SarsaMdp
from tests.support.processes import run_hwctl

STAY_ACTION = 0
ADVANCE_ACTION = 1


class CyclicMdp(SarsaMdp):
    """A Markov decision process with three states in a cycle, in which the agent either stays or advances.

    Staying gives a reward of 0. Advancing gives 10 from the last state, and -1 from the others.
    """

    discount = 0.9
    action_count = 2
    state_index = 0

    @override
    def get_state(self, observation):
        return (self.state_index,)

    @override
    def apply_action(self, state, action, observation):
        if action == STAY_ACTION:
            self.last_reward = 0
        else:
            self.last_reward = 10 if self.state_index == 2 else -1
            self.state_index = (self.state_index + 1) % 3
        return []

    @override
    def compute_reward(self, state, step):
        return self.last_reward

    @override
    def get_learning_rate(self, update_count):
        return update_count**-0.6

    @override
    def get_epsilon(self, decision_count):
        return 0.5


def test_sarsa_learns_on_policy_values():
    agent = hwctl.build_agent("usb-paper")
    agent.mdp = CyclicMdp(agent.frame_budget)
    hwctl.run("usb-paper", agent=agent, steps=20_000)
    state_values = [0.0] * 3
    for _ in range(200):  # Half of the actions are random, so the policy advances with probability 0.75.
        expected_q_values = [
            (10 if state_index == 2 else -1) + 0.9 * state_values[(state_index + 1) % 3] for state_index in range(3)
        ]
        state_values = [
            0.75 * q_value + 0.25 * 0.9 * state_value
            for q_value, state_value in zip(expected_q_values, state_values, strict=True)
        ]
    learned_q_values = [agent.q_table[(state_index,)].q_values[ADVANCE_ACTION] for state_index in range(3)]
    assert learned_q_values == pytest.approx(expected_q_values, rel=0.05)


@pytest.mark.parametrize("seed", range(20))
def test_sarsa_converges_to_paper_optimum_by_step_1000(seed):
    step_records = list(hwctl.run("usb-paper", seed=seed, steps=1300, out="run").turns())
    assert {sum(step_record.metrics.moved_bytes.values()) for step_record in step_records[999:]} == {1232}


def test_sarsa_has_less_late_data_than_fcfs_at_equal_throughput():
    [sweep_point] = hwctl.compare("usb", agents="sarsa,fcfs", seeds=3, duration=30).points
    sarsa_metrics = sweep_point.agents["sarsa"]
    fcfs_metrics = sweep_point.agents["fcfs"]
    assert sarsa_metrics["late_fraction"].mean < 0.7 * fcfs_metrics["late_fraction"].mean
    assert sarsa_metrics["throughput_bytes_per_s"].mean > 0.98 * fcfs_metrics["throughput_bytes_per_s"].mean


def test_q_table_is_saved_resumed_and_used():
    process = run_hwctl("train", "usb-paper", "--out", "table", "--steps", 900, "--json")
    assert json.loads(process.stdout)["steps"] == 900
    run_hwctl("train", "usb-paper", "--out", "table", expected_status=2)
    hwctl.train("usb-paper", out="table", steps=100, resume=True)
    resumed_agent = hwctl.build_agent("usb-paper", "sarsa@table")
    assert sum(sum(q_table_row.update_counts) for q_table_row in resumed_agent.q_table.values()) == 998

    hwctl.train("usb", out="rules", steps=3000)
    trained_agent = hwctl.build_agent("usb", "sarsa@rules")
    loaded_agent = hwctl.build_agent("usb")
    trained_agent.save(Path("copy"))
    loaded_agent.load(Path("copy"))
    assert trained_agent.q_table != {}
    assert loaded_agent.q_table == trained_agent.q_table
    assert hwctl.run("usb", agent="sarsa@rules", duration=5).metrics != hwctl.run("usb", duration=5).metrics


@pytest.mark.parametrize(
    ("rig", "agent", "message"),
    [
        ("usb", "sarsa@table", "sarsa with paper moves.*not of sarsa with rules moves"),
        ("usb", "sarsa@missing", "No such file"),
        ("usb", "sarsa@text", "not a checkpoint"),
        ("usb-paper", "fcfs@table", "takes no checkpoint"),
    ],
)
def test_invalid_checkpoint_is_rejected(rig, agent, message):
    hwctl.train("usb-paper", out="table", steps=5)
    Path("text").write_text("not a table")
    with pytest.raises(hwctl.InputError, match=message):
        hwctl.run(rig, agent=agent)
