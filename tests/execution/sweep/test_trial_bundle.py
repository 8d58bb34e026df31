"""Tests of the bundle that carries a trial's files to a Dask worker."""

import shutil
from pathlib import Path

import pytest

import hwctl
from hwctl.execution.sweep.trial import Trial, TrialConfig
from hwctl.execution.sweep.trial_bundle import TrialBundle
from tests.support.user_project import write_project


@pytest.mark.parametrize("use_absolute_paths", [False, True])
def test_trial_bundle_runs_without_source_files(use_absolute_paths):
    rig_path = write_project(Path("project").absolute() if use_absolute_paths else Path("project"))
    overrides = {"agent.share_file": str(rig_path.with_name("share.txt"))} if use_absolute_paths else {}
    config = TrialConfig(hwctl.load_rig(rig_path, overrides), "custom.py:Custom", "sim", steps=3, duration=None)
    expected_result = Trial(config, seed=1, budget_fraction=1.0).run()
    bundle = TrialBundle.from_config(config)
    assert sorted(path.name for path in bundle.files) == ["custom.py", "share.txt", "sibling.py"]
    shutil.rmtree("project")
    assert bundle.run_trial(seed=1, budget_fraction=1.0) == expected_result
