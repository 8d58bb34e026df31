import json
from functools import reduce
from operator import add
from pathlib import Path

import pytest

import hwctl


def test_load_run_matches_recorded_run():
    run = hwctl.run("edge", steps=6, out="run", set={"faults": [{"node": "n2", "at_s": 3}]})
    assert hwctl.load_run("run") == run
    assert [record.time_s for record in run.turns()] == [2, 4, 6, 8, 10, 12]
    assert reduce(add, (record.metrics for record in run.turns())).summary() == run.metrics
    assert [(event.time_s, event.kind) for event in run.events()] == [(3, "fault"), (4, "lost")]
    assert run.read_system() == hwctl.load_rig("edge").system


def test_load_run_after_kill_ignores_truncated_line():
    step_records = list(hwctl.run("edge", steps=3, out="run").turns())
    metadata_path = Path("run/run.json")
    metadata = json.loads(metadata_path.read_text()) | {"status": "running", "steps": 0, "metrics": {}}
    metadata_path.write_text(json.dumps(metadata))
    steps_path = Path("run/steps.jsonl")
    steps_path.write_bytes(steps_path.read_bytes()[:-40])
    run = hwctl.load_run("run")
    assert run.steps == 2
    assert run.metrics == (step_records[0].metrics + step_records[1].metrics).summary()


@pytest.mark.parametrize(("content", "message"), [("{", "is damaged"), ('{"format": 9}', "upgrade hwctl")])
def test_load_run_rejects_invalid_metadata(content, message):
    Path("run.json").write_text(content)
    with pytest.raises(hwctl.InputError, match=message):
        hwctl.load_run(".")
