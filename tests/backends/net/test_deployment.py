"""Tests of the files that `hwctl deploy` writes."""

import re
import stat
import subprocess
from pathlib import Path

import pytest

import hwctl
from hwctl.backends.net.config import DaemonConfig, read_config
from hwctl.backends.net.keys import read_key_pair

NAME_WITH_METACHARACTERS = 'pi "%i" $HOME\\'


def deploy_nodes(node_names=("a", "b"), force=False, **zmq_options):
    Path("rig.toml").write_text('domain = "edge"')
    addresses = {node_name: f"192.0.2.{octet}:7400" for octet, node_name in enumerate(node_names, 1)}
    return hwctl.deploy("rig.toml", set={"backend.zmq": {"addresses": addresses} | zmq_options}, force=force)


def read_public_key(node):
    return read_key_pair(Path(f"deploy/nodes/{node}/secret.key")).public


def test_redeploy_keeps_keys_and_adds_or_revokes_nodes():
    deploy_nodes()
    secret_keys = {path: path.read_bytes() for path in Path("deploy").rglob("*.key")}
    assert len(set(secret_keys.values())) == 4
    assert {stat.S_IMODE(path.stat().st_mode) for path in secret_keys} == {0o600}

    deploy_nodes(["a", "c"])
    assert {path: path.read_bytes() for path in secret_keys} == secret_keys
    authorised_keys = read_config(Path("deploy/nodes/a/daemon.toml"), DaemonConfig).authorised_keys
    assert read_public_key("b") not in authorised_keys
    assert authorised_keys[read_public_key("c")] == ("peer", "c")
    secret_key = secret_keys[Path("deploy/nodes/a/secret.key")].strip()
    assert not any(secret_key in path.read_bytes() for path in Path().rglob("*.toml"))


def test_deploy_replaces_edited_file_only_with_force():
    config_path = deploy_nodes() / "nodes/b/daemon.toml"
    edited_text = config_path.read_text() + "# edited\n"
    config_path.write_text(edited_text)
    with pytest.raises(hwctl.InputError, match=r"daemon\.toml has been edited; use --force"):
        deploy_nodes()
    assert config_path.read_text() == edited_text
    deploy_nodes(force=True)
    assert config_path.read_text() != edited_text


@pytest.mark.full
def test_unit_file_is_valid_and_hardened_and_grants_listed_resources():
    node_settings = {
        "devices": ["/dev/apex_0", "/dev/bus/usb/001/004"],
        "write_paths": ["/home/pi/100% new"],
        "groups": ["video"],
    }
    deploy_nodes(
        ["a", NAME_WITH_METACHARACTERS],
        every_node={"read_paths": ["/home/pi/models"]},
        nodes={NAME_WITH_METACHARACTERS: node_settings},
    )
    unit_paths = sorted(Path("deploy").rglob("hwctl.service"))
    for path in unit_paths:
        verify_process = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True, check=True)
        assert "hwctl" not in verify_process.stderr
        security_report = subprocess.check_output(["systemd-analyze", "security", "--offline=true", path], text=True)
        exposure_level = float(re.search(r"exposure level for \S+ (\S+)", security_report)[1])
        assert exposure_level < 2.5
    default_lines, custom_lines = (set(path.read_text().splitlines()) for path in unit_paths)
    assert 'BindReadOnlyPaths="/home/pi/models"' in default_lines
    assert 'BindReadOnlyPaths="/home/pi/models"' in custom_lines
    assert "PrivateDevices=yes" in default_lines
    assert "PrivateDevices=yes" not in custom_lines
    assert "DeviceAllow=/dev/apex_0 rw" in custom_lines
    assert "DeviceAllow=char-usb_device rw" in custom_lines
    assert 'BindPaths="/home/pi/100%% new"' in custom_lines


@pytest.mark.parametrize(
    ("zmq_options", "expected_message"),
    [
        ({"nodes": {"c": {}}}, 'nodes: unknown node "c"'),
        ({"every_node": {"read_paths": ["/a\nExecStartPre=/bin/true"]}}, "expected an absolute path"),
        ({"every_node": {"devices": ["video0"]}}, "expected a path under /dev"),
        ({"generate": True}, 'the node "a" has no service_rate, which simulated or generated load needs'),
    ],
)
def test_deploy_with_invalid_option_raises_input_error(zmq_options, expected_message):
    with pytest.raises(hwctl.InputError, match=expected_message):
        deploy_nodes(**zmq_options)
