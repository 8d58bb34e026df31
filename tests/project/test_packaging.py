"""Tests of packaging, and of the README's first command."""

import subprocess
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support import installation
from tests.support.installation import ROOT


def test_package_list_matches_source_tree():
    listed_packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    source_files = [path for name in ("hwctl", "agents", "backends") for path in (ROOT / name).rglob("*.py")]
    source_directories = {path.relative_to(ROOT).parent for path in source_files}
    expected_packages = {
        ".".join(("hwctl", *directory.parts)).replace("hwctl.hwctl", "hwctl") for directory in source_directories
    }
    assert set(listed_packages) == expected_packages


@pytest.mark.full
def test_read_only_wheel_runs_all_domains_and_reports_missing_extras():
    wheel_path = installation.build_wheel()
    with zipfile.ZipFile(wheel_path) as wheel:
        assert {name.partition("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"hwctl"}
    venv_directory = installation.install_hwctl(wheel_path.as_uri())
    assert installation.can_run_default_agents(venv_directory)
    stdout_text = installation.run_read_only(venv_directory, "demo", "--live-s", "1", "--out", "demo.html")
    for domain in installation.DOMAINS:
        assert f"{domain} (sim, modelled)" in stdout_text
    assert "edge (zmq, measured)" in stdout_text
    assert "mesh (zmq, measured)" in stdout_text
    assert "pip install '.[quantum]'" in stdout_text
    assert Path("demo.html").read_text().count("<section") == 10
    assert "lacking  extra learn" in installation.run_read_only(venv_directory, "doctor")


@pytest.mark.full
def test_readme_demo_command_runs_from_any_directory():
    stdout_text = subprocess.check_output([ROOT / "tools" / "run", "demo", "--live-s", "1"], text=True)
    assert "quantum (qiskit, modelled)" in stdout_text
    assert "Left out" not in stdout_text
    assert len(list(Path().glob("runs/*/report.html"))) == 1
