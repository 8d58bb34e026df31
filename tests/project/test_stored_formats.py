"""Tests that files in every released format still load. Add new samples to tests/stored, but never edit old ones."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

import hwctl
from hwctl.backends.net.config import ClientConfig, DaemonConfig, read_config
from tests.support.fake_ibm_service import FakeJob, serve_fake_ibm_service

DOMAINS = ("edge", "mesh", "quantum", "usb")
SAMPLE_DIRECTORIES = sorted((Path(__file__).parents[1] / "stored").iterdir())


@pytest.fixture(params=SAMPLE_DIRECTORIES, ids=lambda directory: directory.name)
def sample_directory(request):
    return request.param


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("domain", DOMAINS)
def test_stored_rig_equals_recorded_rig(sample_directory, domain):
    rig = hwctl.load_rig(sample_directory / f"{domain}.toml")
    recorded_rig = hwctl.load_run(sample_directory / f"{domain}-run").read_rig()
    assert rig.system == recorded_rig.system
    assert rig.workload == recorded_rig.workload
    assert rig.faults == recorded_rig.faults


@pytest.mark.parametrize("domain", DOMAINS)
def test_stored_run_steps_sum_to_metrics(sample_directory, domain):
    run = hwctl.load_run(sample_directory / f"{domain}-run")
    first_step, *other_steps = run.turns()
    assert sum(other_steps, first_step).metrics.summary() == pytest.approx(run.metrics)
    event_count = len(list(run.events()))
    assert event_count == (run.run_dir / "events.jsonl").read_text().count("\n")
    assert event_count > 0


def test_stored_checkpoints_reproduce_recorded_actions(sample_directory):
    for domain, agent_name in json.loads((sample_directory / "agents.json").read_text()).items():
        agent_spec = f"{agent_name}@{sample_directory / agent_name}.safetensors"
        assert hwctl.replay(sample_directory / f"{domain}-run", agent=agent_spec).disagreements == 0


def test_stored_comparison_renders_report(sample_directory):
    report_path = hwctl.report(sample_directory / "comparison", out="page.html")
    assert "workload.scale = 0.5" in report_path.read_text()


def test_stored_trials_survive_resume(sample_directory):
    shutil.copytree(sample_directory / "sweep", "sweep")
    stored_trials = read_json_lines(Path("sweep/trials.jsonl"))
    hwctl.compare(
        sample_directory / "edge.toml", agents=["solver", "local"], seeds=3, steps=3, out="sweep", resume=True
    )
    trial_records = read_json_lines(Path("sweep/trials.jsonl"))
    assert len(stored_trials) == 4
    assert trial_records[:4] == stored_trials
    assert len(trial_records) == 6  # Only the added seed was run.


def test_stored_shadow_result_loads_every_field(sample_directory):
    run_directory = sample_directory / "shadow-run"
    shadow_result = hwctl.load_run(run_directory).shadow
    assert shadow_result.disagreements == 3
    assert msgspec.to_builtins(shadow_result) == json.loads((run_directory / "shadow.json").read_text())


def test_stored_batch_collects_pending_job_without_resubmitting(sample_directory, monkeypatch):
    shutil.copytree(sample_directory / "batch", "batch")
    pending_job = FakeJob(**json.loads((sample_directory / "batch-provider-job.json").read_text()))
    with serve_fake_ibm_service(monkeypatch) as service:
        service.jobs.append(pending_job)
        batch = hwctl.resume_circuits("batch", set={"backend.qiskit.poll_s": 0.05})
    assert [circuit_result.status for circuit_result in batch.results] == [
        "completed",
        "completed",
        "completed",
        "failed",
    ]
    assert [circuit_result.counts for circuit_result in batch.results] == [{"01": 16}, {"110": 16}, {"1011": 8}, None]
    assert [circuit_result.job for circuit_result in batch.results] == ["job0", "job0", "job1", None]
    assert service.jobs == [pending_job]


def test_stored_daemon_and_client_configs_load(sample_directory):
    daemon_config = read_config(sample_directory / "daemon.toml", DaemonConfig)
    client_config = read_config(sample_directory / "client.toml", ClientConfig)
    assert daemon_config.id == "a"
    assert daemon_config.listen == client_config.nodes["a"].address
    assert daemon_config.peers["b"] == client_config.nodes["b"]
    assert list(daemon_config.handlers) == ["size"]
