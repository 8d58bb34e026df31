"""Pack circuits into few jobs, keep them within a budget, and see that each is paid for once."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from hwctl.core.errors import BackendError, InputError
from hwctl.core.jit.arrays import BoolArray
from hwctl.qpu.errors import format_error_message
from hwctl.qpu.jobs.events import JOB_NEVER_SENT, JOB_SENDING, JOB_SUBMITTED
from hwctl.qpu.jobs.providers import CircuitRun, Provider, SampleShape

JOB_OVERHEAD_S = 2.0
MAX_JOB_SHOTS = 5_000_000
"""The lower of the two limits that IBM has published."""
MAX_JOB_CIRCUITS = 1000
_MAX_SUBMIT_ATTEMPTS = 4


class JobCircuit(msgspec.Struct, frozen=True):
    """One circuit in a job."""

    circuit_index: int = msgspec.field(name="number")
    qubits: list[int]
    predicted_fidelity: float
    sample_shape: SampleShape = msgspec.field(name="shape")


class JobRecord(msgspec.Struct):
    """One job. It is announced before it is sent, and its tag finds it even if its id never comes back."""

    tag: str
    node: str
    instance: str | None
    qpu_s: float
    circuits: list[JobCircuit] = msgspec.field(name="parcels")
    job_id: str | None = msgspec.field(name="job", default=None)


class JobCircuitResult(NamedTuple):
    job_record: JobRecord
    circuit: JobCircuit
    samples: BoolArray | None
    error: str | None


class JobQueue:
    def __init__(
        self,
        providers: dict[str, Provider],
        emit_event: Callable[..., None],
        max_qpu_s: float,
        max_poll_interval_s: float,
    ) -> None:
        """`emit_event` takes an event's kind and details, and has stored them when it returns."""
        self.providers = providers
        self.emit_event = emit_event
        self.remaining_qpu_s = max_qpu_s
        self.max_poll_interval_s = max_poll_interval_s
        self.unsent_circuits: dict[int, tuple[str, JobCircuit, CircuitRun]] = {}
        self.active_jobs: dict[str, tuple[JobRecord, Any]] = {}
        """By tag, with the job."""
        self._rejected_results: list[JobCircuitResult] = []
        self._last_poll_s = 0.0
        self._poll_interval_s = 0.0

    def add_circuit(self, node: str, circuit: JobCircuit, circuit_run: CircuitRun) -> None:
        self.unsent_circuits[circuit.circuit_index] = node, circuit, circuit_run

    def submit_circuits(self, seed: int) -> None:
        """Send all that waits or, if that would cost too much, nothing. A device with a job of ours gathers more."""
        new_jobs = self._group_into_jobs(busy_nodes={job_record.node for job_record, _ in self.active_jobs.values()})
        if not new_jobs:
            return
        required_qpu_s = sum(job_record.qpu_s for job_record, _ in new_jobs)
        if required_qpu_s > self.remaining_qpu_s:
            raise InputError(
                f"these circuits would take about {required_qpu_s:.1f} s of device time, and max_qpu_s leaves "
                f"{max(self.remaining_qpu_s, 0):.1f} s, so they were not sent; raise max_qpu_s, or use fewer shots"
            )
        self._check_quotas([job_record for job_record, _ in new_jobs])
        for job_record, circuit_runs in new_jobs:
            self.remaining_qpu_s -= job_record.qpu_s
            self.emit_event(JOB_SENDING, **msgspec.to_builtins(job_record))
            if job := self._submit_job(job_record, circuit_runs, seed):
                self._register_job(job_record, job)
            for job_circuit in job_record.circuits:
                del self.unsent_circuits[job_circuit.circuit_index]

    def recover_job(self, record: JobRecord) -> bool:
        """Watch a job that another process announced. False if the provider has no such job."""
        provider = self.providers[record.node]
        try:
            if record.job_id:
                job = provider.fetch_job(record.job_id)
            else:
                job = next(iter(provider.find_jobs_by_tag(record.tag, record.instance)), None)
        except Exception as error:
            raise BackendError(f"cannot query the jobs of {record.node}: {format_error_message(error)}") from error
        if job is not None:
            self._register_job(record, job)
        return job is not None

    def wait_for_results(self, until_s: float) -> list[JobCircuitResult]:
        """What has come in, as soon as anything has, or nothing at that time of `time.monotonic`."""
        while not self._rejected_results:
            next_poll_s = self._last_poll_s + self._poll_interval_s
            if until_s < next_poll_s or not self.active_jobs:
                time.sleep(max(until_s - time.monotonic(), 0) if until_s < float("inf") else 0)
                return []
            time.sleep(max(next_poll_s - time.monotonic(), 0))
            if results := self.poll_jobs():
                return results
        return self.pop_rejected_results()

    def pop_rejected_results(self) -> list[JobCircuitResult]:
        """The circuits of the jobs that a provider would not take, since the last call."""
        results = self._rejected_results
        self._rejected_results = []
        return results

    def poll_jobs(self) -> list[JobCircuitResult]:
        """Ask after every job once."""
        self._last_poll_s = time.monotonic()
        self._poll_interval_s = min(1.5 * self._poll_interval_s + 0.05, self.max_poll_interval_s)
        results: list[JobCircuitResult] = []
        missing_job_count = 0
        for job_record, job in list(self.active_jobs.values()):
            try:
                job_results = self._poll_job(job_record, job)
            except Exception as error:  # says nothing about the job, which may well be running
                self.emit_event("poll failed", job=job_record.job_id, cause=format_error_message(error))
                with suppress(Exception):
                    provider = self.providers[job_record.node]
                    if provider.can_fetch_jobs and provider.fetch_job(job.job_id()) is None:
                        missing_job_count += 1
                continue
            if job_results:
                del self.active_jobs[job_record.tag]
            results += job_results
        if missing_job_count == len(self.active_jobs) > 0 and not results:
            job_ids_text = ", ".join(str(job_record.job_id) for job_record, _ in self.active_jobs.values())
            raise BackendError(f"the provider no longer lists {job_ids_text}")
        return results

    def _group_into_jobs(self, busy_nodes: set[str]) -> list[tuple[JobRecord, list[CircuitRun]]]:
        """A job has one number of shots. Dynamic circuits go apart, since devices refuse some and fail the job."""
        circuit_groups = defaultdict(list)
        for node_id, job_circuit, circuit_run in self.unsent_circuits.values():
            if node_id not in busy_nodes:
                is_dynamic = circuit_run.executable.circuit.has_control_flow_op()
                circuit_groups[node_id, circuit_run.shots, is_dynamic].append((job_circuit, circuit_run))
        jobs: list[tuple[JobRecord, list[CircuitRun]]] = []
        for (node_id, shot_count, _), circuit_group in circuit_groups.items():
            provider = self.providers[node_id]
            remaining_row_count = 0
            for job_circuit, circuit_run in circuit_group:
                row_count = len(circuit_run.parameter_values)
                if row_count > remaining_row_count:
                    job_tag = f"hwctl-{uuid.uuid4().hex}"
                    jobs.append((JobRecord(job_tag, node_id, provider.instance, JOB_OVERHEAD_S, []), []))
                    remaining_row_count = get_max_rows_per_job(provider, shot_count)
                remaining_row_count -= row_count
                job_record, circuit_runs = jobs[-1]
                job_record.qpu_s += row_count * shot_count * circuit_run.executable.shot_duration_s
                job_record.circuits.append(job_circuit)
                circuit_runs.append(circuit_run)
        return jobs

    def _check_quotas(self, job_records: list[JobRecord]) -> None:
        """A job beyond the quota is accepted, and then sits in the queue for up to weeks."""
        for instance, node_id in {job_record.instance: job_record.node for job_record in job_records}.items():
            required_qpu_s = sum(job_record.qpu_s for job_record in job_records if job_record.instance == instance)
            try:
                remaining_quota_s = self.providers[node_id].fetch_remaining_quota_s()
            except Exception as error:
                raise BackendError(f"cannot read the quota for {node_id}: {format_error_message(error)}") from error
            if remaining_quota_s is not None and required_qpu_s > remaining_quota_s:
                raise BackendError(
                    f"the account's quota has {remaining_quota_s:.0f} s left, and these circuits need about "
                    f"{required_qpu_s:.1f} s on {node_id}, so they were not sent"
                )

    def _submit_job(self, job_record: JobRecord, circuit_runs: list[CircuitRun], seed: int) -> Any:
        """A failed call may still have made the job, so it is repeated only after the provider has shown none.

        None if the provider refuses this job as it is.
        """
        provider = self.providers[job_record.node]
        for attempt_index in range(_MAX_SUBMIT_ATTEMPTS if provider.supports_job_tags else 1):
            try:
                return provider.submit_job(circuit_runs, job_record.tag, seed)
            except Exception as error:
                cause_message = format_error_message(error)
                is_rejected = provider.is_rejection(error)
            self.emit_event("sending failed", tag=job_record.tag, cause=cause_message)
            if provider.supports_job_tags:
                time.sleep(self.max_poll_interval_s * 2**attempt_index / 4)
                try:
                    if existing_jobs := provider.find_jobs_by_tag(job_record.tag, job_record.instance):
                        return existing_jobs[0]
                except Exception:
                    break
            if is_rejected:
                self.remaining_qpu_s += job_record.qpu_s
                self.emit_event(JOB_NEVER_SENT, tag=job_record.tag, qpu_s=job_record.qpu_s)
                self._rejected_results += _build_failed_results(job_record, f"its job was refused: {cause_message}")
                return None
        raise BackendError(f"cannot send a job to {job_record.node}: {cause_message}")

    def _register_job(self, job_record: JobRecord, job: Any) -> None:
        self._set_active_job(job_record, job)
        try:
            self._cancel_duplicate_jobs(job_record)
        except Exception as error:
            self.emit_event("poll failed", job=job_record.job_id, cause=format_error_message(error))

    def _set_active_job(self, job_record: JobRecord, job: Any) -> None:
        self.active_jobs[job_record.tag] = job_record, job
        self._poll_interval_s = 0.0
        if job_record.job_id != job.job_id():
            job_record.job_id = job.job_id()
            self.emit_event(
                JOB_SUBMITTED,
                job=job_record.job_id,
                node=job_record.node,
                circuits=len(job_record.circuits),
                qpu_s=round(job_record.qpu_s, 1),
                tag=job_record.tag,
            )

    def _cancel_duplicate_jobs(self, job_record: JobRecord) -> None:
        """Of the jobs with its tag, follow the one that has come furthest, and cancel the rest.

        IBM's client repeats a submission that met a gateway's error, though the first may have got through.
        """
        tagged_jobs = self.providers[job_record.node].find_jobs_by_tag(job_record.tag, job_record.instance)
        if len(tagged_jobs) <= 1:
            return
        job_statuses = [(job, job.status()) for job in tagged_jobs]
        ranked_jobs = [
            job
            for ranked_status in ("DONE", "RUNNING", "QUEUED")
            for job, status in job_statuses
            if status == ranked_status
        ]
        if ranked_jobs and ranked_jobs[0].job_id() != job_record.job_id:
            self._set_active_job(job_record, ranked_jobs[0])
        for duplicate_job in ranked_jobs[1:]:
            if not duplicate_job.in_final_state():
                duplicate_job.cancel()
                self.emit_event("twin cancelled", job=duplicate_job.job_id(), of=job_record.job_id)

    def _poll_job(self, job_record: JobRecord, job: Any) -> list[JobCircuitResult]:
        status = job.status()
        status_name = getattr(status, "name", status)
        if status_name == "DONE":
            job_result = job.result()
            try:
                sample_shapes = [job_circuit.sample_shape for job_circuit in job_record.circuits]
                all_samples = self.providers[job_record.node].extract_samples(job_result, sample_shapes)
                return [
                    JobCircuitResult(job_record, job_circuit, samples, None)
                    for job_circuit, samples in zip(job_record.circuits, all_samples, strict=True)
                ]
            except Exception as error:  # asking again would give the same
                error_message = (
                    f"job {job_record.job_id} is done, but its results cannot be read: {format_error_message(error)}"
                )
        elif status_name == "ERROR":
            cause_message = format_error_message(job.error_message()) if hasattr(job, "error_message") else ""
            error_message = (
                f"job {job_record.job_id} failed: {cause_message}"
                if cause_message
                else f"job {job_record.job_id} failed"
            )
        elif status_name == "CANCELLED":
            error_message = f"job {job_record.job_id} was cancelled"
        else:
            self._cancel_duplicate_jobs(job_record)
            return []
        return _build_failed_results(job_record, error_message)


def get_max_rows_per_job(provider: Provider, shots: int) -> int:
    """In one job."""
    return int(min(MAX_JOB_SHOTS // shots, provider.backend.max_circuits or MAX_JOB_CIRCUITS))


def _build_failed_results(job_record: JobRecord, error_message: str) -> list[JobCircuitResult]:
    return [JobCircuitResult(job_record, job_circuit, None, error_message) for job_circuit in job_record.circuits]
