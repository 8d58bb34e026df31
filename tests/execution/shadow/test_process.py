"""Tests of a shadow agent's subprocess, through `hwctl.run`."""

from pathlib import Path

import psutil
import pytest

import hwctl
from hwctl.execution.shadow import process


def test_shadow_matches_replay_and_does_not_affect_run():
    run = hwctl.run("usb", steps=200, shadow="edf")
    replay_result = hwctl.replay(run, agent="edf")
    assert run.shadow.steps == 200
    assert run.shadow.largest == replay_result.largest
    assert run.shadow.error is None
    assert run.metrics == hwctl.run("usb", steps=200).metrics


@pytest.mark.parametrize(
    ("statement", "expected_error"),
    [
        pytest.param("1 / 0", "ZeroDivisionError", id="raises"),
        pytest.param("os._exit(7)", "status 7", id="exits"),
        pytest.param("time.sleep(99)", "not caught up", id="hangs"),
    ],
)
def test_shadow_failure_does_not_affect_run(statement, expected_error, monkeypatch):
    monkeypatch.setattr(process, "CATCH_UP_TIMEOUT_S", 1.5)
    Path("failing.py").write_text(
        f"import hwctl, os, time\nclass Failing(hwctl.Agent):\n  def act(self, observation): print(1); {statement}"
    )
    children_before = psutil.Process().children()
    run = hwctl.run("usb", steps=50, shadow="failing.py:Failing")
    assert run.status == "completed"
    assert run.steps == 50
    assert expected_error in run.shadow.error
    assert psutil.Process().children() == children_before


def test_unknown_shadow_is_rejected_before_run_starts():
    with pytest.raises(hwctl.InputError, match='did you mean "edf"'):
        hwctl.run("usb", shadow="edff")
    assert list(Path().iterdir()) == []
