"""Tests that secrets in a rig or an override are never written to a run, a comparison, a report or a fitted rig."""

import json
import stat
from pathlib import Path

import pytest

import hwctl
from hwctl.core.config.secrets import REDACTED, check_not_redacted, redact_secrets, redact_sweep_points

SECRET = "s3cr3t-value"
RIG = f"""
domain = "edge"

[system]
nodes = [{{ id = "a", service_rate = 10, arrival_rate = 8 }}, {{ id = "b", service_rate = 20, arrival_rate = 2 }}]
links = [{{ a = "a", b = "b", delay_s = 0.02 }}]

[backend.zmq]
addresses = {{ a = "127.0.0.1:7401", b = "127.0.0.1:7402" }}
handlers.size = {{ call = "builtins:len", options = {{ auth = {{ header = "{SECRET}" }} }} }}
nodes.b.handlers.size = {{ call = "builtins:len", options = {{ keys = ["{SECRET}"] }} }}
"""


class TokenAgent(hwctl.Agent):
    class Options(hwctl.Options, frozen=True):
        api_token: str = ""
        end_token: str = "eos"
        options: dict[str, int] = {}

    def act(self, observation):
        return None


@pytest.fixture(autouse=True)
def _write_rig(_use_temporary_directory):
    Path("rig.toml").write_text(RIG)


def list_files_with_secret():
    return {str(path) for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (
            {"call": "f", "options": {"n": 1, "d": {"k": "v"}}},
            {"call": "f", "options": {"n": REDACTED, "d": {"k": REDACTED}}},
        ),
        (
            {"secret_key": "x", "accessToken": "y", "options": 3},
            {"secret_key": REDACTED, "accessToken": REDACTED, "options": 3},
        ),
        ([{"API_KEY": "x", "db_password": "y"}], [{"API_KEY": REDACTED, "db_password": REDACTED}]),
        ({"tokenizer": "bert", "max_token": 5, "token": ""}, {"tokenizer": "bert", "max_token": 5, "token": ""}),
    ],
)
def test_redact_secrets_replaces_only_secrets(value, expected):
    assert redact_secrets(value) == expected


def test_redacted_value_in_list_is_rejected():
    redacted_options = redact_secrets({"servers": [{"host": "a"}, {"api_key": SECRET}]})
    with pytest.raises(hwctl.InputError, match=r"no value for agent\.servers\[1\]\.api_key;"):
        check_not_redacted(redacted_options, "rig.toml", "agent")


def test_swept_secrets_stay_distinguishable():
    point_overrides = [
        {"a.options.key": secret_value, "a.options.size": size} for secret_value in ("x", "y") for size in (1, 2)
    ]
    redacted_points = redact_sweep_points(point_overrides, ["a.options.key", "a.options.size"])
    expected_values = [[f"{REDACTED} {ordinal}", size] for ordinal in (1, 2) for size in (1, 2)]
    assert [list(point.values()) for point in redacted_points] == expected_values


def test_outputs_contain_no_secret():
    overrides = {"backend.zmq.handlers.size.options.other": SECRET, "agent.api_token": SECRET}
    hwctl.run("rig.toml", agent=TokenAgent, set=overrides, steps=10, out="run")
    hwctl.compare("rig.toml", agents=[TokenAgent], set=overrides, seeds=1, steps=2, out="comparison")
    hwctl.calibrate("run", out="fitted.toml")
    hwctl.report("run", "comparison", out="report.html")
    assert list_files_with_secret() == {"rig.toml"}


def test_replay_needs_secret_option_again():
    hwctl.run("rig.toml", agent=TokenAgent, set={"agent.api_token": SECRET}, steps=2, out="run")
    with pytest.raises(hwctl.InputError, match=r"no value for agent\.api_token"):
        hwctl.replay("run", agent=TokenAgent)
    assert hwctl.replay("run", agent=TokenAgent, set={"agent.api_token": SECRET}).steps == 2


def test_replay_reuses_options_that_are_not_secret():
    hwctl.run("rig.toml", agent=TokenAgent, set={"agent.options": {"depth": 3}}, steps=2, out="run")
    assert hwctl.load_run("run").read_metadata().rig["agent"]["options"] == {"depth": 3}
    assert hwctl.replay("run", agent=TokenAgent).steps == 2


def test_report_of_unredacted_comparison_contains_no_secret():
    overrides = {"backend.zmq.handlers.size.options.other": SECRET}
    hwctl.compare("rig.toml", agents=["local"], set=overrides, seeds=1, steps=2, out="comparison")
    comparison_path = Path("comparison/comparison.json")
    comparison_path.write_text(comparison_path.read_text().replace(REDACTED, SECRET))
    hwctl.report("comparison", out="report.html")
    assert list_files_with_secret() == {"rig.toml", "comparison/comparison.json"}


def test_rig_fitted_to_unredacted_run_simulates_but_does_not_deploy():
    hwctl.run("rig.toml", steps=10, out="run")
    metadata_path = Path("run/run.json")
    metadata_path.write_text(metadata_path.read_text().replace(json.dumps(REDACTED), json.dumps(SECRET)))
    calibration = hwctl.calibrate("run", out="fitted.toml")
    assert list_files_with_secret() == {"rig.toml", "run/run.json"}
    assert any("backend.zmq.handlers.size.options.auth.header" in note for note in calibration.notes)
    assert hwctl.run("fitted.toml", steps=1).status == "completed"
    with pytest.raises(hwctl.InputError, match=r"no value for backend\.zmq\.handlers\.size\.options\.auth\.header"):
        hwctl.deploy("fitted.toml")


def test_deployed_secrets_are_readable_only_by_owner():
    hwctl.deploy("rig.toml")
    paths_with_secret = list_files_with_secret() - {"rig.toml"}
    assert paths_with_secret == {"deploy/nodes/a/daemon.toml", "deploy/nodes/b/daemon.toml"}
    assert {stat.S_IMODE(Path(path).stat().st_mode) for path in paths_with_secret} == {0o600}
