import errno
import os
from pathlib import Path

import pytest

from hwctl import InputError
from hwctl.core.support import files


def test_write_atomic_failure_keeps_existing_file():
    files.write_atomic(Path("file"), b"old")
    with pytest.raises(TypeError):
        files.write_atomic(Path("file"), "not bytes")
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("file", b"old")]


def test_write_atomic_error_on_full_disk_names_target_path(monkeypatch):
    def raise_disk_full(file_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space left") as exception_info:
        files.write_atomic(Path("run.json"), b"new")
    assert exception_info.value.errno == errno.ENOSPC
    assert exception_info.value.filename == "run.json"
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("target", "error_type"), [("directory", IsADirectoryError), ("file/nested/run.json", NotADirectoryError)]
)
def test_write_atomic_error_keeps_type_and_names_target_path(target, error_type):
    Path("directory").mkdir()
    Path("file").touch()
    with pytest.raises(error_type) as exception_info:
        files.write_atomic(Path(target), b"new")
    assert exception_info.value.filename == target


def test_open_atomic_keeps_error_about_another_file():
    with pytest.raises(FileNotFoundError) as exception_info, files.open_atomic(Path("copy")) as file:
        file.write(Path("missing").read_bytes())
    assert exception_info.value.filename == "missing"


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (None, '"format" is missing; expected an integer from 1 to 2$'),
        (0, '"format" is 0; expected an integer from 1 to 2$'),
        ("1", "\"format\" is '1'; expected an integer from 1 to 2$"),
        (True, '"format" is True; expected an integer from 1 to 2$'),
        (3, "has format 3, .* upgrade hwctl$"),
    ],
)
def test_check_format_suggests_upgrade_only_for_newer_format(version, message):
    with pytest.raises(InputError, match=message):
        files.check_format(Path("run.json"), version, newest_format=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('```toml\ndomain = "edge"\n```', "remove the Markdown code fence"),
        ('domain\N{NO-BREAK SPACE}= "edge"', "line 1.* U.00A0 NO-BREAK SPACE"),
        ("domain = “edge”", "line 1.* U.201C LEFT DOUBLE QUOTATION MARK"),
    ],
)
def test_read_toml_error_names_pasted_character(text, message):
    Path("rig.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        files.read_toml(Path("rig.toml"), newest_format=1)
