"""The files that a batch of circuits stores in its run directory, so that another process can resume it."""

import zipfile
from pathlib import Path
from typing import Any, Literal

import msgspec

from hwctl.core.backend import Event
from hwctl.core.errors import InputError
from hwctl.core.results.writer import remove_run_files
from hwctl.core.support import codec, files, jsonl
from hwctl.qpu.errors import wrap_qiskit_errors
from hwctl.qpu.jobs.events import JOB_NEVER_SENT, JOB_SENDING, JOB_SUBMITTED
from hwctl.qpu.jobs.job_queue import JobRecord
from hwctl.qpu.serialization import deserialize_circuit
from hwctl.qpu.workload import Submission

FORMAT_VERSION = 1
_MANIFEST_FILE = "batch.json"
_CIRCUITS_FILE = "circuits.zip"
_RESULTS_FILE = "results.jsonl"
_JOBS_FILE = "jobs.jsonl"
BATCH_FILES = (_MANIFEST_FILE, _CIRCUITS_FILE, _RESULTS_FILE, _JOBS_FILE)
Counts = dict[str, int]


class CircuitResult(msgspec.Struct, frozen=True):
    """The result of one circuit in a batch, as stored on one line of `results.jsonl`."""

    number: int
    """The index of the circuit in the batch, from zero."""
    file: str | None
    """The path from which the circuit was read, or None if it was passed as an object."""
    name: str | None
    """The circuit's `name` attribute, or None if its file could not be read."""
    status: Literal["pending", "completed", "failed"] = "pending"
    """The state of the circuit. A pending circuit can be finished by `resume_circuits`."""
    node: str | None = None
    """The id of the node to which the circuit was assigned."""
    qubits: list[int] = []
    """The physical qubits to which the circuit was assigned."""
    counts: Counts | list[Counts] | None = None
    """The number of shots by bitstring, in Qiskit's format. It is a list if there are several parameter sets."""
    predicted_fidelity: float | None = None
    """The fidelity that the device's calibration predicts."""
    measured_fidelity: float | None = None
    """The Hellinger fidelity between the counts and a noiseless simulation, or None if there is no such simulation."""
    job: str | None = None
    """The provider's job id. Only real devices have jobs."""
    error: str | None = None
    """The reason why the circuit failed, or why it is still pending."""


class BatchManifest(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of a batch, as stored in `batch.json`."""

    format: int = FORMAT_VERSION
    fleet: dict[str, str]
    """The device name of each node, by node id."""
    agent: str
    seed: int
    max_qpu_s: float
    initial_results: list[CircuitResult] = msgspec.field(name="circuits")
    """The result of each circuit before any circuit ran."""
    submission_options: dict[int, dict[str, Any]] = msgspec.field(name="terms")
    """The `Submission` fields other than `circuit` of each valid circuit, by circuit index."""
    delay_units: dict[int, list[str]] = {}
    """The units of each circuit's delays, which QPY discards, by circuit index."""


class BatchStore:
    """The reader and writer of the batch files in `directory`, which the caller has locked."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def create_batch(self, manifest: BatchManifest, qpy_circuits: dict[int, bytes]) -> None:
        """Write `manifest` to `batch.json`, and `qpy_circuits` (QPY data by circuit index) to `circuits.zip`.

        The files of any previous batch or run in `directory` are deleted first.
        """
        for file_name in BATCH_FILES:
            (self.directory / file_name).unlink(missing_ok=True)
        remove_run_files(self.directory)
        with files.open_atomic(self.directory / _CIRCUITS_FILE) as file, zipfile.ZipFile(file, "w") as archive:
            for circuit_index, qpy_bytes in qpy_circuits.items():
                archive.writestr(f"{circuit_index}.qpy", qpy_bytes)
        files.write_atomic(self.directory / _MANIFEST_FILE, codec.encode(manifest))

    def read_manifest(self) -> BatchManifest:
        """Read `batch.json`, or raise `InputError` if it is missing, corrupt or in an unsupported format."""
        manifest_path = self.directory / _MANIFEST_FILE
        try:
            manifest_json = manifest_path.read_bytes()
            files.check_format(
                manifest_path, msgspec.json.decode(manifest_json, type=dict).get("format"), FORMAT_VERSION
            )
            return msgspec.json.decode(manifest_json, type=BatchManifest)
        except OSError:
            raise InputError(
                f"{self.directory} contains no batch of circuits; expected a directory written by `quantum run`"
            ) from None
        except msgspec.DecodeError as error:
            raise InputError(f"{manifest_path} is damaged: {error}") from None

    def read_submissions(self, manifest: BatchManifest, circuit_indices: list[int]) -> dict[int, Submission]:
        """Load the circuits at `circuit_indices` from `circuits.zip`, as submissions with the options in `manifest`."""
        archive_path = self.directory / _CIRCUITS_FILE
        with wrap_qiskit_errors(f"{archive_path} is damaged"), zipfile.ZipFile(archive_path) as archive:
            circuits = {
                circuit_index: deserialize_circuit(
                    archive.read(f"{circuit_index}.qpy"), manifest.delay_units.get(circuit_index, [])
                )
                for circuit_index in circuit_indices
            }
        return {
            circuit_index: Submission(circuit, **manifest.submission_options[circuit_index])
            for circuit_index, circuit in circuits.items()
        }

    def check_no_pending_jobs(self) -> None:
        """Check that every submitted circuit has a stored result, so that the batch can safely be overwritten.

        Otherwise the batch's files may be the only record of a paid job, which even `--force` must not erase.

        Raises:
            InputError: If a submitted circuit has no stored result.
        """
        try:
            job_records = self.read_job_records()
        except InputError:
            if (self.directory / _MANIFEST_FILE).exists():
                raise
            return  # Another program wrote the file.
        submitted_indices = {
            job_circuit.circuit_index for job_record in job_records for job_circuit in job_record.circuits
        }
        if submitted_indices and submitted_indices - {result.number for result in self.read_results()}:
            raise InputError(
                f"{self.directory} has jobs that are not collected; use --resume, or choose another directory"
            )

    def read_results(self) -> list[CircuitResult]:
        """Return the results in `results.jsonl`, in order of completion."""
        return self._read_lines(_RESULTS_FILE, CircuitResult)

    def read_job_records(self) -> list[JobRecord]:
        """Return the jobs in `jobs.jsonl`, except those that are recorded as never sent.

        A record's `job_id` is set only if the provider confirmed the submission.

        Raises:
            InputError: `jobs.jsonl` is corrupt.
        """
        records_by_tag: dict[str, JobRecord] = {}
        for line_number, event in enumerate(self._read_lines(_JOBS_FILE, Event), 1):
            try:
                _apply_job_event(records_by_tag, event)
            except (KeyError, TypeError, msgspec.ValidationError) as error:
                raise InputError(
                    f"{self.directory / _JOBS_FILE} line {line_number} is damaged: invalid job event ({error})"
                ) from None
        return list(records_by_tag.values())

    def append_result(self, result: CircuitResult) -> None:
        """Append `result` to `results.jsonl`."""
        # No fsync is needed: a result that is lost in a power failure is computed or fetched again.
        jsonl.append_line(self.directory / _RESULTS_FILE, result)

    def append_job_event(self, event: Event) -> None:
        """Append a job submission event to `jobs.jsonl` and sync the file to disk. Ignore all other events."""
        if event.kind in (JOB_SENDING, JOB_SUBMITTED, JOB_NEVER_SENT):
            jsonl.append_line(self.directory / _JOBS_FILE, event, sync=True)

    def _read_lines(self, file_name: str, line_type: type) -> list[Any]:
        path = self.directory / file_name
        return list(jsonl.read_lines(path, line_type)) if path.exists() else []


def _apply_job_event(records_by_tag: dict[str, JobRecord], event: Event) -> None:
    """Apply `event` from `jobs.jsonl` to `records_by_tag`: add a job, set its id, or remove it if it was not sent."""
    job_tag = event.details["tag"]
    if event.kind == JOB_SENDING:
        records_by_tag[job_tag] = msgspec.convert(event.details, JobRecord)
    elif event.kind == JOB_SUBMITTED:
        records_by_tag[job_tag].job_id = event.details["job"]
    else:
        del records_by_tag[job_tag]
