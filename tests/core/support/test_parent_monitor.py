import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.processes import is_running, wait_until

CHILD_SCRIPT = """
import os, pathlib, sys, time
from hwctl.core.support.parent_monitor import exit_with_parent
exit_with_parent(os.getppid(), pathlib.Path("cleaned").touch)
print(os.getpid(), flush=True)
time.sleep(60)
"""
PARENT_SCRIPT = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"


def test_child_cleans_up_and_exits_after_parent_is_killed():
    with subprocess.Popen(
        [sys.executable, "-c", PARENT_SCRIPT, CHILD_SCRIPT], stdout=subprocess.PIPE
    ) as parent_process:
        child_pid = int(parent_process.stdout.readline())
        child_process = psutil.Process(child_pid)
        assert not Path("cleaned").exists()
        parent_process.kill()
    wait_until(lambda: not is_running(child_process))
    assert Path("cleaned").exists()
