"""Tests of how the fatal error of a local daemon reaches the caller."""

from pathlib import Path

import pytest
import tomli_w

import hwctl
from hwctl.core.errors import FileError


def test_local_daemon_config_error_is_attributed_to_rig():
    # The controller does not import handlers, so only the daemon can detect the misspelt attribute.
    rig_tables = {
        "domain": "edge",
        "system": {"nodes": [{"id": "a", "service_rate": 10, "arrival_rate": 1}]},
        "backend": {"zmq": {"handlers": {"square_root": "math:sqr"}}},
    }
    rig_path = Path("rig.toml").resolve()
    rig_path.write_text(tomli_w.dumps(rig_tables))
    with pytest.raises(FileError, match='did you mean "sqrt"') as error_info:
        hwctl.run(rig_path, backend="zmq", steps=1)
    error = error_info.value
    assert error.path == rig_path
    assert str(error).startswith(f"{rig_path}: handlers: ")
    assert "daemon.toml" not in str(error)
