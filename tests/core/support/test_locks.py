import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from hwctl import InputError
from hwctl.core.support.locks import lock_output_directory, lock_output_file
from tests.support.processes import start_process, wait_until

HOLDER_SCRIPT = """
import time
from pathlib import Path
from hwctl.core.support.locks import lock_output_directory

with lock_output_directory(Path("out")):
    Path("locked").touch()
    time.sleep(60)
"""


def test_lock_excludes_another_process_until_holder_is_killed():
    Path("link").symlink_to("out")
    with start_process(sys.executable, "-c", HOLDER_SCRIPT):
        wait_until(Path("locked").exists)
        for directory_name in ("out", "link"):
            with (
                pytest.raises(InputError, match=f"another process is working on {directory_name}"),
                lock_output_directory(Path(directory_name)),
            ):
                pass
    with lock_output_directory(Path("out")):
        pass
    assert list(Path("out").iterdir()) == []


def test_lock_has_one_holder_among_competing_threads():
    Path("out").mkdir()
    holder_indices = []
    holder_counts = []

    def acquire_repeatedly(thread_index):
        for _ in range(100):
            with suppress(InputError), lock_output_directory(Path("out")):
                holder_indices.append(thread_index)
                Path("out/result").write_text("")
                holder_counts.append(len(holder_indices))
                holder_indices.remove(thread_index)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(acquire_repeatedly, range(4)))
    assert set(holder_counts) == {1}


def test_lock_removes_only_empty_directories_that_it_created():
    Path("existing").mkdir()
    with lock_output_directory(Path("existing/new/out")):
        assert Path("existing/new/out").is_dir()
    assert list(Path().rglob("*")) == [Path("existing")]


def test_file_lock_excludes_same_path_even_with_force():
    with lock_output_file(Path("a.html"), force=False), lock_output_file(Path("b.html"), force=False):
        with pytest.raises(InputError, match=r"working on a\.html"), lock_output_file(Path("a.html"), force=True):
            pass
        Path("a.html").touch()
    with pytest.raises(InputError, match="--force"), lock_output_file(Path("a.html"), force=False):
        pass
    assert list(Path().iterdir()) == [Path("a.html")]
