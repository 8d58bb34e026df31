"""The state that successive circuit batches share: the devices, the transpilation cache and the QPU time spent."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hwctl.backends.quantum.qiskit import QiskitBackend
from hwctl.backends.quantum.rig_template import build_node_tables, resolve_fleet
from hwctl.core.backend import Event
from hwctl.core.config.rig import Rig, RigOverrides, build_rig
from hwctl.core.errors import InputError
from hwctl.core.factory import AgentLike, build_backend, get_spec_name
from hwctl.core.results.output_directory import OutputDirectory
from hwctl.core.seeds import split_seed
from hwctl.execution.batch.store import BatchManifest, CircuitResult
from hwctl.execution.runner import ProgressCallback, create_agent, execute_run
from hwctl.qpu.device_lookup import DEFAULT_FLEET
from hwctl.qpu.jobs.events import JOB_NEVER_SENT, JOB_SENDING
from hwctl.qpu.transpile.program import ProgramCache
from hwctl.qpu.workload import Circuits, Submission

DEFAULT_AGENT = "best-fidelity"
_SUPPORTED_OVERRIDES = (
    "system.window",
    "backend.qiskit.max_qpu_s",
    "backend.qiskit.poll_s",
    "backend.qiskit.local_runtime",
)


class FleetSession:
    """The state that successive circuit batches share: the devices, agent, transpilation cache and QPU time spent.

    Args:
        fleet: The quantum devices, as comma-separated names, one `find_device` specification or a sequence of
            specifications. None selects `DEFAULT_FLEET`.
        agent: The agent that assigns circuits to devices, or None for `DEFAULT_AGENT`.
        max_qpu_s: The limit on the total seconds that all batches spend on real devices, or None for the backend's
            default.
        overrides: Rig values to replace, by dotted key. A key must start with `agent.` or be in `_SUPPORTED_OVERRIDES`.
        detach: Whether a run ends as soon as its jobs are submitted.

    Raises:
        InputError: If an argument is invalid, or `detach` is set and a provider cannot retrieve jobs by id.
    """

    def __init__(
        self,
        fleet: Any,
        agent: AgentLike | None,
        max_qpu_s: float | None,
        overrides: RigOverrides | None,
        detach: bool = False,
    ) -> None:
        overrides = overrides or {}
        _check_overrides(overrides)
        self.devices = resolve_fleet(DEFAULT_FLEET if fleet is None else fleet)
        fleet_overrides: dict[str, Any] = {"system.nodes": build_node_tables(self.devices), "backend.qiskit": {}}
        if max_qpu_s is not None:
            fleet_overrides["backend.qiskit.max_qpu_s"] = max_qpu_s
        rig = build_rig({"domain": "quantum"}, Path("circuits"), fleet_overrides | dict(overrides))
        self.rig = _replace_backend_options(rig, devices=self.devices)
        self.agent = agent or DEFAULT_AGENT
        self.program_cache = ProgramCache()
        create_agent(self.rig, self.agent)  # Validates the agent before a run directory is created.
        backend = build_backend(self.rig, "qiskit", Circuits([]))
        assert isinstance(backend, QiskitBackend)
        if detach:
            for node_id in backend.remote_nodes:
                if not backend.providers[node_id].can_fetch_jobs:
                    raise InputError(f"cannot detach: {node_id} cannot retrieve a job by its id")
        self.backend = backend
        self.detach = detach
        self.qpu_s = 0.0
        """The estimated device time of the submitted jobs, in seconds."""

    def build_manifest(
        self, seed: int, initial_results: list[CircuitResult], submissions: dict[int, Submission]
    ) -> BatchManifest:
        """Build the content of `batch.json`, which stores the settings needed to resume the batch."""
        split_seed(seed)  # Validates the seed before it is stored.
        submission_options = {
            circuit_index: {
                field_name: value for field_name, value in vars(submission).items() if field_name != "circuit"
            }
            for circuit_index, submission in submissions.items()
        }
        return BatchManifest(
            fleet={node_id: device.name for node_id, device in self.devices.items()},
            agent=get_spec_name(self.agent),
            seed=seed,
            max_qpu_s=self.backend.options.max_qpu_s,
            initial_results=initial_results,
            submission_options=submission_options,
        )

    def run_workload(
        self,
        workload: Circuits,
        seed: int,
        output: OutputDirectory,
        on_event: Callable[[Event], None],
        on_progress: ProgressCallback | None = None,
    ) -> None:
        """Run the circuits of `workload`, and add the estimated device time of the submitted jobs to `qpu_s`.

        The run may spend at most `max_qpu_s - qpu_s` seconds on real devices.

        Args:
            workload: The circuits to run.
            seed: The seed of the run.
            output: The directory in which to record the run.
            on_event: A callback that receives each backend `Event`, such as the submission of a job.
            on_progress: A callback that receives the completed fraction of the run, from 0 to 1, or None.
        """

        def handle_event(event: Event) -> None:
            if event.kind == JOB_SENDING:
                self.qpu_s += event.details.get("qpu_s", 0)
            elif event.kind == JOB_NEVER_SENT:
                self.qpu_s -= event.details.get("qpu_s", 0)
            on_event(event)

        remaining_qpu_s = max(self.backend.options.max_qpu_s - self.qpu_s, 0.0)
        execute_run(
            _replace_backend_options(self.rig, max_qpu_s=remaining_qpu_s),
            backend="qiskit",
            agent=self.agent,
            seed=seed,
            workload=workload,
            out=output,
            on_event=handle_event,
            progress=on_progress,
            detach=self.detach,
        )


def _replace_backend_options(rig: Rig, **options: Any) -> Rig:
    """Return a copy of `rig` with `options` set in its `[backend.qiskit]` table."""
    return replace(rig, backend_options={"qiskit": rig.backend_options["qiskit"] | options})


def _check_overrides(overrides: RigOverrides) -> None:
    for key in overrides:
        if not key.startswith("agent.") and key not in _SUPPORTED_OVERRIDES:
            raise InputError(
                f'the override "{key}" does not apply to circuits; expected agent.*, {", ".join(_SUPPORTED_OVERRIDES)}'
            )
