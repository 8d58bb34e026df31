import json
import shutil
from pathlib import Path

import pytest

import hwctl

STORED_RUNS_DIRECTORY = Path(__file__).parents[2] / "stored" / "1"
READERS = (
    hwctl.load_run,
    lambda run: hwctl.replay(run, agent="fcfs"),
    lambda run: hwctl.calibrate(run, out="fitted.toml"),
    lambda run: hwctl.report(run, out="page.html"),
)


def assert_all_readers_reject(message):
    for read_run in READERS:
        with pytest.raises(hwctl.InputError, match=message):
            read_run("run")


def update_metadata(**values):
    metadata_path = Path("run/run.json")
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | values))


@pytest.mark.parametrize("file_name", ["steps.jsonl", "events.jsonl"])
@pytest.mark.parametrize("status", ["completed", "running"])
def test_file_from_another_run_of_same_rig_is_rejected(file_name, status):
    for directory in ("run", "other"):
        shutil.copytree(STORED_RUNS_DIRECTORY / "usb-run", directory)
        hwctl.run(hwctl.load_run(directory).read_rig(), steps=5, out=directory, force=True)
    update_metadata(status=status)
    shutil.copy(Path("other", file_name), "run")
    assert_all_readers_reject(f"run/{file_name} does not belong to the run in run/run.json")


def test_run_without_id_rejects_steps_with_other_totals():
    shutil.copytree(STORED_RUNS_DIRECTORY / "usb-run", "run")
    step_records = list(hwctl.run("usb", steps=5, seed=7, out="other").turns())
    step_lines = Path("other/steps.jsonl").read_text().splitlines()
    records_without_id = [
        {key: value for key, value in json.loads(line).items() if key != "run_id"} for line in step_lines
    ]
    assert len(records_without_id) == len(step_records) == 5
    Path("run/steps.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records_without_id))
    assert_all_readers_reject("run/steps.jsonl does not belong .* its steps give")


def test_run_without_id_rejects_steps_of_another_domain():
    shutil.copytree(STORED_RUNS_DIRECTORY / "usb-run", "run")
    shutil.copy(STORED_RUNS_DIRECTORY / "edge-run" / "steps.jsonl", "run")
    assert_all_readers_reject("run/steps.jsonl line 1 is damaged")


@pytest.mark.parametrize(("line_count", "incomplete_line"), [(0, ""), (3, ""), (4, '{"step":5')])
def test_truncated_completed_run_is_rejected(line_count, incomplete_line):
    run = hwctl.run("usb", steps=5, out="run")
    steps_path = Path("run/steps.jsonl")
    steps_path.write_text("".join(steps_path.read_text().splitlines(keepends=True)[:line_count]) + incomplete_line)
    expected_message = f"run/steps.jsonl is truncated: it has {line_count} of the 5 steps"
    assert_all_readers_reject(expected_message)
    with pytest.raises(hwctl.InputError, match=expected_message):
        list(run.turns())


def test_truncated_events_are_rejected():
    hwctl.run(hwctl.load_run(STORED_RUNS_DIRECTORY / "usb-run").read_rig(), steps=5, out="run")
    Path("run/events.jsonl").write_text("")
    assert_all_readers_reject("run/events.jsonl is truncated: it has 0 of the")


def test_missing_step_in_completed_run_is_rejected():
    run = hwctl.run("usb", steps=5, out="run")
    steps_path = Path("run/steps.jsonl")
    step_lines = steps_path.read_text().splitlines(keepends=True)
    steps_path.write_text("".join(step_lines[:2] + step_lines[3:]))
    with pytest.raises(hwctl.InputError, match="line 3 is damaged: it has step 4; expected step 3"):
        list(run.turns())


def test_run_in_progress_opens():
    step_counts = []
    hwctl.run("usb", steps=3, out="run", progress=lambda _: step_counts.append(hwctl.load_run("run").steps))
    assert step_counts[0] == 1


def test_calibrate_and_report_accept_run_without_events_file():
    hwctl.run("usb", steps=5, out="run")
    expected_calibration = hwctl.calibrate("run", out="expected.toml")
    Path("run/events.jsonl").unlink()
    calibration = hwctl.calibrate("run", out="fitted.toml")
    assert calibration.after == expected_calibration.after
    assert "run has no events.jsonl, so the fit used only its steps." in calibration.notes
    assert "no events.jsonl" in hwctl.report("run", out="page.html").read_text()
