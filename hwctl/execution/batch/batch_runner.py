"""Execution and recording of a batch of circuits, and resumption of a recorded batch."""

import dataclasses
import math
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from hwctl.core.backend import Event
from hwctl.core.errors import InputError
from hwctl.core.results.output_directory import OutputDirectory
from hwctl.domains.quantum.workloads import TaskOutcome
from hwctl.execution.batch.session import FleetSession
from hwctl.execution.batch.store import BatchStore, CircuitResult, Counts
from hwctl.execution.runner import ProgressCallback
from hwctl.qpu.errors import CircuitError
from hwctl.qpu.jobs.events import JOB_NEVER_SENT
from hwctl.qpu.jobs.job_queue import JobCircuitResult, JobQueue, JobRecord
from hwctl.qpu.jobs.samples import build_register_layout, compute_hellinger_fidelity, count_outcomes
from hwctl.qpu.serialization import serialize_circuit
from hwctl.qpu.transpile.validation import validate_circuit
from hwctl.qpu.workload import Circuits, Submission


@dataclass(frozen=True)
class BatchResult:
    """The results of a batch of circuits, as `run_circuits` and `resume_circuits` return them."""

    results: list[CircuitResult]
    """The result of each circuit, in the order in which the circuits were given."""
    run_dir: Path | None
    """The directory in which the batch is recorded, or None if it is not recorded."""
    qpu_s: float
    """The estimated time on real devices, in seconds."""


class BatchRunner:
    """A runner that starts or resumes one batch of circuits and records its results.

    Args:
        session: The fleet and agent on which to run.
        results: The current result of each circuit, by circuit index. The runner updates this list in place.
        on_event: A callback that receives each backend `Event`, such as the submission of a job, or None.
        store: The files of the recorded batch that `resume` continues, or None for a new batch.
    """

    def __init__(
        self,
        session: FleetSession,
        results: list[CircuitResult],
        on_event: Callable[[Event], None] | None,
        store: BatchStore | None = None,
    ) -> None:
        self._session = session
        self._results = results
        self._on_event = on_event
        self._store = store
        self.raw_outcomes: dict[int, TaskOutcome] | None = None
        """An optional dict that receives each circuit's outcome and samples. Setting it turns off measured fidelity."""

    def start(
        self,
        submissions: dict[int, Submission],
        seed: int,
        output: OutputDirectory,
        on_progress: ProgressCallback | None,
    ) -> BatchResult:
        """Run a new batch.

        Args:
            submissions: The circuits to run, by circuit index. If the batch is recorded, a circuit that cannot be
                validated or serialized gets a failed result and is removed from this dict.
            seed: The seed of the run.
            output: The directory in which to record the batch. An earlier batch in that directory is replaced. If
                `output` is disabled and the fleet has a real device, a new directory under `runs/` is used.
            on_progress: A callback that receives the completed fraction of the run, from 0 to 1, or None.

        Returns:
            The results of all circuits.
        """
        if not output and not self._session.backend.real:
            self._run_submissions(submissions, seed, output, on_progress)
            return self._build_batch_result()
        qpy_circuits = {}
        delay_units = {}
        for circuit_index, submission in list(submissions.items()):
            try:
                validate_circuit(submission.circuit)
                submissions[circuit_index] = dataclasses.replace(submission, values=submission.get_parameter_values())
                qpy_circuits[circuit_index], delay_units[circuit_index] = serialize_circuit(submission.circuit)
            except CircuitError as error:
                self._record_outcome(
                    circuit_index, submissions.pop(circuit_index), TaskOutcome("failed", error=str(error))
                )
        manifest = replace(self._session.build_manifest(seed, self._results, submissions), delay_units=delay_units)
        with output or OutputDirectory(True) as batch_directory:
            self._store = BatchStore(batch_directory.create("circuits"))
            self._store.create_batch(manifest, qpy_circuits)
            with _add_resume_hint(self._store.directory):
                self._run_submissions(submissions, seed, batch_directory, on_progress)
        return self._build_batch_result()

    def resume(
        self,
        submissions: dict[int, Submission],
        job_records: list[JobRecord],
        seed: int,
        on_progress: ProgressCallback | None,
    ) -> BatchResult:
        """Collect the jobs of a stored batch, and run the circuits that were never submitted.

        Args:
            submissions: The circuits that have no result yet, by circuit index.
            job_records: The jobs in `jobs.jsonl`, except those that are recorded as never sent.
            seed: The seed of the original run.
            on_progress: A callback that receives the progress of the run of the unsubmitted circuits, from 0 to 1, or
                None.

        Returns:
            The results of all circuits.
        """
        assert self._store
        backend = self._session.backend
        unsent_submissions = dict(submissions)
        job_queue = JobQueue(
            backend.providers, self._emit_job_event, max_qpu_s=0.0, max_poll_interval_s=backend.options.poll_s
        )
        with _add_resume_hint(self._store.directory):
            for job_record in job_records:
                is_pending = any(job_circuit.circuit_index in submissions for job_circuit in job_record.circuits)
                if is_pending and self._recover_job(job_queue, job_record):
                    for job_circuit in job_record.circuits:
                        unsent_submissions.pop(job_circuit.circuit_index, None)
            self._record_job_results(job_queue.poll_jobs(), submissions)
            if unsent_submissions:
                part_directories = (self._store.directory / f"part-{part_number}" for part_number in count(2))
                run_directory = next(directory for directory in part_directories if not directory.exists())
                self._run_submissions(unsent_submissions, seed, OutputDirectory(run_directory), on_progress)
            while job_queue.active_jobs and not self._session.detach:
                self._record_job_results(job_queue.wait_for_results(math.inf), submissions)
        return self._build_batch_result()

    def _recover_job(self, job_queue: JobQueue, job_record: JobRecord) -> bool:
        """Look up the job of `job_record` at its provider, and add it to `job_queue` if it is found.

        A missing job is known to be unbilled in two cases:

        - Its node is not a paid device.
        - It has no job id, and the provider supports the lookup of jobs by tag.

        The QPU time of such a job is returned to the session's budget. The circuits of any other missing job stay
        pending, with an error message.

        Returns:
            False if the job is missing and unbilled, so that its circuits should be resubmitted. Otherwise True.

        Raises:
            InputError: If the job's node is not in the fleet.
        """
        if job_record.node not in job_queue.providers:
            raise InputError(f"the batch has a job on {job_record.node}, which is not in this fleet")
        if job_queue.recover_job(job_record):
            self._update_pending_results(job_record)
            return True
        is_node_free = job_record.node not in self._session.backend.paid_nodes
        was_never_received = job_queue.providers[job_record.node].supports_job_tags and not job_record.job_id
        if is_node_free or was_never_received:
            self._session.qpu_s -= job_record.qpu_s
            self._emit_job_event(JOB_NEVER_SENT, tag=job_record.tag)
            return False
        self._update_pending_results(
            job_record,
            f"job {job_record.job_id or job_record.tag} cannot be found; "
            "it is not resubmitted, since it may have been billed",
        )
        return True

    def _run_submissions(
        self,
        submissions: dict[int, Submission],
        seed: int,
        output_directory: OutputDirectory,
        on_progress: ProgressCallback | None,
    ) -> None:
        def on_outcome(circuit_index: int, outcome: TaskOutcome) -> None:
            self._record_outcome(circuit_index, submissions[circuit_index], outcome)

        workload = Circuits(submissions, on_outcome, self._session.program_cache, assess=self.raw_outcomes is None)
        self._session.run_workload(workload, seed, output_directory, self._handle_event, on_progress)
        if self._store and self._session.detach:
            for job_record in self._store.read_job_records():
                self._update_pending_results(job_record)

    def _record_job_results(self, job_results: list[JobCircuitResult], submissions: dict[int, Submission]) -> None:
        for job_record, job_circuit, samples, error_message in job_results:
            submission = submissions.get(job_circuit.circuit_index)
            if submission is None:
                continue
            outcome = TaskOutcome(
                status="failed" if error_message else "completed",
                node=job_record.node,
                qubits=job_circuit.qubits,
                predicted_fidelity=job_circuit.predicted_fidelity,
                samples=samples,
                job=job_record.job_id,
                error=error_message,
            )
            if samples is not None:
                ideal_distribution = self._session.program_cache.get_program(submission.circuit).ideal_distribution
                if ideal_distribution:
                    outcome.measured_fidelity = compute_hellinger_fidelity(samples[0], ideal_distribution)
            self._record_outcome(job_circuit.circuit_index, submission, outcome)

    def _update_pending_results(self, job_record: JobRecord, error_message: str | None = None) -> None:
        """Copy the job id and each circuit's node, qubits and predicted fidelity from `job_record` to `_results`.

        Only results with the status "pending" change. `error_message`, if given, becomes their error.
        """
        for job_circuit in job_record.circuits:
            circuit_result = self._results[job_circuit.circuit_index]
            if circuit_result.status == "pending":
                self._results[job_circuit.circuit_index] = replace(
                    circuit_result,
                    node=job_record.node,
                    qubits=job_circuit.qubits,
                    predicted_fidelity=job_circuit.predicted_fidelity,
                    job=job_record.job_id,
                    error=error_message or circuit_result.error,
                )

    def _record_outcome(self, circuit_index: int, submission: Submission, outcome: TaskOutcome) -> None:
        if self._store or self.raw_outcomes is None:
            self._results[circuit_index] = _build_final_result(self._results[circuit_index], submission, outcome)
        if self._store and not outcome.is_retryable:
            self._store.append_result(self._results[circuit_index])
        if self.raw_outcomes is None:
            outcome.samples = None
        else:
            self.raw_outcomes[circuit_index] = outcome

    def _emit_job_event(self, event_type: str, **details: object) -> None:
        self._handle_event(Event(0.0, event_type, details))

    def _handle_event(self, event: Event) -> None:
        if self._store:
            self._store.append_job_event(event)
        if self._on_event:
            self._on_event(event)

    def _build_batch_result(self) -> BatchResult:
        run_directory = self._store.directory if self._store else None
        return BatchResult(self._results, run_directory, self._session.qpu_s)


def _build_final_result(pending_result: CircuitResult, submission: Submission, outcome: TaskOutcome) -> CircuitResult:
    counts: Counts | list[Counts] | None = None
    if outcome.samples is not None:
        register_layout = build_register_layout(submission.circuit)
        counts_by_parameter_set = [count_outcomes(samples, register_layout) for samples in outcome.samples]
        counts = counts_by_parameter_set[0] if len(counts_by_parameter_set) == 1 else counts_by_parameter_set
    return replace(
        pending_result,
        status="completed" if outcome.status == "completed" else "failed",
        node=outcome.node,
        qubits=outcome.qubits,
        counts=counts,
        predicted_fidelity=outcome.predicted_fidelity,
        measured_fidelity=outcome.measured_fidelity,
        job=outcome.job,
        error=outcome.error,
    )


@contextmanager
def _add_resume_hint(run_directory: Path) -> Iterator[None]:
    """Replace the notes of any exception from the `with` block with the command that resumes `run_directory`."""
    try:
        yield
    except BaseException as error:
        error.__notes__ = [
            f"The batch is saved. To continue it: hwctl quantum run --resume {shlex.quote(str(run_directory))}"
        ]
        raise
