"""The functions that run a batch of circuits, and resume a detached or interrupted batch."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from qiskit import QuantumCircuit

from hwctl.core import registry
from hwctl.core.backend import Event
from hwctl.core.config.rig import RigOverrides
from hwctl.core.errors import InputError
from hwctl.core.factory import AgentLike
from hwctl.core.horizon import parse_duration
from hwctl.core.results.output_directory import OutputDirectory
from hwctl.core.results.writer import check_no_run_files
from hwctl.core.support.files import PathLike
from hwctl.execution.batch.batch_runner import BatchResult, BatchRunner
from hwctl.execution.batch.session import FleetSession
from hwctl.execution.batch.store import BATCH_FILES, BatchStore, CircuitResult
from hwctl.execution.runner import ProgressCallback
from hwctl.qpu.circuit_files import CIRCUIT_SUFFIXES, read_circuits
from hwctl.qpu.errors import CircuitError
from hwctl.qpu.workload import DEFAULT_SHOTS, Submission

type CircuitInput = PathLike | QuantumCircuit | Submission


def run_circuits(
    circuits: CircuitInput | Iterable[CircuitInput],
    *,
    fleet: Any = None,
    agent: AgentLike | None = None,
    shots: int = DEFAULT_SHOTS,
    seed: int = 0,
    deadline: str | float | None = None,
    max_qpu_s: float | None = None,
    detach: bool = False,
    set: RigOverrides | None = None,
    out: PathLike | Literal[True] | None = None,
    force: bool = False,
    on_event: Callable[[Event], None] | None = None,
    progress: ProgressCallback | None = None,
) -> BatchResult:
    """Run a batch of circuits, each on the best available qubits of a fleet of devices.

    No exception is raised for an unreadable file, or for a circuit that cannot run. Instead, the corresponding result
    has the status `failed` and an `error` message.

    Args:
        circuits: A `QuantumCircuit`, a `Submission`, the path of an OpenQASM or QPY file, a directory of such files,
            or an iterable of these.
        fleet: The devices, as a string of comma-separated names, a `BackendV2`, or a sequence of names and backends.
            The default is five calibration snapshots, from `fake_manila` to `fake_sherbrooke`.
        agent: The agent that assigns circuits to devices. The default is `best-fidelity`.
        shots: The number of shots for each circuit that is not a `Submission`. The default is 1,024.
        seed: The seed of the simulated shots and of the agent. The default is 0.
        deadline: The latest completion time of each circuit that is not a `Submission`, in seconds from the start or
            as a duration such as `"2s"`. By default there is none.
        max_qpu_s: The limit on the batch's total estimated time on real devices, in seconds. The default is 60.
        detach: Whether to return as soon as the jobs are submitted, leaving their circuits `pending` for
            `resume_circuits`. The default is False.
        set: Rig overrides by dotted key. The accepted keys are `agent.*`, `system.window`, `backend.qiskit.max_qpu_s`,
            `backend.qiskit.poll_s` and `backend.qiskit.local_runtime`.
        out: The directory in which to record the batch, or True for a new one under `runs/`. By default, a batch is
            recorded only if it uses a real device.
        force: Whether to replace files in `out`. A batch with uncollected jobs is never replaced. The default is False.
        on_event: A callback that receives each event, such as the submission of a job.
        progress: A callback that receives the completed fraction of the batch, from 0 to 1.

    Returns:
        The batch. Its `results` has one entry per circuit, in input order. It also has the batch's directory
        (`run_dir`) and the seconds spent on real devices (`qpu_s`).

    Raises:
        InputError: If an argument is invalid, `out` is in use, the jobs would exceed `max_qpu_s`, or `detach` is set
            for a device that cannot retrieve jobs.
        BackendError: If a real device cannot be reached, the account's quota is insufficient, or a job cannot be
            submitted or disappears.
        AgentError: If the agent raises an exception.
    """
    deadline_s = None if deadline is None else parse_duration(deadline)
    submission_options: dict[str, Any] = {"shots": shots, "deadline_s": deadline_s}
    Submission(QuantumCircuit(), **submission_options)  # Validates the options before any device is contacted.
    with OutputDirectory(out) as output_directory:
        if output_directory.path:
            BatchStore(output_directory.path).check_no_pending_jobs()
        if not force:
            check_no_run_files(output_directory, *BATCH_FILES)
        session = FleetSession(fleet, agent, max_qpu_s, set, detach)
        is_single_input = isinstance(circuits, str | os.PathLike | QuantumCircuit | Submission)
        circuit_inputs: Any = [circuits] if is_single_input else circuits
        circuit_results = []
        submissions = {}
        for circuit_index, (file_path, submission_or_error) in enumerate(
            _iter_submissions(circuit_inputs, submission_options)
        ):
            if isinstance(submission_or_error, CircuitError):
                circuit_results.append(
                    CircuitResult(circuit_index, file_path, None, "failed", error=str(submission_or_error))
                )
            else:
                circuit_results.append(CircuitResult(circuit_index, file_path, submission_or_error.circuit.name))
                submissions[circuit_index] = submission_or_error
        return BatchRunner(session, circuit_results, on_event).start(submissions, seed, output_directory, progress)


def resume_circuits(
    run: PathLike,
    *,
    fleet: Any = None,
    agent: AgentLike | None = None,
    max_qpu_s: float | None = None,
    detach: bool = False,
    set: RigOverrides | None = None,
    on_event: Callable[[Event], None] | None = None,
    progress: ProgressCallback | None = None,
) -> BatchResult:
    """Finish a recorded batch: collect the results of its jobs, and run the circuits that were never submitted.

    A job that may have been billed is never submitted again.

    Args:
        run: The directory in which `run_circuits` recorded the batch.
        fleet: The devices, as for `run_circuits`. The default is the batch's own fleet, provided that it consists of
            snapshots and IBM devices.
        agent: The agent for the circuits that were never submitted. The default is the batch's own agent. If that
            agent was not given by a registered name, the default is `best-fidelity`.
        max_qpu_s: The budget on real devices for the entire batch, in seconds. The default is the stored budget.
        detach: Whether to collect only the finished jobs instead of waiting for all of them. The default is False.
        set: Rig overrides, as for `run_circuits`.
        on_event: A callback that receives each event, such as the submission of a job.
        progress: A callback that receives the completed fraction of the circuits that remain to be run.

    Returns:
        The batch, with one entry in `results` for each of its circuits, including those that finished earlier.

    Raises:
        InputError: If `run` contains no valid batch or is locked by another process, an argument is invalid, `fleet`
            is required or lacks the device of a job, or the remaining jobs would exceed `max_qpu_s`.
        BackendError: If a real device cannot be reached, the account's quota is insufficient, or a job cannot be
            submitted or disappears while it is awaited.
        AgentError: If the agent raises an exception.
    """
    batch_store = BatchStore(Path(run))
    with OutputDirectory(batch_store.directory):
        manifest = batch_store.read_manifest()
        latest_results = {result.number: result for result in manifest.initial_results + batch_store.read_results()}
        circuit_results = list(latest_results.values())
        job_records = batch_store.read_job_records()
        spent_qpu_s = sum(job_record.qpu_s for job_record in job_records)
        pending_indices = [result.number for result in circuit_results if result.status == "pending"]
        if not pending_indices:
            return BatchResult(circuit_results, batch_store.directory, spent_qpu_s)
        device_names = list(manifest.fleet.values())
        # Code is never imported by a name in a run directory, so the caller must specify custom devices again.
        if fleet is None and not all(
            device_name.startswith(("fake_", "ibm_")) and ":" not in device_name for device_name in device_names
        ):
            raise InputError(f"this batch ran on {', '.join(device_names)}; specify these devices again with --fleet")
        if agent is None and manifest.agent in registry.list_names("agent", "quantum"):
            agent = manifest.agent
        if max_qpu_s is None:
            max_qpu_s = manifest.max_qpu_s
        session = FleetSession(fleet or device_names, agent, max_qpu_s, set, detach)
        session.qpu_s = spent_qpu_s
        submissions = batch_store.read_submissions(manifest, pending_indices)
        return BatchRunner(session, circuit_results, on_event, batch_store).resume(
            submissions, job_records, manifest.seed, progress
        )


def _iter_submissions(
    circuit_inputs: Iterable[CircuitInput], submission_options: dict[str, Any]
) -> Iterator[tuple[str | None, Submission | CircuitError]]:
    """Yield a (file path, submission) pair for each circuit in `circuit_inputs`.

    - A `Submission` is yielded unchanged, with the path None.
    - A `QuantumCircuit` is wrapped in a `Submission` with `submission_options`. Its path is None.
    - A file yields one such `Submission` per circuit. An unreadable file yields a `CircuitError` instead.
    - A directory is expanded to its circuit files. If it has none, it yields a `CircuitError`.
    """
    for circuit_input in circuit_inputs:
        if isinstance(circuit_input, Submission):
            yield None, circuit_input
        elif not isinstance(circuit_input, str | os.PathLike):
            yield None, Submission(circuit_input, **submission_options)
        elif Path(circuit_input).is_dir():
            circuit_paths = _list_circuit_files(Path(circuit_input))
            if circuit_paths:
                yield from _iter_submissions(circuit_paths, submission_options)
            else:
                yield os.fspath(circuit_input), CircuitError("contains no .qasm or .qpy file")
        else:
            try:
                circuits = read_circuits(Path(circuit_input))
            except CircuitError as error:
                yield os.fspath(circuit_input), error
            else:
                for circuit in circuits:
                    yield os.fspath(circuit_input), Submission(circuit, **submission_options)


def _list_circuit_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.suffix.lower() in CIRCUIT_SUFFIXES and path.is_file())
