"""Task handlers for tests, including one that fails on request."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path


def echo(payload):
    return payload


def make_zeros(size_bytes):
    return bytes(size_bytes)


def get_node_id(delay_s):
    """Sleep for `delay_s`, and return the id of the node that runs this worker."""
    time.sleep(delay_s)
    return os.environ["HWCTL_NODE"]


class Model:
    """A task handler that imitates a machine learning model by sleeping.

    The constructor appends "load" to the file `log_path`, and sleeps for `load_s`. A call appends the task's index to
    that file, sleeps for `run_s`, and returns (task index, node id).
    """

    def __init__(self, load_s, run_s=0.0, log_path=os.devnull):
        self.run_s = run_s
        self.log_path = Path(log_path)
        self.append_log_line("load")
        time.sleep(load_s)

    def __call__(self, payload):
        task_index, *_ = payload
        self.append_log_line(task_index)
        time.sleep(self.run_s)
        return task_index, os.environ["HWCTL_NODE"]

    def append_log_line(self, line):
        with self.log_path.open("a") as log_file:
            print(line, file=log_file)


def trigger_failure(failure_mode):
    """Raise, hang, exit or crash, as `failure_mode` selects. For an unknown mode, return an unserialisable object."""
    if failure_mode == "raise":
        raise KeyError("missing key")
    if failure_mode == "hang":
        time.sleep(600)
    if failure_mode == "os._exit":
        os._exit(3)
    if failure_mode == "fork and exit":
        is_child = os.fork() == 0
        time.sleep(600 if is_child else 0)
        os._exit(4)
    if failure_mode == "segfault":
        ctypes.string_at(0)
    if failure_mode == "sys.exit":
        sys.exit()
    if failure_mode == "hang in subprocess":
        subprocess.run(["sleep", "600"], check=False)
    return object()
