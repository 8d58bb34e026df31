"""Recording of a run in progress: its metadata, its total metrics and, optionally, its run directory."""

import platform
from collections.abc import Callable
from datetime import datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from hwctl.core.backend import Event
from hwctl.core.config.secrets import redact_agent_options, redact_secrets
from hwctl.core.factory import AnyAgent, AnyBackend
from hwctl.core.horizon import Horizon
from hwctl.core.loop import AnyStepRecord
from hwctl.core.metrics import Tally
from hwctl.core.options import Options
from hwctl.core.results.metadata import RunMetadata
from hwctl.core.results.output_directory import OutputDirectory
from hwctl.core.results.writer import RunWriter, check_no_run_files
from hwctl.core.support.files import PathLike
from hwctl.execution.shadow.process import ShadowProcess

OutputTarget = PathLike | Literal[True] | None
"""The path of an output directory, True for a new directory under `runs/`, or None to write nothing."""


class RunRecorder:
    """A context manager that sums a run's metrics and optionally writes the run to a directory.

    On exit, it updates `metadata` with the final status and metrics, even if the run failed or was interrupted.

    Args:
        metadata: The initial content of `run.json`, from `build_run_metadata`.
        output: The directory in which to record the run. If `output` is disabled, no files are written.
        force: Whether to overwrite the files of an earlier run in `output`. If false, such files make `start` fail.
        on_event: A callback that receives each event passed to `record_event`, or None.
        shadow: The subprocess of the shadow agent, or None. `start` sends it the path of the run directory.
    """

    def __init__(
        self,
        metadata: RunMetadata,
        output: OutputDirectory,
        force: bool,
        on_event: Callable[[Event], None] | None,
        shadow: ShadowProcess | None,
    ) -> None:
        self.metadata = metadata
        self.directory: Path | None = None
        """The run directory. It is None before `start`, and if the run is not written."""
        self._output = output
        self._force = force
        self._on_event = on_event
        self._shadow = shadow
        self._writer: RunWriter | None = None
        self._buffered_events: list[Event] = []
        self._total_metrics: Tally | None = None
        self._step_count = 0

    def start(self) -> None:
        """Create the run directory, write the buffered events to it, and send its path to any shadow process.

        It does nothing if the run is not recorded. Call it after the backend has started, so that a failed start writes
        no files.
        """
        if not self._output:
            return
        if not self._force:
            check_no_run_files(self._output)  # Another program may have created one while the backend started.
        directory_label = f"{Path(self.metadata.rig_file).stem}-{self.metadata.backend}-{self.metadata.agent}"
        self.directory = self._output.create(directory_label)
        self._writer = RunWriter(self.directory, self.metadata)
        for event in self._buffered_events:
            self._writer.write_event(event)
        if self._shadow:
            self._shadow.send_run_directory(self.directory)

    def record_event(self, event: Event) -> None:
        """Write `event` to the run directory, and pass it to the `on_event` callback if there is one.

        Before `start`, the write is buffered. If the run is not recorded, nothing is written.
        """
        if self._writer:
            self._writer.write_event(event)
        elif self._output:
            self._buffered_events.append(event)
        if self._on_event:
            self._on_event(event)

    def record_step(self, record: AnyStepRecord) -> None:
        """Add the metrics of `record` to the total, and write it if the run has a directory."""
        self._total_metrics = record.metrics if self._total_metrics is None else self._total_metrics + record.metrics
        self._step_count = record.step
        if self._writer:
            self._writer.write_step(record)

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            status = "completed"
        elif isinstance(error, KeyboardInterrupt):
            status = "interrupted"
        else:
            status = "failed"
        self.metadata = replace(
            self.metadata,
            status=status,
            error=str(error or "") or None,
            steps=self._step_count,
            metrics={} if self._total_metrics is None else self._total_metrics.summary(),
        )
        if not self._writer:
            return
        try:
            self._writer.close(self.metadata)
        except OSError as write_error:
            reported_error = error if isinstance(error, Exception) else write_error  # Report the first failure.
            reported_error.add_note(f"The steps before the failed write are recorded in {self.directory}")
            if reported_error is write_error:
                raise
        else:
            if error and self._step_count:
                error.add_note(f"The first {self._step_count} steps are recorded in {self.directory}")


def build_run_metadata(
    backend: AnyBackend, backend_name: str, agent: AnyAgent, agent_name: str, seed: int, horizon: Horizon
) -> RunMetadata:
    """Build the initial content of `run.json`.

    Args:
        backend: The run's backend, which also provides the rig.
        backend_name: The backend's name to record, such as "sim".
        agent: The run's agent, whose options and training history are recorded.
        agent_name: The agent's name to record.
        seed: The run's seed.
        horizon: The run's limit in steps or seconds, from `resolve_horizon`.

    Returns:
        The metadata, with the status `"running"`.
    """
    rig = backend.rig
    agent_options = getattr(agent, "options", None)  # A user's agent may not call `Agent.__init__`.
    return RunMetadata(
        started_at=datetime.now().astimezone().isoformat(timespec="seconds"),
        domain=rig.domain.name,
        backend=backend_name,
        agent=agent_name,
        seed=seed,
        figures="measured" if backend.real else "modelled",
        versions=_get_package_versions(backend.required_packages),
        rig={
            "system": rig.system,
            "workload": rig.workload,
            "faults": rig.faults,
            "backend": {backend_name: redact_secrets(backend.options)},
            "agent": {"name": agent_name}
            | (redact_agent_options(agent_options) if isinstance(agent_options, Options) else {}),
            "run": horizon,
        },
        rig_file=str(rig.path.absolute()),
        original_tables={
            "backend": redact_secrets(rig.backend_options),
            "agent": {"name": rig.agent} | redact_secrets(rig.agent_options, "agent"),
            "run": rig.horizon,
        },
        learning=agent.training_history,
    )


@cache
def _get_package_versions(backend_packages: tuple[str, ...]) -> dict[str, str]:
    package_names = ("hwctl", "numpy", "numba", *backend_packages)
    return {"python": platform.python_version()} | {
        package_name: version(package_name) for package_name in package_names
    }
