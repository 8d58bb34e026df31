"""The file names of a run directory, and the content of its `run.json`."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from hwctl.core.agent import TrainingHistory
from hwctl.core.errors import InputError
from hwctl.core.metrics import MetricSummary
from hwctl.core.support import files

FORMAT = 1
METADATA_FILE = "run.json"
STEPS_FILE = "steps.jsonl"
EVENTS_FILE = "events.jsonl"
SHADOW_FILE = "shadow.json"
RUN_FILES = (METADATA_FILE, STEPS_FILE, EVENTS_FILE, SHADOW_FILE)
RunStatus = Literal["running", "completed", "interrupted", "failed"]


class RunMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """The content of `run.json`. The fields without a docstring are described on `Run`."""

    format: int = FORMAT
    """The version of the file format."""
    run_id: str | None = None
    """A random id that the first lines of `steps.jsonl` and `events.jsonl` repeat. Older runs have none."""
    status: RunStatus = "running"
    error: str | None = None
    """The error message of a failed run."""
    started_at: str = msgspec.field(name="started")
    """The start time in ISO 8601 format."""
    domain: str
    backend: str
    agent: str
    seed: int
    figures: Literal["measured", "modelled"]
    steps: int = 0
    event_count: int | None = None
    """The number of lines in `events.jsonl`, or None if it is unknown, as in an unfinished run."""
    metrics: MetricSummary = {}
    versions: dict[str, str]
    """The versions of Python and of the relevant packages, by name."""
    rig: dict[str, Any]
    """The resolved rig, with its defaults filled in and the rows of CSV and .xlsx files inline."""
    rig_file: str
    """The path of the rig file."""
    original_tables: dict[str, Any] = msgspec.field(name="as_written")
    """The rig's `backend`, `agent` and `run` tables, without defaults."""
    learning: TrainingHistory = TrainingHistory()
    """The agent's training history."""

    @property
    def has_totals(self) -> bool:
        """Whether `steps` and `metrics` hold the run's final totals.

        The totals are stored when the run ends. They are missing if the run is in progress, was killed, or could not
        write its files.
        """
        return self.status == "completed" or (self.status != "running" and self.steps > 0)


def read_run_metadata(directory: Path) -> RunMetadata:
    """Read `run.json` from `directory`, or raise InputError if it is missing or damaged."""
    metadata_path = directory / METADATA_FILE
    if not metadata_path.is_file():
        raise InputError(f"{directory} holds no run; expected a directory with a run.json, as `hwctl run` writes")
    return files.read_json(metadata_path, RunMetadata, FORMAT)
