"""Writing of run directories."""

import os
from collections import deque
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from time import monotonic

from msgspec.structs import replace

from hwctl.core.backend import Event
from hwctl.core.errors import InputError
from hwctl.core.loop import AnyStepRecord
from hwctl.core.results.metadata import EVENTS_FILE, METADATA_FILE, RUN_FILES, STEPS_FILE, RunMetadata
from hwctl.core.results.output_directory import OutputDirectory
from hwctl.core.support import codec, files
from hwctl.core.support.jsonl import LineWriter

MAX_STEPS_BYTES = 256_000_000
MAX_EVENTS_BYTES = 64_000_000
RECENT_STEP_COUNT = 20
"""The number of final steps that are never merged, however long the run is."""
_FLUSH_INTERVAL_S = 0.005
_EVENT_LIMIT_REACHED = "no room for more events"
"""The `kind` of the final event that is written when `events.jsonl` reaches `MAX_EVENTS_BYTES`."""
_MAX_ERROR_LENGTH = 300
_METADATA_PADDING = b" " * 2000
"""Whitespace that reserves disk space in `run.json` for an error of `_MAX_ERROR_LENGTH` escaped characters."""


def check_no_run_files(output: OutputDirectory, *other_file_names: str) -> None:
    """Raise InputError if the directory `output` already contains any of `RUN_FILES` or `other_file_names`."""
    existing_path = output.find_existing_file((*RUN_FILES, *other_file_names))
    if existing_path is None:
        return
    if existing_path.name == METADATA_FILE:
        raise InputError(f"{output.path} already holds a run; choose another directory, or use --force to replace it")
    raise InputError(f"{existing_path} exists; choose another directory, or use --force to replace it")


def remove_run_files(directory: Path) -> None:
    """Delete the `RUN_FILES` from `directory`.

    `run.json` is deleted first, so that the remaining files are not mistaken for a run if this is interrupted.
    """
    for file_name in RUN_FILES:
        (directory / file_name).unlink(missing_ok=True)


class RunWriter:
    """An incremental writer for a run directory. The directory stays readable even if the run fails or is killed.

    To stay within `max_bytes`, `steps.jsonl` merges consecutive steps into one line. The number of steps per line
    starts at 1, and is multiplied by 4 whenever the remaining space halves. Earlier lines are never rewritten, because
    a pause of seconds would overflow the buffer of a streaming device.

    Args:
        directory: The run directory, which the caller has locked. Any run in it is replaced.
        metadata: The initial content of `run.json`.
        max_bytes: The approximate size limit of `steps.jsonl`.
    """

    def __init__(self, directory: Path, metadata: RunMetadata, max_bytes: int = MAX_STEPS_BYTES) -> None:
        self.directory = directory
        self._initial_metadata = replace(metadata, run_id=os.urandom(8).hex())
        first_line_fields = {"run_id": self._initial_metadata.run_id}
        remove_run_files(directory)
        with ExitStack() as cleanup_stack:
            cleanup_stack.callback(remove_run_files, directory)
            self._steps_file = cleanup_stack.enter_context(
                closing(LineWriter(directory / STEPS_FILE, first_line_fields))
            )
            self._events_file = cleanup_stack.enter_context(
                closing(LineWriter(directory / EVENTS_FILE, first_line_fields))
            )
            padded_metadata_json = codec.encode_pretty(self._initial_metadata) + _METADATA_PADDING
            files.write_atomic(directory / METADATA_FILE, padded_metadata_json)
            cleanup_stack.pop_all()
        self._remaining_step_bytes = max_bytes
        self._remaining_event_bytes = MAX_EVENTS_BYTES
        self._merge_threshold_bytes = max_bytes // 2
        self._steps_per_line = 1
        self._recent_records: deque[AnyStepRecord] = deque()
        self._merged_record: AnyStepRecord | None = None
        self._next_flush_s = 0.0

    def write_step(self, record: AnyStepRecord) -> None:
        """Append a step to `steps.jsonl`. Once the file reaches half its size limit, steps are buffered and merged."""
        if self._steps_per_line == 1:
            self._write_line(record)
            return
        self._recent_records.append(record)
        if len(self._recent_records) > RECENT_STEP_COUNT:
            oldest_record = self._recent_records.popleft()
            self._merged_record = oldest_record if self._merged_record is None else self._merged_record + oldest_record
            if self._merged_record.span >= self._steps_per_line:
                self._write_line(self._merged_record)
                self._merged_record = None

    def write_event(self, event: Event) -> None:
        """Append `event` to `events.jsonl` and flush the file. Events are dropped after `MAX_EVENTS_BYTES` bytes."""
        if self._remaining_event_bytes > 0:
            self._remaining_event_bytes -= self._events_file.write(event)
            if self._remaining_event_bytes <= 0:
                self._events_file.write(Event(event.time_s, _EVENT_LIMIT_REACHED, {}))
            self._events_file.flush()

    def close(self, metadata: RunMetadata) -> None:
        """Write the buffered steps, close the files, and replace `run.json` with the final `metadata`.

        Raises:
            OSError: If a write fails now or has failed earlier. The run is then marked as failed.
        """
        try:
            with closing(self._events_file), closing(self._steps_file):
                if self._merged_record is not None:
                    self._write_line(self._merged_record)
                for record in self._recent_records:
                    self._write_line(record)
            metadata = replace(metadata, run_id=self._initial_metadata.run_id, event_count=self._events_file.line_count)
            files.write_atomic(self.directory / METADATA_FILE, codec.encode_pretty(metadata))
        except OSError as error:
            self._mark_failed(metadata.error or str(error))
            raise

    def _mark_failed(self, error_message: str) -> None:
        """Try to store the status "failed" and `error_message` in `run.json`, ignoring any OSError.

        The file is overwritten in place, which needs no free disk space. Its `steps` and `metrics` stay empty, so
        `load_run` computes them from `steps.jsonl`.
        """
        metadata = replace(self._initial_metadata, status="failed", error=error_message[:_MAX_ERROR_LENGTH])
        with suppress(OSError), (self.directory / METADATA_FILE).open("r+b") as file:
            file.write(codec.encode_pretty(metadata).ljust(os.fstat(file.fileno()).st_size))

    def _write_line(self, record: AnyStepRecord) -> None:
        self._remaining_step_bytes -= self._steps_file.write(record)
        if self._remaining_step_bytes < self._merge_threshold_bytes:
            self._merge_threshold_bytes //= 2
            self._steps_per_line *= 4
        if monotonic() > self._next_flush_s:
            self._steps_file.flush()
            self._next_flush_s = monotonic() + _FLUSH_INTERVAL_S
