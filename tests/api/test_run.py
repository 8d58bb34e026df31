"""Tests of `hwctl.run`."""

from pathlib import Path

import numpy as np
import pytest

import hwctl
from hwctl.domains.edge import Plan

IDLE_AGENT_SOURCE = """
import hwctl

class Idle(hwctl.Agent):
    def act(self, observation):
        return None
"""


def test_agent_observes_every_step_with_applied_action():
    observed_steps = []

    class RecordingAgent(hwctl.Agent):
        def act(self, observation):
            return Plan({}, {"n1": 0.5}) if not observed_steps else None

        def observe(self, step):
            observed_steps.append((step.action.shed, step.done))

    hwctl.run("edge", agent=RecordingAgent, steps=2)
    assert observed_steps == [({"n1": 0.5}, False), ({"n1": 0.5}, True)]


def test_agent_exception_fails_run_and_keeps_recorded_steps():
    class FailingAgent(hwctl.Agent):
        def act(self, observation):
            return 1 / 0 if any(observation.latency_s) else None

    with pytest.raises(hwctl.AgentError, match=r"step 2: ZeroDivisionError.*test_run.py line"):
        hwctl.run("edge", agent=FailingAgent, out="run")
    run = hwctl.load_run("run")
    assert run.status == "failed"
    assert run.steps == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"agent": "solvr"}, 'did you mean "solver"'),
        ({"agent": "idle.py"}, "name the class too"),
        ({"agent": "idle.py:Idel"}, 'did you mean "Idle"'),
        ({"agent": "math:pi"}, "must be a subclass of hwctl.Agent"),
        ({"backend": "cloud"}, "expected one of remote, sim, zmq"),
        ({"steps": 0}, "steps is 0"),
        ({"seed": -1, "agent": "local"}, "the seed is -1"),
    ],
)
def test_run_rejects_invalid_argument(arguments, message):
    Path("idle.py").write_text(IDLE_AGENT_SOURCE)
    with pytest.raises(hwctl.InputError, match=message):
        hwctl.run("edge", **arguments)


def test_run_suggests_file_syntax_for_unimportable_module():
    Path("unimported.py").write_text(IDLE_AGENT_SOURCE)
    with pytest.raises(hwctl.InputError, match=r"write unimported\.py:Idle"):
        hwctl.run("edge", agent="unimported:Idle")


def test_run_accepts_numpy_scalars():
    run = hwctl.run("edge", steps=np.int64(2), seed=np.int64(1), set={"workload.scale": np.float64(0.5)})
    assert run.metrics == hwctl.run("edge", steps=2, seed=1, set={"workload.scale": 0.5}).metrics


def test_default_duration_extends_past_last_fault():
    run = hwctl.run("edge", agent="local", set={"faults": [{"node": "n1", "at_s": 90, "for_s": 10}]})
    assert run.steps == 80
