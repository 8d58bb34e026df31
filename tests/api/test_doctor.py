"""Tests of `hwctl.doctor` and its command."""

import json
from importlib import metadata
from pathlib import Path

import pytest

import hwctl
from tests.support.processes import run_hwctl


def collect_error_messages(rig, **options):
    return [diagnostic.detail for diagnostic in hwctl.doctor(rig, **options) if diagnostic.verdict == "problem"]


@pytest.mark.parametrize("rig", [None, "edge", "mesh", "quantum"])
def test_doctor_accepts_rigs_that_need_no_hardware(rig):
    assert collect_error_messages(rig) == []


def test_doctor_reports_missing_extra_and_outdated_package(monkeypatch):
    requirements = ["numpy>=99", 'no-such-package; extra == "dask"']
    monkeypatch.setattr(metadata, "requires", lambda name: requirements)
    diagnostics_by_subject = {diagnostic.subject: diagnostic for diagnostic in hwctl.doctor("edge")}
    assert diagnostics_by_subject["packages"].verdict == "problem"
    assert "not >=99" in diagnostics_by_subject["packages"].detail
    assert diagnostics_by_subject["extra dask"].verdict == "lacking"
    assert "pip install '.[dask]'" in diagnostics_by_subject["extra dask"].detail


def test_doctor_reports_all_rig_problems():
    device_names = {"fast": "fake_bogata", "medium": "fake_manila"}
    overrides = {"agent.name": "ppo@missing.safetensors", "backend.qiskit.devices": device_names}
    expected_fragments = ("missing.safetensors: No such file", 'did you mean "fake_bogota"', "has 7 qubits")
    for expected_fragment, error_message in zip(
        expected_fragments, collect_error_messages("quantum", set=overrides), strict=True
    ):
        assert expected_fragment in error_message


def test_doctor_command_with_problem_fails_and_writes_no_files():
    stdout_text = run_hwctl("doctor", "usb", "--json", expected_status=1).stdout
    last_diagnostic = json.loads(stdout_text)["findings"][-1]
    assert last_diagnostic["subject"] == "backend pyusb"
    assert last_diagnostic["verdict"] == "problem"
    assert list(Path().iterdir()) == []
