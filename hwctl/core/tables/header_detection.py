"""Detection of a table's header row, and matching of its column headings to struct fields."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec import inspect

from hwctl.core.errors import InputError
from hwctl.core.options import describe_expected_type
from hwctl.core.tables.numbers import has_numeric_prefix
from hwctl.core.tables.sheets import Sheet, get_cell

_MAX_HEADER_ROW = 30
_SAMPLED_ROW_COUNT = 1000
"""The number of rows that are inspected to decide whether a column holds numbers."""
_MIN_TYPO_SIMILARITY = 0.82
_RATE_NUMERATOR = "(task|job|req|request|frame|image|inference|item|op)s?|1"
_RATE_PER_SECOND_PATTERN = re.compile(rf"rate\s*[(\[]\s*(({_RATE_NUMERATOR})?\s*(/|per )\s*s(ec|econd)?|hz)\s*[)\]]")
FieldsByName = Mapping[str, inspect.Field]


class Headings(NamedTuple):
    """The headings that refer to a field, in addition to its name."""

    aliases: tuple[str, ...] = ()
    """The headings that are read as the field, in order of precedence."""
    related_pattern: str = ""
    """A regular expression for normalised headings that denote the field's quantity, in an unknown unit or sense.

    If the table lacks the field, a column of numbers with such a heading is an error, so that it is not ignored.
    """
    is_additive: bool = True
    """Whether a totals row can hold the sum of the field's column. It is False for a coordinate."""


HeadingsByField = Mapping[str, Headings]


class TableHeader(NamedTuple):
    """A candidate header: a row in which at least one cell matches a field name or alias."""

    sheet: Sheet
    row_number: int
    cells: list[str]
    column_indices: dict[str, int]
    """The column of each matched field, by field name."""

    def locate_row(self, row_number: int) -> str:
        """Return the location of the row `row_number` for error messages, such as `nodes.csv row 7`."""
        return f"{self.sheet.location} row {row_number}"

    def select_cells(self, cells: list[str]) -> dict[str, str]:
        """Return the cell of each matched field in the row `cells`, by field name."""
        return {field_name: get_cell(cells, column_index) for field_name, column_index in self.column_indices.items()}


def find_header(
    path: Path, sheets: list[Sheet], match_row: Callable[[list[str]], dict[str, int]], field_names: Iterable[str]
) -> TableHeader:
    """Find the row that matches the most fields, among the first `_MAX_HEADER_ROW` rows of each of `sheets`.

    Args:
        path: The table's file, for error messages.
        sheets: The sheets to search.
        match_row: A function that returns the column index of each field that a row's cells name.
        field_names: The expected columns, for error messages.

    Returns:
        The header row.

    Raises:
        InputError: If no row matches a field, or another plausible header is on another sheet or in an earlier row.
    """
    candidate_headers = []
    for sheet in sheets:
        for row_number, cells in islice(sheet.iter_leading_rows(), _MAX_HEADER_ROW):
            if column_indices := match_row(cells):
                candidate_headers.append(TableHeader(sheet, row_number, cells, column_indices))
    if not candidate_headers:
        raise InputError(f"{path} has no header row; expected the columns {', '.join(field_names)}")
    best_header = max(candidate_headers, key=lambda header: len(header.column_indices))
    for other_header in candidate_headers:
        if not _is_competing_header(other_header, best_header):
            continue
        if other_header.sheet.location != best_header.sheet.location:
            raise InputError(
                f"{path} has matching tables on several sheets; "
                f"name one, as {best_header.sheet.location} or {other_header.sheet.location}"
            )
        if other_header.row_number < best_header.row_number:
            raise InputError(
                f"{best_header.sheet.location} has headers in rows {other_header.row_number} "
                f"and {best_header.row_number}; keep one table in it"
            )
    return best_header


def _is_competing_header(other_header: TableHeader, best_header: TableHeader) -> bool:
    """Return whether `other_header` is plausible enough to compete with `best_header`, which matches the most fields.

    `other_header` is plausible if it matches at least three fields, or as many as `best_header`. Two matches suffice if
    its row has no other non-empty cells.
    """
    match_count = len(other_header.column_indices)
    # Two matches are not enough in general, because a trace shares two columns with a table of nodes.
    if match_count >= min(len(best_header.column_indices), 3):
        return True
    return match_count > 1 and match_count == sum(map(bool, other_header.cells))


def _split_words(heading: str) -> list[str]:
    """Split a heading into lowercase words. A per-second unit after "rate", as in "rate (req/s)", is dropped."""
    folded_heading = unicodedata.normalize("NFKC", heading).casefold()
    return re.findall(r"[^\W_]+", _RATE_PER_SECOND_PATTERN.sub("rate", folded_heading))


def normalise_heading(heading: str) -> str:
    """Return only the letters and digits of `heading`, in lowercase. A per-second unit after "rate" is dropped."""
    return "".join(_split_words(heading))


def match_columns(cells: list[str], fields: FieldsByName, headings: HeadingsByField) -> dict[str, int]:
    """Return the index in `cells` of each of `fields` that appears there under its name or an alias in `headings`."""
    normalised_cells = [normalise_heading(cell) for cell in cells]
    column_indices = {}
    for field_name in fields:
        for accepted_heading in map(normalise_heading, (field_name, *headings.get(field_name, Headings()).aliases)):
            if accepted_heading in normalised_cells:
                column_indices[field_name] = normalised_cells.index(accepted_heading)
                break
    return column_indices


def _is_near_match(heading: str, field_name: str) -> bool:
    """Return whether `heading` looks like `field_name` with a typo, extra words or another unit."""
    name_without_unit = re.sub("_(s|m|hz)$", "", field_name)
    normalised_heading = normalise_heading(heading)
    normalised_stem = normalise_heading(name_without_unit)
    is_typo = (
        normalised_heading[:1] == normalised_stem[0]
        and SequenceMatcher(None, normalised_heading, normalise_heading(field_name)).ratio() >= _MIN_TYPO_SIMILARITY
    )
    has_extra_words = len(normalised_stem) > 4 and normalised_stem in normalised_heading
    has_other_unit = name_without_unit != field_name and normalised_stem in _split_words(heading)
    return is_typo or has_extra_words or has_other_unit


def is_related_column(header: TableHeader, column_index: int, related_pattern: str) -> bool:
    """Return whether a column's heading matches `related_pattern`, and a sampled cell in it starts with a number."""
    if not related_pattern or not re.fullmatch(related_pattern, normalise_heading(header.cells[column_index])):
        return False
    sampled_rows = islice(header.sheet.iter_leading_rows(), header.row_number, header.row_number + _SAMPLED_ROW_COUNT)
    return any(has_numeric_prefix(get_cell(cells, column_index)) for _, cells in sampled_rows)


def validate_header(header: TableHeader, fields: FieldsByName, headings: HeadingsByField) -> None:
    """Check the columns of a table's header row against the fields of its row type.

    Args:
        header: The header row.
        fields: The fields, by name.
        headings: The alternative headings of the fields, by field name.

    Raises:
        InputError: If a field's heading occurs twice, a required field has no column, or a field has no column while an
            unmatched column appears to be meant for it, such as one whose heading has a typo or another unit.
    """
    location = header.locate_row(header.row_number)
    normalised_cells = [normalise_heading(cell) for cell in header.cells]
    unmatched_headings = {
        cell_index: cell
        for cell_index, cell in enumerate(header.cells)
        if cell_index not in header.column_indices.values() and "%" not in cell  # no field is a percentage
    }
    for field_name, field in fields.items():
        column_index = header.column_indices.get(field_name)
        if column_index is not None:
            if normalised_cells.count(normalised_cells[column_index]) > 1:
                raise InputError(f'{location}: there are two columns "{header.cells[column_index]}"; remove one')
            continue
        related_pattern = headings.get(field_name, Headings()).related_pattern
        for unmatched_index, heading in unmatched_headings.items():
            if _is_near_match(heading, field_name) or is_related_column(header, unmatched_index, related_pattern):
                raise InputError(
                    f'{location}: unknown column "{heading}"; expected "{field_name}", '
                    f"holding {describe_expected_type(field.type)}; rename or remove the column"
                )
        if field.required:
            raise InputError(f'{location}: the column "{field_name}" is missing')
