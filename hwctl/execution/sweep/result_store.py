"""The output directory of a comparison: an append-only log of trial results, and the final tables."""

import csv
import io
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from msgspec import Struct, field

from hwctl.core.errors import InputError
from hwctl.core.results.comparisons import COMPARISON_FILE, Comparison
from hwctl.core.results.output_directory import OutputDirectory, find_run_directories
from hwctl.core.support import codec, files, jsonl
from hwctl.execution.run_recorder import OutputTarget
from hwctl.execution.sweep.trial import TrialResult

TRIALS_FILE = "trials.jsonl"
RUNS_FILE = "runs.csv"
MEANS_FILE = "means.csv"
REPORT_FILE = "report.html"
_SUMMARY_FILES = (RUNS_FILE, MEANS_FILE, REPORT_FILE, COMPARISON_FILE)
"""The files that are written after the last trial."""
_FORMULA_PREFIXES = ("=", "+", "-", "@")
"""A spreadsheet evaluates text that starts with one of these characters as a formula."""


class _TrialRecord(Struct, frozen=True):
    """One line of `trials.jsonl`: a trial's result, and the key that identifies the trial's inputs."""

    key: str
    result: TrialResult = field(name="outcome")


class ResultStore:
    """The results of a comparison's trials, held in memory and optionally appended to a directory.

    The store is a context manager, which locks the directory and loads any results to resume.

    A result's key is derived from its trial's inputs, so a resumed comparison repeats the trials whose inputs changed.

    Args:
        out: The path of the output directory, True for a new directory under `runs/`, or None to write nothing.
        label: The text after the timestamp in the name of a directory under `runs/`.
        resume: Whether to load the results of an earlier comparison from `out`. If `out` is not a path, they are loaded
            from the latest unfinished directory under `runs/` that has this `label`.
        force: Whether to overwrite a comparison that `out` already contains.

    Raises:
        InputError: There is nothing to resume, the directory is in use, or a file would be replaced without `force`.
    """

    def __init__(self, out: OutputTarget, label: str, resume: bool, force: bool) -> None:
        self.results: dict[str, TrialResult] = {}
        """The results by cache key (see `build_cache_key`)."""
        self._output = OutputDirectory(out)
        if resume and self._output.path is None:
            self._output = OutputDirectory(_find_unfinished_directory(label))
        self._label = label
        self._is_resumed = resume
        self._force = force

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            exit_stack.enter_context(self._output)
            if self._is_resumed:
                self._load_results()
            elif not self._force and (existing_path := self._output.find_existing_file((TRIALS_FILE, *_SUMMARY_FILES))):
                raise InputError(
                    f"{existing_path.parent} already contains {existing_path.name}; "
                    "use --resume to continue, or --force to replace it"
                )
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @cached_property
    def directory(self) -> Path | None:
        """The output directory, or None if nothing is written.

        The first access creates it and, unless the comparison is resumed, deletes the results in it. This is deferred
        so that invalid input changes no files.
        """
        if not self._output:
            return None
        directory = self._output.create(self._label)
        if not self._is_resumed:
            for file_name in _SUMMARY_FILES:
                (directory / file_name).unlink(missing_ok=True)
            files.write_atomic(directory / TRIALS_FILE, b"")
        return directory

    def add_result(self, key: str, result: TrialResult) -> None:
        """Store `result` under the cache key `key`, and append it to `trials.jsonl` if there is a directory."""
        if self.directory:
            jsonl.append_line(self.directory / TRIALS_FILE, _TrialRecord(key, result))
        self.results[key] = result

    def write_tables(self, comparison: Comparison, run_rows: list[dict[str, Any]]) -> None:
        """Write `run_rows` to `runs.csv`, and `comparison` to `means.csv` and `comparison.json`."""
        assert self.directory
        files.write_atomic(self.directory / RUNS_FILE, _encode_csv(run_rows))
        files.write_atomic(self.directory / MEANS_FILE, _encode_csv(_build_mean_rows(comparison)))
        files.write_atomic(self.directory / COMPARISON_FILE, codec.encode_pretty(comparison))

    def _load_results(self) -> None:
        """Load `results` from `trials.jsonl`.

        Unless `force` is set, two further checks protect existing files:

        - A `trials.jsonl` that is not empty must contain at least one result.
        - The directory of an unfinished comparison must contain none of the `_SUMMARY_FILES`.

        Raises:
            InputError: `trials.jsonl` is missing, or one of these checks fails.
        """
        trials_path = self._output.find_existing_file([TRIALS_FILE])
        if trials_path is None:
            raise InputError(f"{self._output.path} contains no comparison to resume; start one without --resume")
        self.results = {record.key: record.result for record in jsonl.read_lines(trials_path, _TrialRecord)}
        if self._force:
            return
        if not self.results and trials_path.stat().st_size:
            raise InputError(f"{trials_path} contains no trial result; add --force to replace it")
        is_finished = bool(self.results) and trials_path.with_name(COMPARISON_FILE).exists()
        if not is_finished and (summary_path := self._output.find_existing_file(_SUMMARY_FILES)):
            raise InputError(f"{summary_path} exists, although the comparison is unfinished; add --force to replace it")


def _find_unfinished_directory(directory_label: str) -> Path:
    """Return the latest directory under `runs/` for `directory_label` that has no `comparison.json`."""
    unfinished_directories = [
        path for path in find_run_directories(directory_label) if not (path / COMPARISON_FILE).exists()
    ]
    if not unfinished_directories:
        raise InputError(
            "runs/ contains no matching comparison to resume; "
            "start one without --resume, or specify a finished one with --out"
        )
    return max(unfinished_directories)  # The names sort by creation time.


def _build_mean_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """Build the rows of `means.csv`: one for each sweep point and agent of `comparison`."""
    rows = []
    for point in comparison.points:
        for agent_name, intervals in point.agents.items():
            row = {swept_key: point.set[swept_key] for swept_key in comparison.swept}
            row["agent"] = agent_name
            for metric_name, interval in intervals.items():
                row[metric_name] = interval.mean
                row[f"{metric_name}_ci95"] = interval.ci95
            rows.append(row)
    return rows


def _encode_csv(rows: list[dict[str, Any]]) -> bytes:
    """Encode `rows` as CSV, with a column for every key that occurs in any row."""
    column_names = list(dict.fromkeys(name for row in rows for name in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_format_cell, column_names))
    for row in rows:
        writer.writerow(_format_cell(row.get(column_name)) for column_name in column_names)
    return buffer.getvalue().encode()


def _format_cell(value: Any) -> Any:
    """Convert `value` to a CSV cell. Encode non-scalars as JSON, and escape text that a spreadsheet would evaluate."""
    if not isinstance(value, str | int | float | None):
        value = codec.encode(value).decode()
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value
