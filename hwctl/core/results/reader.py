"""Reading of a run directory: `run.json`, `steps.jsonl`, `events.jsonl` and `shadow.json`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import msgspec

from hwctl.core import registry
from hwctl.core.backend import Event
from hwctl.core.config.rig import Rig
from hwctl.core.domain import Domain
from hwctl.core.errors import InputError
from hwctl.core.horizon import Horizon
from hwctl.core.loop import AnyStepRecord, StepRecord
from hwctl.core.metrics import MetricSummary
from hwctl.core.options import convert
from hwctl.core.results import integrity
from hwctl.core.results.action_diff import ReplayResult
from hwctl.core.results.metadata import (
    EVENTS_FILE,
    METADATA_FILE,
    SHADOW_FILE,
    STEPS_FILE,
    RunMetadata,
    RunStatus,
    read_run_metadata,
)
from hwctl.core.support import files, jsonl


class _OriginalTables(msgspec.Struct):
    """The rig's `[backend]`, `[agent]` and `[run]` tables without defaults, parsed from `run.json`."""

    backend: dict[str, dict[str, Any]]
    agent: dict[str, Any]
    run: Horizon


@dataclass(frozen=True)
class Run:
    """The result of a run. Its steps and events are read from its directory on demand."""

    domain: str
    """The name of the domain."""
    backend: str
    """The name of the backend."""
    agent: str
    """The name of the agent."""
    seed: int
    """The run's seed."""
    steps: int
    """The number of completed steps."""
    run_dir: Path | None
    """The directory that the run is recorded in, or None if it was not recorded."""
    metrics: MetricSummary
    """The metrics of the entire run, by name. A value is None if it is unbounded or there were no samples."""
    status: RunStatus
    """One of "running", "completed", "interrupted" and "failed". A run that was killed stays "running"."""
    figures: str
    """The source of the metrics: "measured" on a real backend, or "modelled" by a simulator."""
    shadow: ReplayResult | None = None
    """The result of the shadow agent, if the run had one."""

    @classmethod
    def from_metadata(cls, metadata: RunMetadata, directory: Path | None) -> Run:
        """Create a `Run` from the parsed content of its `run.json`.

        Args:
            metadata: The content of `run.json`.
            directory: The run directory, from which the shadow's result is read, or None if there is none.

        Returns:
            The run.
        """
        return cls(
            domain=metadata.domain,
            backend=metadata.backend,
            agent=metadata.agent,
            seed=metadata.seed,
            steps=metadata.steps,
            run_dir=directory,
            metrics=metadata.metrics,
            status=metadata.status,
            figures=metadata.figures,
            shadow=None if directory is None else read_shadow_result(directory),
        )

    def turns(self) -> Iterator[AnyStepRecord]:
        """Read the run's steps from `steps.jsonl`, ignoring an incomplete last line.

        Returns:
            A lazy iterator of step records in order. In a very long run, one record may merge `span` steps.

        Raises:
            InputError: If the run was not recorded or, during iteration, if the file is missing, damaged or truncated,
                or belongs to another run.
        """
        return _read_steps(self._get_path(STEPS_FILE), registry.load_domain(self.domain))

    def events(self) -> Iterator[Event]:
        """Read the run's events from `events.jsonl`, ignoring an incomplete last line.

        Returns:
            A lazy iterator of events, in the order in which they were emitted.

        Raises:
            InputError: If the run was not recorded or, during iteration, if the file is missing, damaged or truncated,
                or belongs to another run.
        """
        return _read_events(self._get_path(EVENTS_FILE))

    @property
    def has_events_file(self) -> bool:
        """Whether the run's directory contains `events.jsonl`. A run can be analysed without it."""
        return self.run_dir is not None and (self.run_dir / EVENTS_FILE).exists()

    def read_system(self) -> Any:
        """Read the description of the system from `run.json`.

        Returns:
            The recorded rig's `[system]` table, as the domain's system type.

        Raises:
            InputError: If the run was not recorded, or the file is missing or damaged.
        """
        return self.read_rig().system

    def read_metadata(self) -> RunMetadata:
        """Read the run's settings, status and metrics from `run.json`.

        Returns:
            The current content of the file.

        Raises:
            InputError: If the run was not recorded, or the file is missing or damaged.
        """
        return read_run_metadata(self._get_path(METADATA_FILE).parent)

    def read_rig(self) -> Rig:
        """Reconstruct the rig from `run.json`, without reading the files or importing the code that the rig names.

        Returns:
            The rig as it was when the run started.

        Raises:
            InputError: If the run was not recorded, or the file is missing or damaged.
        """
        metadata = self.read_metadata()
        domain = registry.load_domain(self.domain)
        metadata_path = self._get_path(METADATA_FILE)
        system: Any = convert(metadata.rig.get("system"), domain.system, metadata_path, "system")
        workload = convert(metadata.rig.get("workload"), domain.workload, metadata_path, "workload")
        faults = convert(metadata.rig.get("faults"), list[domain.fault], metadata_path, "faults")  # type: ignore[name-defined]
        original_tables = convert(metadata.original_tables, _OriginalTables, metadata_path, "as_written")
        agent_name = str(original_tables.agent.pop("name", domain.agents[0]))
        return Rig(
            path=Path(metadata.rig_file),
            domain=domain,
            system=system,
            workload=workload,
            faults=faults,
            horizon=original_tables.run,
            backend_options=original_tables.backend,
            agent=agent_name,
            agent_options=original_tables.agent,
            agent_settings={},
        )

    def _get_path(self, file_name: str) -> Path:
        if self.run_dir is None:
            raise InputError("this run was not recorded; pass out=DIRECTORY to record its steps")
        return self.run_dir / file_name


RunLike = Run | str | os.PathLike[str]
"""A run, or the path of its directory."""


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Open a recorded run, even one that is still in progress or was killed.

    For such an unfinished run, `steps` and `metrics` are computed from the steps that have been recorded so far.

    Args:
        folder: The run directory, which contains `run.json`.

    Returns:
        The run.

    Raises:
        InputError: If the directory contains no run, the run has a newer format, or one of its files is damaged,
            truncated or from another run.
    """
    run = open_run(folder)
    if not run.steps and run.status != "completed" and (merged_record := _sum_steps(run)):
        return replace(run, steps=merged_record.step, metrics=merged_record.metrics.summary())
    return run


def open_run(run: RunLike) -> Run:
    """Open `run`, a `Run` or the path of its directory, and check the integrity of its files.

    Returns:
        The run. Unlike `load_run`, this does not compute the `steps` and `metrics` of an unfinished run.
    """
    if not isinstance(run, Run):
        run = Run.from_metadata(read_run_metadata(Path(run)), Path(run))
    if run.run_dir is None:
        return run
    metadata = run.read_metadata()
    steps_path = run.run_dir / STEPS_FILE
    if steps_path.exists():  # The metrics in run.json are usable without it.
        integrity.check_steps_file(steps_path, metadata)
        # Without a run id, only the totals of the steps identify their run.
        needs_totals_check = metadata.run_id is None and metadata.status == "completed"
        if needs_totals_check and run.domain in registry.list_names("domain") and (merged_record := _sum_steps(run)):
            integrity.check_total_metrics(steps_path, merged_record.metrics.summary(), metadata)
    if run.has_events_file:
        integrity.check_events_file(run.run_dir / EVENTS_FILE, metadata)
    return run


def get_step_record_type(domain: Domain) -> Any:
    """Return the type of one line of `steps.jsonl`: a `StepRecord` of the domain's observation, action and tally."""
    return StepRecord[domain.observation, domain.action, domain.tally]  # type: ignore[name-defined]


def read_shadow_result(directory: Path) -> ReplayResult | None:
    """Read the shadow agent's result from `shadow.json` in `directory`.

    Returns:
        The stored result, or None if the file does not exist. A damaged file gives an empty result with `error` set.
    """
    shadow_path = directory / SHADOW_FILE
    if not shadow_path.exists():
        return None
    try:
        return files.read_json(shadow_path, ReplayResult)
    except InputError as error:  # a damaged shadow.json must not prevent opening the run
        return ReplayResult("", error=str(error))


def _read_steps(path: Path, domain: Domain) -> Iterator[AnyStepRecord]:
    metadata = read_run_metadata(path.parent)
    integrity.check_steps_file(path, metadata)
    records = jsonl.read_lines(path, get_step_record_type(domain))
    # Ctrl-C can drop a step while it is being merged, so only a completed run must have consecutive steps.
    yield from integrity.iter_consecutive_steps(path, records) if metadata.status == "completed" else records


def _read_events(path: Path) -> Iterator[Event]:
    integrity.check_events_file(path, read_run_metadata(path.parent))
    yield from jsonl.read_lines(path, Event)


def _sum_steps(run: Run) -> AnyStepRecord | None:
    """Merge all recorded steps of `run` into one record, or return None if there are none."""
    records = run.turns()
    first_record = next(records, None)
    return None if first_record is None else reduce(add, records, first_record)
