"""Tests of the `remote` backend against a server in another thread or process."""

import json
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from typing import override

import pytest
import zmq

import hwctl
from hwctl.core.backend import RunContext
from hwctl.domains.edge import Plan
from hwctl.testing import check_backend
from tests.support.processes import find_free_addresses, run_hwctl, start_process, wait_until

SHEDDING_PLAN = Plan(shed={"n1": 0.5})


@contextmanager
def serve_in_thread(rig_name, overrides=None, backend="sim", force=False):
    """Run `hwctl.serve` on a free port in a background thread. Yield the loaded rig once the server is ready."""
    [address] = find_free_addresses(1)
    rig = hwctl.load_rig(rig_name, {"backend.remote.address": address} | (overrides or {}))
    stop_event = threading.Event()
    thread = threading.Thread(target=hwctl.serve, args=(rig, backend), kwargs={"stop": stop_event, "force": force})
    thread.start()
    try:
        wait_until(lambda: not hwctl.open_backend(rig, "remote").diagnose())
        yield rig
    finally:
        stop_event.set()
        thread.join()


def get_edge_simulator_class():
    return type(hwctl.open_backend("edge"))


def list_timed_observations(run):
    return [(step_record.time_s, step_record.observation) for step_record in run.turns()]


@pytest.mark.parametrize("domain", ["edge", "mesh", "quantum", "usb"])
def test_remote_backend_conforms_and_reproduces_local_run(domain):
    overrides = {"workload.tasks": 10} if domain == "quantum" else None
    step_count = None if domain == "quantum" else 4
    with serve_in_thread(domain, overrides) as rig:
        check_backend(rig, "remote")
        local_run = hwctl.run(rig, backend="sim", seed=3, steps=step_count, out="sim")
        remote_run = hwctl.run(rig, backend="remote", seed=3, steps=step_count, out="remote")
    assert remote_run.metrics == local_run.metrics
    assert remote_run.figures == "modelled"
    assert list_timed_observations(remote_run) == list_timed_observations(local_run)


def test_served_backend_writes_capture_after_comparison():
    endpoint_name = hwctl.load_rig("usb").system.endpoints[0].name
    overrides = {f"workload.{endpoint_name}.file": "capture.bin"}
    hwctl.run("usb", set=overrides, steps=50)
    expected_capture = Path("capture.bin").read_bytes()
    Path("capture.bin").unlink()
    with serve_in_thread("usb", overrides) as rig:
        hwctl.compare(rig, backend="remote", agents=["edf"], seeds=1, steps=5)
        assert not Path("capture.bin").exists()
        hwctl.run(rig, backend="remote", steps=50)
    assert expected_capture
    assert Path("capture.bin").read_bytes() == expected_capture


def test_idle_controller_triggers_safe_state_and_can_resume_until_takeover():
    safe_plans = []

    class RecordingBackend(get_edge_simulator_class()):
        @override
        def make_safe(self):
            super().make_safe()
            safe_plans.append(self._plan)

    with serve_in_thread("edge", {"backend.remote.quiet_s": 0.5}, RecordingBackend) as rig:
        first_controller = hwctl.open_backend(rig, "remote")
        second_controller = hwctl.open_backend(rig, "remote")
        events = []
        with first_controller, second_controller:
            second_controller.prepare()
            first_controller.reset(context=RunContext(on_event=events.append))
            first_controller.step(SHEDDING_PLAN)
            with pytest.raises(hwctl.BackendError, match="one controller at a time"):
                second_controller.reset()

            assert wait_until(lambda: safe_plans) == [Plan()]
            assert first_controller.step().action == SHEDDING_PLAN
            assert [event.kind for event in events] == ["served", "safe state"]

            wait_until(lambda: len(safe_plans) == 2)
            second_controller.reset()
            with pytest.raises(hwctl.BackendError, match="another controller took over"):
                first_controller.step()
            first_controller.close()
            assert not second_controller.step().done


def test_capture_file_is_replaced_only_with_force_on_both_ends():
    capture_path = Path("capture")
    with serve_in_thread("usb", {"workload.samples": {"file": "capture"}}, force=True) as rig:
        hwctl.run(rig, backend="remote", steps=50)
        original_content = capture_path.read_bytes()
        with pytest.raises(hwctl.InputError, match=r"on the server: .*--force on both ends"):
            hwctl.run(rig, backend="remote", steps=1)
        assert capture_path.read_bytes() == original_content
        hwctl.run(rig, backend="remote", steps=1, force=True)
    assert len(capture_path.read_bytes()) < len(original_content)


def test_make_safe_failure_reaches_controller_and_server_keeps_serving():
    class FailingBackend(get_edge_simulator_class()):
        @override
        def make_safe(self):
            raise OSError("the valve is stuck")

    with serve_in_thread("edge", {"backend.remote.quiet_s": 0.1}, FailingBackend) as rig:
        backend = hwctl.open_backend(rig, "remote")
        events = []
        backend.reset(context=RunContext(on_event=events.append))

        def is_unsafe_after_idle_timeout():
            time.sleep(0.3)
            backend.step()
            return events[-1].kind == "not safe"

        wait_until(is_unsafe_after_idle_timeout)
        with pytest.raises(hwctl.BackendError, match="on the server: OSError: the valve is stuck"):
            backend.close()


def test_remote_backend_validates_actions_like_local_backend():
    with serve_in_thread("usb") as rig, hwctl.open_backend(rig, "remote") as backend:
        backend.reset()
        assert backend.step({"samples": 2}).action[0] == ("samples", 2)
        with pytest.raises(hwctl.ActionError):
            backend.step(float("nan"))
    with serve_in_thread("edge") as rig, hwctl.open_backend(rig, "remote") as backend:
        backend.reset()
        with pytest.raises(hwctl.ActionError):
            backend.step({"n1": {"n2": 1.0}})


def test_step_is_applied_once_across_reconnect():
    with serve_in_thread("edge") as rig, hwctl.open_backend(rig, "remote") as backend:
        backend.reset()
        connection = backend._io_thread.connections["server"]
        original_handle_frame = connection.handle_frame
        dropped_frames = []

        def drop_first_step_response(frame, now_s):
            is_step_response = len(frame) > 500
            if is_step_response and not dropped_frames:
                dropped_frames.append(frame)
                connection.mark_lost("injected disconnect", now_s)
            else:
                original_handle_frame(frame, now_s)

        connection.handle_frame = drop_first_step_response
        task_count = backend.step().metrics.tasks
        assert len(dropped_frames) == 1
        assert backend.time_s == 2
    assert task_count == hwctl.run(rig, steps=1).metrics["tasks"]


def test_mismatched_rig_or_key_is_reported_with_cause():
    with serve_in_thread("edge") as rig:
        address_override = {"backend.remote.address": rig.backend_options["remote"]["address"]}
        with pytest.raises(hwctl.InputError, match=r"system\.period_s differs in the server's rig"):
            hwctl.run("edge", backend="remote", set=address_override | {"system.period_s": 1})

        run = hwctl.run("edge", backend="remote", steps=1, set=address_override | {"workload.scale": 2}, out="run")
        assert list(run.events())[-1].details == {"differs": "workload.scale"}
        recorded_rig = json.loads(Path("run/run.json").read_text())["rig"]
        assert recorded_rig["workload"]["scale"] == rig.workload.scale

        _, unknown_secret_key = zmq.curve_keypair()
        Path("remote-keys/controller/secret.key").write_bytes(unknown_secret_key)
        with pytest.raises(hwctl.BackendError, match="refused our key"):
            hwctl.run(rig, backend="remote")

        shutil.rmtree("remote-keys/controller")
        with pytest.raises(hwctl.InputError, match="run `hwctl serve`"):
            hwctl.run(rig, backend="remote")


@pytest.mark.full
def test_cli_compares_sequentially_and_reports_lost_server():
    [address] = find_free_addresses(1)
    set_options = ("--set", f"backend.remote.address={address}", "--set", "backend.remote.connect_s=1")
    with start_process("hwctl", "serve", "usb", *set_options, stderr=subprocess.PIPE) as server_process:
        assert "listening" in server_process.stderr.readline()
        run_hwctl("compare", "usb", "--backend", "remote", "--seeds", 2, "--steps", 3, *set_options)
        command = ("hwctl", "run", "usb", "--backend", "remote", "--duration", "forever", "--out", "run", *set_options)
        with start_process(*command, stderr=subprocess.PIPE) as controller_process:
            wait_until(Path("run/steps.jsonl").exists)
            time.sleep(0.2)
            server_process.terminate()
            _, controller_stderr = controller_process.communicate(timeout=60)
        assert server_process.wait(30) == 0
        assert controller_process.returncode == 1
    assert controller_stderr.splitlines()[-2].startswith("error: cannot reach `hwctl serve`")
    assert hwctl.load_run("run").steps > 0
