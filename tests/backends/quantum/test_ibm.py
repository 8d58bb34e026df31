"""Tests of job submission with IBM's real client, against a fake service that records which jobs are billed."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.quantum_info import SparsePauliOp

import hwctl
from hwctl.qpu.jobs import job_queue
from tests.support.circuits import (
    get_most_frequent_outcome,
    make_bitstring_circuit,
    make_ghz_circuit,
    write_bitstring_circuits,
)
from tests.support.fake_ibm_service import API_TOKEN, JOB_FAILURE_REASON, SubmitFault, serve_fake_ibm_service
from tests.support.processes import run_hwctl, start_process, wait_until

BITSTRINGS = ["01", "110", "1011", "00110"]
FAST_POLLING = {"backend.qiskit.poll_s": 0.05}


@pytest.fixture
def service(monkeypatch):
    with serve_fake_ibm_service(monkeypatch) as service:
        yield service


def run_batch(bitstrings=BITSTRINGS, **options):
    default_options = {"fleet": "ibm_manila", "set": FAST_POLLING, "out": "run"}
    return hwctl.run_circuits(map(make_bitstring_circuit, bitstrings), **default_options | options)


def resume_batch(**options):
    return hwctl.resume_circuits("run", set=FAST_POLLING, **options)


def get_outcomes(batch):
    """Return the most frequent outcome of each circuit in `batch`, or None for a circuit without counts."""
    return [result.counts and get_most_frequent_outcome(result.counts) for result in batch.results]


def test_batch_shares_one_job_with_separate_counts(service):
    bitstrings = [f"{value:05b}" for value in range(32)]
    batch = run_batch(bitstrings)
    assert get_outcomes(batch) == bitstrings
    assert len(service.jobs) == 1
    assert service.billed_circuit_count == 32
    assert batch.qpu_s == pytest.approx(2 + 32 * 1024 * 258e-6, rel=0.03)
    assert API_TOKEN not in "".join(path.read_text(errors="ignore") for path in Path("run").iterdir())


def test_jobs_split_by_shot_count_and_at_shot_limit(service, monkeypatch):
    monkeypatch.setattr(job_queue, "MAX_JOB_SHOTS", 250)
    bitstring_shot_pairs = [(bitstring, shot_count) for bitstring in BITSTRINGS for shot_count in (100, 10)]
    submissions = [
        hwctl.Submission(make_bitstring_circuit(bitstring), shot_count)
        for bitstring, shot_count in bitstring_shot_pairs
    ]
    batch = hwctl.run_circuits(submissions, fleet="ibm_manila", set=FAST_POLLING)
    assert [result.counts for result in batch.results] == [
        {bitstring: shot_count} for bitstring, shot_count in bitstring_shot_pairs
    ]
    assert sorted(len(job.decode_program().items) for job in service.jobs) == [2, 2, 4]


def test_batch_over_budget_is_not_submitted_until_budget_is_raised(service):
    with pytest.raises(hwctl.InputError, match=r"about 104\.\d s of device time, and max_qpu_s leaves 60"):
        run_batch(["01"] * 4, shots=100_000, set=FAST_POLLING | {"backend.qiskit.max_qpu_s": 60})
    assert service.jobs == []
    assert get_outcomes(resume_batch(max_qpu_s=120)) == ["01"] * 4


@pytest.mark.parametrize("remaining_quota_s", [0, 2])
def test_batch_over_quota_is_not_submitted_until_quota_is_raised(service, remaining_quota_s):
    service.remaining_quota_s = remaining_quota_s
    with pytest.raises(hwctl.BackendError, match=f"quota has {remaining_quota_s} s left"):
        run_batch()
    assert service.jobs == []
    service.remaining_quota_s = 600
    assert get_outcomes(resume_batch()) == BITSTRINGS


@pytest.mark.full
def test_detached_batch_is_collected_by_later_commands(service):
    service.completes_jobs = False
    file_names = write_bitstring_circuits(*BITSTRINGS)
    detached_output = json.loads(
        run_hwctl("quantum", "run", *file_names, "--fleet", "ibm_manila", "--detach", "--json").stdout
    )
    assert {result["status"] for result in detached_output["results"]} == {"pending"}
    assert {result["job"] for result in detached_output["results"]} == {"job0"}
    assert {result["node"] for result in detached_output["results"]} == {"ibm_manila"}
    for path in Path().glob("*.qasm"):
        path.unlink()
    run_directory = detached_output["run_dir"]
    assert get_outcomes(hwctl.resume_circuits(run_directory, detach=True)) == [None] * 4
    service.completes_jobs = True
    resumed_output = json.loads(run_hwctl("quantum", "run", "--resume", run_directory, "--json").stdout)
    assert [get_most_frequent_outcome(result["counts"]) for result in resumed_output["results"]] == BITSTRINGS
    assert [result["measured_fidelity"] for result in resumed_output["results"]] == [1] * 4
    assert get_outcomes(hwctl.resume_circuits(run_directory)) == BITSTRINGS
    assert len(service.jobs) == 1


@pytest.mark.parametrize(
    ("fault", "expected_job_count"),
    [
        (SubmitFault.DISCONNECT_BEFORE_ACCEPT, 1),
        (SubmitFault.DISCONNECT_AFTER_ACCEPT, 1),
        (SubmitFault.BAD_GATEWAY_AFTER_ACCEPT, 2),
        (SubmitFault.BAD_GATEWAY_AFTER_COMPLETION, 2),
        (SubmitFault.TOO_MANY_REQUESTS, 1),
    ],
)
def test_submission_with_fault_is_billed_once(service, fault, expected_job_count):
    service.submit_faults.append(fault)
    assert get_outcomes(run_batch()) == BITSTRINGS
    assert [job.status for job in service.jobs if job.status != "Cancelled"] == ["Completed"]
    assert len(service.jobs) == expected_job_count


def test_batch_is_resumable_after_all_submit_attempts_fail(service):
    service.submit_faults.extend([SubmitFault.DISCONNECT_BEFORE_ACCEPT] * 4)
    with pytest.raises(hwctl.BackendError, match="cannot send a job to ibm_manila"):
        run_batch()
    batch = resume_batch()
    assert get_outcomes(batch) == BITSTRINGS
    assert batch.qpu_s == resume_batch().qpu_s
    assert batch.qpu_s < 4


def test_failed_polls_do_not_resubmit_job(service):
    service.failing_poll_count = 5
    events = []
    assert get_outcomes(run_batch(on_event=events.append)) == BITSTRINGS
    assert [event.kind for event in events].count("poll failed") >= 3
    assert len(service.jobs) == 1


def test_resume_finds_job_by_tag_after_kill_during_submission(service):
    service.submit_faults.append(SubmitFault.HANG_AFTER_ACCEPT)
    file_names = write_bitstring_circuits(*BITSTRINGS)
    command = ("hwctl", "quantum", "run", *file_names, "--fleet", "ibm_manila", "--out", "run")
    with start_process(*command, stdout=subprocess.DEVNULL):
        wait_until(lambda: service.jobs)
        with pytest.raises(hwctl.InputError, match="another process is working on run"):
            resume_batch()
    with Path("run/jobs.jsonl").open("a") as job_log:
        job_log.write('{"time_s":1,"kind":"jo')  # A partially written line.
    assert get_outcomes(resume_batch()) == BITSTRINGS
    assert get_outcomes(resume_batch()) == BITSTRINGS
    assert len(service.jobs) == 1


def test_resume_does_not_resubmit_missing_job(service):
    service.completes_jobs = False
    run_batch(detach=True)
    job = service.jobs.pop()
    results = resume_batch().results
    assert {result.status for result in results} == {"pending"}
    assert all(result.error.startswith("job job0 cannot be found") for result in results)
    assert service.jobs == []
    service.jobs = [job]
    service.completes_jobs = True
    assert get_outcomes(resume_batch()) == BITSTRINGS


def test_failed_job_fails_its_circuits_with_reported_reason(service):
    service.final_status = "Failed"
    results = run_batch().results
    assert {result.status for result in results} == {"failed"}
    assert all(JOB_FAILURE_REASON in result.error for result in results)
    resume_batch()
    assert len(service.jobs) == 1


def test_least_busy_uses_queue_lengths_and_skips_offline_device(service):
    service.queue_lengths = {"ibm_manila": 90, "ibm_jakarta": 4}
    batch_options = {"fleet": "ibm_manila,ibm_jakarta", "agent": "least-busy", "force": True}
    assert {result.node for result in run_batch(**batch_options).results} == {"ibm_jakarta"}
    service.offline_backends = {"ibm_jakarta"}
    *narrow_results, wide_result = run_batch([*BITSTRINGS, "1010101"], **batch_options).results
    assert {result.node for result in narrow_results} == {"ibm_manila"}
    assert "on ibm_jakarta, the device is not operational" in wide_result.error


def test_mixed_fleet_runs_snapshots_locally(service):
    local_result, remote_result = run_batch(["1010101", "10"], fleet="ibm_manila,fake_melbourne").results
    assert local_result.node == "fake_melbourne"
    assert local_result.job is None
    assert remote_result.node == "ibm_manila"
    assert remote_result.job == "job0"


def test_generated_circuits_on_real_device_require_generate_option(service):
    overrides = FAST_POLLING | {
        "system.nodes": 1,
        "backend.qiskit.devices.n1": "ibm_manila",
        "workload.tasks": 5,
        "workload.rate": 100,
    }
    with pytest.raises(hwctl.InputError, match="generate = true"):
        hwctl.run("quantum-paper", backend="qiskit", set=overrides)
    run = hwctl.run("quantum-paper", backend="qiskit", set=overrides | {"backend.qiskit.generate": True}, out="run")
    assert run.figures == "measured"
    assert run.metrics["measured_fidelity"] == 1
    assert service.billed_circuit_count == 5
    recorded_job_ids = [event.details["job"] for event in run.events() if event.kind == "job"]
    assert recorded_job_ids == [job.id for job in service.jobs]


def test_estimator_budget_covers_all_calls(service):
    circuit = QuantumCircuit(1)
    circuit.ry(Parameter("angle"), 0)
    estimator = hwctl.Estimator("ibm_manila", max_qpu_s=10, set=FAST_POLLING)
    [result] = estimator.run([(circuit, SparsePauliOp("X"), [[1.5708], [-1.5708]])]).result()
    assert result.data.evs.tolist() == [1, -1]
    estimator.run([(circuit, "Z", [0])])
    with pytest.raises(hwctl.InputError, match="max_qpu_s leaves 2"):
        estimator.run([(circuit, "Z", [0])])
    assert len(service.jobs) == 2


def test_rejected_job_does_not_affect_other_jobs(service):
    service.submit_faults.append(SubmitFault.BAD_REQUEST)
    submissions = [hwctl.Submission(make_bitstring_circuit("10"), np.int64(shot_count)) for shot_count in (5, 6)]
    rejected_result, accepted_result = hwctl.run_circuits(submissions, fleet="ibm_manila", set=FAST_POLLING).results
    assert "its job was refused" in rejected_result.error
    assert accepted_result.counts == {"10": 6}
    assert len(service.jobs) == 1


def test_job_deleted_during_wait_raises_backend_error(service):
    def delete_submitted_job(event):
        if event.kind == "job":
            service.jobs.clear()

    with pytest.raises(hwctl.BackendError, match="no longer lists job0"):
        run_batch(on_event=delete_submitted_job)


def test_force_does_not_overwrite_pending_job(service):
    service.completes_jobs = False
    run_batch(detach=True)
    with pytest.raises(hwctl.InputError, match="jobs that are not collected"):
        run_batch(force=True)


def test_resume_retries_circuits_of_offline_device(service):
    service.offline_backends = {"ibm_manila"}
    assert {result.status for result in run_batch().results} == {"failed"}
    service.offline_backends = set()
    assert get_outcomes(resume_batch()) == BITSTRINGS


def test_every_row_runs_if_transpiler_removes_all_parameters(service):
    angle = Parameter("angle")
    circuit = QuantumCircuit(1, 1)
    circuit.x(0)
    circuit.rz(angle, 0)
    circuit.measure(0, 0)
    batch = hwctl.run_circuits(hwctl.Submission(circuit, 50, {angle: [[0], [1]]}), fleet="ibm_manila", set=FAST_POLLING)
    assert batch.results[0].counts == [{"1": 50}] * 2


def test_budget_covers_parameterized_delays_and_all_comparison_runs(service):
    circuit = QuantumCircuit(1, 1)
    circuit.delay(Parameter("length"), 0)
    circuit.measure(0, 0)
    with pytest.raises(hwctl.InputError, match=r"about 102\.\d s"):
        hwctl.run_circuits(hwctl.Submission(circuit, 1000, [4.5e8]), fleet="ibm_manila")
    overrides = {
        "system.nodes": 1,
        "backend.qiskit": {"devices": {"n1": "ibm_manila"}, "generate": True, "max_qpu_s": 6},
        "workload.rate": 99,
    }
    with pytest.raises(hwctl.InputError, match=r"leaves 1\.0 s"):
        hwctl.compare("quantum-paper", backend="qiskit", agents="edf,fifo", set=overrides)
    assert service.jobs == []


def test_local_runtime_runs_jobs_but_cannot_detach():
    events = []
    overrides = FAST_POLLING | {"backend.qiskit.local_runtime": True}
    assert get_outcomes(run_batch(fleet="fake_manila", set=overrides, on_event=events.append)) == BITSTRINGS
    assert [event.kind for event in events][1:3] == ["sending", "job"]
    with pytest.raises(hwctl.InputError, match="cannot detach"):
        hwctl.run_circuits(make_ghz_circuit(2), fleet="fake_manila", set=overrides, detach=True)
