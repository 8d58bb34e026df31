from functools import partial, reduce
from operator import add
from pathlib import Path

import pytest

import hwctl
from hwctl.core.results.writer import RunWriter
from hwctl.execution import run_recorder


def test_long_run_respects_size_limit_and_preserves_totals(monkeypatch):
    monkeypatch.setattr(run_recorder, "RunWriter", partial(RunWriter, max_bytes=2_000_000))
    run = hwctl.run("edge", agent="rule", steps=2000, out="run")
    step_records = list(run.turns())
    assert Path("run/steps.jsonl").stat().st_size <= 2_000_000
    assert sum(record.span for record in step_records) == 2000
    assert step_records[-1].span == 1
    assert reduce(add, (record.metrics for record in step_records)).summary() == pytest.approx(run.metrics)


def test_overwriting_run_requires_force():
    hwctl.run("edge", steps=2, out="run")
    with pytest.raises(hwctl.InputError, match="already holds a run"):
        hwctl.run("edge", steps=1, out="run")
    assert hwctl.load_run("run").steps == 2
    hwctl.run("edge", steps=1, out="run", force=True)
    assert len(list(hwctl.load_run("run").turns())) == 1


def test_runs_in_same_second_get_unique_directories():
    assert len({hwctl.run("edge", agent="local", steps=1, out=True).run_dir for _ in range(3)}) == 3
