"""Conversion of a column of dates or Unix times to seconds since the earliest one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import product

from hwctl.core.errors import InputError
from hwctl.core.tables.numbers import parse_number_candidates

MIN_UNIX_TIME_S = 1e9
"""A Unix time in 2001. Smaller numbers are not read as timestamps."""
_MAX_UNIX_TIME_S = 4e9
_UNIX_UNITS_PER_SECOND = (1, 1e3, 1e6, 1e9)
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%d.%m.%Y", "%d.%m.%y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y"),
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_EXPECTED_FORMAT = "a timestamp such as 2026-05-04T09:00:00Z, in one format for all rows"


def parse_timestamps(locations: Mapping[str, str]) -> dict[str, float]:
    """Convert the cells of a column of timestamps to seconds since the earliest one.

    All cells have one format: ISO 8601, a spreadsheet's date format, or Unix time in s, ms, µs or ns. A timestamp
    without a UTC offset is read as UTC, so the result does not depend on the local time zone.

    Args:
        locations: The location of each distinct cell for error messages, by the cell's text. It is not empty.

    Returns:
        The elapsed seconds, by the cell's text.

    Raises:
        InputError: If a cell is not a timestamp in the format of the others, or the order of day and month is
            ambiguous and affects the result.
    """
    first_cell = next(iter(locations))
    elapsed_times_per_format = []
    parse_failures = []
    for parse_timestamp in _select_parsers(first_cell):
        timestamps = {}
        for cell in locations:
            try:
                timestamps[cell] = parse_timestamp(cell)
            except ValueError:
                parse_failures.append((len(timestamps), cell))
                break
        else:
            elapsed_times_per_format.append(_compute_elapsed_times(timestamps, locations))
    if not elapsed_times_per_format:
        _, cell = max(parse_failures, default=(0, first_cell))
        raise InputError(
            f'{locations[cell]}: the time is "{cell[:60]}"; '
            f'expected {_EXPECTED_FORMAT}, or seconds under the heading "time_s"'
        )
    for cell, location in locations.items():
        if any(
            elapsed_times_s[cell] != elapsed_times_per_format[0][cell] for elapsed_times_s in elapsed_times_per_format
        ):
            raise InputError(f'{location}: the order of day and month in "{cell}" is ambiguous; write YYYY-MM-DD')
    return elapsed_times_per_format[0]


def _select_parsers(cell: str) -> list[Callable[[str], datetime]]:
    """Return a parser for each format that `cell` is valid in. Unix time and ISO 8601 exclude the other formats."""
    if parse_number_candidates(cell, "."):
        return _filter_parsers(
            [partial(_parse_unix_time, units_per_second) for units_per_second in _UNIX_UNITS_PER_SECOND], cell
        )
    if iso_parsers := _filter_parsers([_parse_iso_time], cell):
        return iso_parsers
    datetime_formats = map("".join, product(_DATE_FORMATS, _TIME_FORMATS))
    return _filter_parsers(
        [partial(_parse_formatted_time, datetime_format) for datetime_format in datetime_formats], cell
    )


def _filter_parsers(parsers: list[Callable[[str], datetime]], cell: str) -> list[Callable[[str], datetime]]:
    valid_parsers = []
    for parse_timestamp in parsers:
        with suppress(ValueError):
            parse_timestamp(cell)
            valid_parsers.append(parse_timestamp)
    return valid_parsers


def _parse_unix_time(units_per_second: float, cell: str) -> datetime:
    [unix_time] = parse_number_candidates(cell, ".")
    if not MIN_UNIX_TIME_S <= unix_time / units_per_second < _MAX_UNIX_TIME_S:
        raise ValueError(f"{cell} is not a Unix time with {units_per_second:g} units per second")
    return datetime.fromtimestamp(unix_time / units_per_second, UTC)


def _parse_iso_time(cell: str) -> datetime:
    return datetime.fromisoformat(cell.replace(" UTC", "Z"))


def _parse_formatted_time(time_format: str, cell: str) -> datetime:
    return datetime.strptime(cell, time_format).replace(tzinfo=UTC)


def _compute_elapsed_times(timestamps: dict[str, datetime], locations: Mapping[str, str]) -> dict[str, float]:
    """Return the seconds from the earliest of `timestamps` to each one. All or none must have a UTC offset."""
    is_naive = next(iter(timestamps.values())).tzinfo is None
    for cell, timestamp in timestamps.items():
        if (timestamp.tzinfo is None) != is_naive:
            raise InputError(f'{locations[cell]}: the time is "{cell}"; expected a UTC offset in all rows or in none')
    earliest_timestamp = min(timestamps.values())
    return {cell: (timestamp - earliest_timestamp).total_seconds() for cell, timestamp in timestamps.items()}
