"""Checks that the JSON Lines files in a run directory are complete, and belong to its `run.json`."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from hwctl.core.errors import InputError
from hwctl.core.loop import AnyStepRecord
from hwctl.core.metrics import MetricSummary
from hwctl.core.results.metadata import METADATA_FILE, RunMetadata
from hwctl.core.support import jsonl

_METRIC_TOLERANCE = 1e-6
"""The relative and absolute tolerance of a metric. Merged steps are summed in a different order than in the run."""


class _FirstLine(Struct):
    run_id: str | None = None


class _StepLine(Struct):
    step: int


def check_steps_file(path: Path, metadata: RunMetadata) -> None:
    """Check that the `steps.jsonl` at `path` belongs to the run that `metadata` describes.

    The first line must have `metadata.run_id`. If `metadata.has_totals` is true, the last line's step number must equal
    `metadata.steps`. The file of an interrupted or failed run may be one step short.

    Raises:
        InputError: If a check fails, the file is missing, or its first or last line is damaged.
    """
    _check_run_id(path, metadata)
    if not metadata.has_totals:
        return
    last_line = jsonl.read_last_line(path, _StepLine)
    step_count = last_line.step if last_line else 0
    # Ctrl-C can arrive after a step is counted and before it is written.
    min_step_count = metadata.steps if metadata.status == "completed" else metadata.steps - 1
    if step_count < min_step_count:
        _raise_truncated(path, "steps", step_count, metadata.steps)
    if step_count > metadata.steps:
        _raise_mismatch(path, f"it has {step_count:,} steps, and that run has {metadata.steps:,}")


def check_events_file(path: Path, metadata: RunMetadata) -> None:
    """Check that the `events.jsonl` at `path` belongs to the run that `metadata` describes.

    Raises:
        InputError: If the file's run id is not `metadata.run_id`, or it has fewer lines than `metadata.event_count`.
    """
    _check_run_id(path, metadata)
    if metadata.event_count is not None:
        event_count = jsonl.count_lines(path)
        if event_count < metadata.event_count:
            _raise_truncated(path, "events", event_count, metadata.event_count)


def iter_consecutive_steps(path: Path, records: Iterable[AnyStepRecord]) -> Iterator[AnyStepRecord]:
    """Yield `records`, which are the lines of `path`, and raise InputError if a step is missing or repeated."""
    previous_step_number = 0
    for line_number, record in enumerate(records, 1):
        if record.step - record.span != previous_step_number:
            raise InputError(
                f"{path} line {line_number} is damaged: it has step {record.step - record.span + 1:,}; "
                f"expected step {previous_step_number + 1:,}"
            )
        previous_step_number = record.step
        yield record


def check_total_metrics(path: Path, step_metrics: MetricSummary, metadata: RunMetadata) -> None:
    """Check that `step_metrics`, the totals of the steps in `path`, match the metrics in `metadata`.

    A metric that is missing or None on either side is skipped.

    Raises:
        InputError: If a metric differs by more than `_METRIC_TOLERANCE`.
    """
    for metric_name, stored_total in metadata.metrics.items():
        steps_total = step_metrics.get(metric_name)
        if steps_total is None or stored_total is None:
            continue
        if not math.isclose(steps_total, stored_total, rel_tol=_METRIC_TOLERANCE, abs_tol=_METRIC_TOLERANCE):
            _raise_mismatch(path, f"its steps give {metric_name} = {steps_total:g}, and that run has {stored_total:g}")


def _check_run_id(path: Path, metadata: RunMetadata) -> None:
    with closing(jsonl.read_lines(path, _FirstLine)) as lines:
        first_line = next(lines, None)
    if first_line and first_line.run_id != metadata.run_id:
        _raise_mismatch(path, "their run_id values differ")


def _raise_truncated(path: Path, noun: str, actual_count: int, expected_count: int) -> NoReturn:
    raise InputError(
        f"{path} is truncated: it has {actual_count:,} of the {expected_count:,} {noun} that {METADATA_FILE} records; "
        "restore it from a complete copy"
    )


def _raise_mismatch(path: Path, reason: str) -> NoReturn:
    raise InputError(f"{path} does not belong to the run in {path.with_name(METADATA_FILE)}: {reason}")
