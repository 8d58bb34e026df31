"""Conversion of CSV files, workbooks and inline TOML tables to typed rows."""

import json
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from hwctl.core.errors import InputError
from hwctl.core.options import convert, describe_expected_type
from hwctl.core.tables.header_detection import HeadingsByField, TableHeader, find_header, match_columns, validate_header
from hwctl.core.tables.numbers import detect_decimal_mark, parse_number_candidates
from hwctl.core.tables.sheets import FAILED_FORMULA_PATTERN, RawRow, get_cell, open_sheets
from hwctl.core.tables.summary_rows import MAX_FOOTER_ROWS, SummaryFilter

MAX_ROWS = 1_000_000


class TableRow[T](NamedTuple):
    """One table row as a validated struct, with its location in the input for error messages."""

    location: str
    """The location for error messages, such as `nodes.csv row 7`."""
    value: T


class TableBody(NamedTuple):
    """The data rows of a file, as text."""

    rows: list[RawRow]
    decimal_mark: str | None
    """The decimal mark of the numeric columns, or None if it is unknown."""


class TableSchema[T: msgspec.Struct]:
    """A validator and converter for tables whose columns are the fields of `row_type`, with aliases in `headings`."""

    def __init__(self, row_type: type[T], headings: HeadingsByField) -> None:
        type_info = inspect.type_info(row_type)
        assert isinstance(type_info, inspect.StructType)
        self._row_type = row_type
        self._headings = headings
        self.fields = {field.name: field for field in type_info.fields}
        self.text_fields = {name for name, field in self.fields.items() if _is_text_type(field.type)}
        self.non_additive_fields = {name for name, field_headings in headings.items() if not field_headings.is_additive}
        self.numeric_defaults = {
            name: field.default for name, field in self.fields.items() if isinstance(field.default, int | float)
        }

    def match_columns(self, cells: list[str]) -> dict[str, int]:
        """Return the column index of each field that the row `cells` names."""
        return match_columns(cells, self.fields, self._headings)

    def validate_header(self, header: TableHeader) -> None:
        """Raise InputError if a column of `header` is missing, duplicated or misnamed."""
        validate_header(header, self.fields, self._headings)

    def convert_row(self, location: str, cells: dict[str, str], decimal_mark: str | None) -> TableRow[T]:
        """Convert `cells`, keyed by field name, to a typed row, or raise InputError about `location`."""
        field_values: dict[str, Any] = {}
        for field_name, cell in cells.items():
            if not cell:
                continue
            if field_name not in self.text_fields:
                field_values[field_name] = _parse_numeric_cell(location, field_name, cell, decimal_mark)
            elif FAILED_FORMULA_PATTERN.fullmatch(cell):
                raise self._build_cell_error(location, field_name, cell)
            else:
                field_values[field_name] = str(cell)
        try:
            return TableRow(location, msgspec.convert(field_values, self._row_type))
        except msgspec.ValidationError as error:
            field_name = re.findall(r"`(?:\$\.)?(\w+)`$", str(error))[0]
            raise self._build_cell_error(location, field_name, cells.get(field_name, "")) from None

    def _build_cell_error(self, location: str, field_name: str, cell: str) -> InputError:
        cell_description = (
            json.dumps(cell[:60], ensure_ascii=False) if cell else "missing"
        )  # JSON escapes control characters
        return InputError(
            f"{location}: {field_name} is {cell_description}; "
            f"expected {describe_expected_type(self.fields[field_name].type)}"
        )


def locate_table(source: Any, rig_path: Path, key: str) -> str:
    """Return the location of a table for error messages: the file that `source` names, or else `key` in the rig."""
    return str(rig_path.parent / source) if isinstance(source, str) else f"{rig_path}: {key}"


def read_rows[T: msgspec.Struct](
    source: Any,
    row_type: type[T],
    rig_path: Path,
    key: str,
    headings: HeadingsByField | None = None,
    max_rows: int = MAX_ROWS,
    *,
    is_referenced_id: Callable[[str], bool] | None = None,
) -> list[TableRow[T]]:
    """Read a table that a rig gives either as a file name or as an inline list.

    Args:
        source: The value in the rig: the name of a CSV or .xlsx file, or a list of dictionaries or `row_type` structs.
        row_type: The struct type of one row.
        rig_path: The rig's path, which a file name is relative to.
        key: The dotted key of `source`, for error messages.
        headings: The alternative headings of the fields in a file.
        max_rows: The maximum number of rows.
        is_referenced_id: A function that returns whether another table refers to an id. A row with such an id is read
            as data and not as a summary, unless the id is a reserved summary label.

    Returns:
        The validated rows.

    Raises:
        InputError: If `source` has another type, or the table is unreadable, invalid or too long.
    """
    if isinstance(source, str):
        return read_table(rig_path.parent / source, row_type, headings or {}, max_rows, is_referenced_id)
    if not isinstance(source, list | tuple):
        raise InputError(f"{rig_path}: {key} must be the name of a CSV or .xlsx file, or a list of tables")
    if len(source) > max_rows:
        raise InputError(f"{rig_path}: {key} has more than the limit of {max_rows:,} rows")
    rows = []
    for row_index, inline_row in enumerate(source):
        if isinstance(inline_row, row_type):  # a struct that was constructed in Python has not been validated yet
            inline_row = {name: getattr(inline_row, name) for name in row_type.__struct_fields__}
        row_key = f"{key}[{row_index}]"
        rows.append(TableRow(f"{rig_path}: {row_key}", convert(inline_row, row_type, rig_path, row_key)))
    return rows


def read_table[T: msgspec.Struct](
    path: Path,
    row_type: type[T],
    headings: HeadingsByField,
    max_rows: int = MAX_ROWS,
    is_referenced_id: Callable[[str], bool] | None = None,
) -> list[TableRow[T]]:
    """Read the rows below the header of a CSV or .xlsx file.

    Args:
        path: The file. The path of a workbook may end in `:SHEET`.
        row_type: The struct type of one row. Columns that are unrelated to its fields are ignored.
        headings: The alternative headings of the fields.
        max_rows: The maximum number of rows, excluding empty rows and the footer.
        is_referenced_id: A function that returns whether another table refers to an id. A row with such an id is read
            as data and not as a summary, unless the id is a reserved summary label.

    Returns:
        The validated rows.

    Raises:
        InputError: If the file is unreadable or has too many rows, or its header or a row is invalid.
    """
    schema = TableSchema(row_type, headings)
    with open_sheets(path) as sheets:
        header = find_header(path, sheets, schema.match_columns, schema.fields)
        schema.validate_header(header)
        body = read_body(path, header, schema, max_rows, is_referenced_id)
    return [
        schema.convert_row(header.locate_row(row_number), header.select_cells(cells), body.decimal_mark)
        for row_number, cells in body.rows
    ]


def read_body(
    path: Path,
    header: TableHeader,
    schema: TableSchema[Any],
    max_rows: int,
    is_referenced_id: Callable[[str], bool] | None = None,
) -> TableBody:
    """Read the non-empty rows between a table's header and its footer.

    Args:
        path: The table's file, for error messages.
        header: The header row, on a sheet that is still open.
        schema: The table's fields. A column that `header` matches holds numbers, unless it is one of the text fields.
        max_rows: The maximum number of data rows.
        is_referenced_id: A function that returns whether another table refers to an id. A row with such an id is read
            as data and not as a summary, unless the id is a reserved summary label.

    Returns:
        The rows and their decimal mark.

    Raises:
        InputError: If there are over `max_rows` data rows, a CSV row is malformed or has more cells than the header, or
            a row outside the footer looks like a summary or a note.
    """
    remaining_rows = islice(header.sheet.iter_rows(), header.row_number, None)
    non_empty_rows = ((row_number, cells) for row_number, cells in remaining_rows if any(cells))
    rows = list(islice(non_empty_rows, max_rows + MAX_FOOTER_ROWS))
    limit_error = InputError(f"{path} has more than the limit of {max_rows:,} rows")
    if next(non_empty_rows, None) is not None:
        raise limit_error
    separator = header.sheet.separator
    column_indices = header.column_indices
    text_column_indices = [
        column_index for field_name, column_index in column_indices.items() if field_name in schema.text_fields
    ]
    numeric_column_indices = [
        column_index for field_name, column_index in column_indices.items() if field_name not in schema.text_fields
    ]
    additive_column_indices = set(numeric_column_indices) - {
        column_indices[field_name] for field_name in schema.non_additive_fields & column_indices.keys()
    }
    column_defaults = {
        column_indices[field_name]: default
        for field_name, default in schema.numeric_defaults.items()
        if field_name in column_indices
    }
    numeric_cells = (get_cell(cells, column_index) for _, cells in rows for column_index in numeric_column_indices)
    decimal_mark = detect_decimal_mark(numeric_cells, separator)
    rows = SummaryFilter(
        header,
        text_column_indices,
        numeric_column_indices,
        additive_column_indices,
        decimal_mark,
        column_defaults,
        is_referenced_id,
    ).select_data_rows(rows)
    if len(rows) > max_rows:
        raise limit_error
    for row_number, cells in rows:
        if separator and any(cells[len(header.cells) :]):
            raise InputError(
                f"{header.locate_row(row_number)} has more cells than the header; "
                f'put quotes around a cell with "{separator}"'
            )
    return TableBody(rows, decimal_mark)


def _is_text_type(type_info: inspect.Type) -> bool:
    return isinstance(type_info.type if isinstance(type_info, inspect.Metadata) else type_info, inspect.StrType)


def _parse_numeric_cell(location: str, field_name: str, cell: str, decimal_mark: str | None) -> float | str:
    """Return the number in `cell`, or `cell` itself if it is not a number. Raise InputError if it is ambiguous."""
    candidate_values = parse_number_candidates(cell, decimal_mark)
    if not candidate_values:
        return str(cell)
    number = candidate_values[0]
    if len(candidate_values) > 1:
        raise InputError(f'{location}: {field_name} is "{cell}", which is ambiguous; write {number:.0f} or {cell}0')
    return int(number) if number.is_integer() and abs(number) < 1e15 else number
