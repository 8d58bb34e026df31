"""Access to the cells of CSV files and workbooks as text."""

import csv
import io
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hwctl.core.errors import FileError, InputError, check_known
from hwctl.core.support.files import check_file_size, read_bytes, split_path_selector

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_UNPACKED_BYTES = 256_000_000
_CSV_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""The encodings of Excel's "CSV UTF-8", "Unicode Text" and "CSV" formats."""
_CSV_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LENGTH = 1_000_000
"""The number of characters at the start of a CSV file that are searched for the header."""
_SENTINEL_LINE = "\0"
"""An appended line that an unclosed quote consumes. The csv module's strict mode would also reject harmless spaces."""
UNCALCULATED_FORMULA = "a formula that was never calculated"
FAILED_FORMULA_PATTERN = re.compile(rf"#N/A|#[A-Z/0]+[!?]|{UNCALCULATED_FORMULA}")
"""The text of a cell whose formula has no valid result."""
RawRow = tuple[int, list[str]]
"""A row number, counted from 1, and the text of the row's cells."""


class NumericCell(str):
    """The text of a numeric workbook cell. The type tells the parser that "." is never a thousands separator here."""

    __slots__ = ()


class Sheet(NamedTuple):
    """A worksheet of a workbook, or a CSV file as parsed with one candidate separator."""

    location: str
    """The location for error messages, such as `nodes.csv` or `sites.xlsx:May`."""
    separator: str | None
    """The CSV separator, or None for a worksheet."""
    iter_leading_rows: Callable[[], Iterator[RawRow]]
    """A function that iterates over at least the rows that are searched for the header."""
    iter_rows: Callable[[], Iterator[RawRow]]
    """A function that iterates over all rows."""


def get_cell(cells: list[str], column: int) -> str:
    """Return the cell at the index `column`, or an empty string if the row `cells` is shorter."""
    return cells[column] if column < len(cells) else ""


@contextmanager
def open_sheets(path: Path) -> Iterator[list[Sheet]]:
    """Open a CSV file or a workbook for the duration of a `with` block.

    Args:
        path: The file. The path of a workbook may end in `:SHEET`, which selects one worksheet.

    Yields:
        For a workbook, the selected worksheet, or else all visible ones. For a CSV file, one sheet for each candidate
        separator.

    Raises:
        InputError: If the file is unreadable, too large, damaged or in an unsupported format, or lacks the worksheet.
    """
    file_path, sheet_title = split_path_selector(path)
    if file_path.suffix.lower() in WORKBOOK_SUFFIXES:
        with ExitStack() as exit_stack:
            yield _open_workbook(file_path, sheet_title, exit_stack)
    elif path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is in a format that hwctl does not read; save it as .xlsx or as CSV UTF-8")
    else:
        text = _read_csv_text(path)
        yield [
            Sheet(
                location=str(path),
                separator=separator,
                iter_leading_rows=partial(_iter_csv_rows, path, text[:_HEADER_SEARCH_LENGTH], separator),
                iter_rows=partial(_iter_checked_csv_rows, path, text, separator),
            )
            for separator in _CSV_SEPARATORS
        ]


def _read_csv_text(path: Path) -> str:
    from charset_normalizer import from_bytes

    # These arguments select the first encoding that the bytes are valid in. The default ranking by plausibility
    # decodes some valid UTF-8, such as a short table with an en dash, as Windows-1252.
    charset_match = from_bytes(
        read_bytes(path),
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_CSV_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if charset_match is None:
        raise FileError(path, "the file is not UTF-8, UTF-16 or Windows-1252 text; save it as CSV UTF-8")
    return str(charset_match)


def _iter_csv_rows(path: Path, text: str, separator: str) -> Iterator[RawRow]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for row_number, cells in enumerate(reader, 1):
            yield row_number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path} row {reader.line_num} is not CSV: {error}") from None


def _iter_checked_csv_rows(path: Path, text: str, separator: str) -> Iterator[RawRow]:
    """Yield the same rows as `_iter_csv_rows`, but raise InputError if `text` ends inside a quoted cell."""
    rows = _iter_csv_rows(path, f"{text}\n{_SENTINEL_LINE}", separator)
    previous_row = next(rows)
    for row in rows:
        yield previous_row
        previous_row = row
    last_row_number, last_cells = previous_row
    if last_cells != [_SENTINEL_LINE]:
        raise InputError(f"{path} row {last_row_number} opens a quote that is never closed")


def _open_workbook(path: Path, sheet_title: str, exit_stack: ExitStack) -> list[Sheet]:
    """Open the workbook at `path`, and return the sheet `sheet_title`, or all visible sheets if that is empty.

    The workbook stays open until `exit_stack` is closed.

    Returns:
        The sheets, whose rows are read on demand.

    Raises:
        InputError: If the file is too large or damaged, or has no such sheet.
    """
    import openpyxl

    check_file_size(path)
    # openpyxl warns about the styles and extensions that it ignores.
    exit_stack.enter_context(warnings.catch_warnings(action="ignore"))
    with _wrap_workbook_errors(path):
        workbook_stream = io.BytesIO(path.read_bytes())
        if sum(member.file_size for member in zipfile.ZipFile(workbook_stream).infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 10**6} MB")
        formula_workbook = exit_stack.enter_context(
            closing(openpyxl.load_workbook(workbook_stream, read_only=True, data_only=False))
        )
        value_workbook = exit_stack.enter_context(
            closing(openpyxl.load_workbook(workbook_stream, read_only=True, data_only=True))
        )
    if sheet_title:
        check_known(path, "sheet", sheet_title, [sheet.title for sheet in formula_workbook.worksheets])
        sheet_titles = [sheet_title]
    else:
        sheet_titles = [sheet.title for sheet in formula_workbook.worksheets if sheet.sheet_state == "visible"]
    row_readers_by_title = {
        title: partial(_iter_worksheet_rows, path, formula_workbook[title], value_workbook[title])
        for title in sheet_titles
    }
    return [Sheet(f"{path}:{title}", None, iter_rows, iter_rows) for title, iter_rows in row_readers_by_title.items()]


def _iter_worksheet_rows(path: Path, formula_sheet: Any, value_sheet: Any) -> Iterator[RawRow]:
    """Yield a worksheet's rows as text, with each formula replaced by its cached result.

    `formula_sheet` and `value_sheet` are the same worksheet, opened without and with openpyxl's `data_only`. The text
    of a vertically merged cell is repeated in each non-empty row that the cell spans.
    """
    # Some programs write incorrect dimensions.
    formula_sheet.reset_dimensions()
    value_sheet.reset_dimensions()
    value_rows = None  # reading these parses the sheet a second time, so it starts only at the first formula
    with _wrap_workbook_errors(path):
        merges_by_first_row = _find_vertical_merges(formula_sheet)
        active_merges: dict[int, tuple[int, str]] = {}  # the last row and the text of each merged cell, by column
        for row_number, formula_row in enumerate(formula_sheet.iter_rows(), 1):
            if value_rows is None and any(cell.data_type == "f" for cell in formula_row):
                value_rows = value_sheet.iter_rows(min_row=row_number)
            value_row = formula_row if value_rows is None else next(value_rows)
            cells = [_get_cell_text(cell, value_cell) for cell, value_cell in zip(formula_row, value_row, strict=True)]
            active_merges = {
                column_index: (last_row_number, text)
                for column_index, (last_row_number, text) in active_merges.items()
                if last_row_number >= row_number
            }
            for column_index, last_row_number in merges_by_first_row.get(row_number, ()):
                if column_index < len(cells):
                    active_merges[column_index] = (last_row_number, cells[column_index])
            if any(cells):
                for column_index, (_, text) in active_merges.items():
                    cells += [""] * (column_index + 1 - len(cells))
                    cells[column_index] = text
            yield row_number, cells


def _find_vertical_merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return a sheet's merged cell ranges, as a map from first row number to (column index, last row number) pairs."""
    from openpyxl.utils import column_index_from_string

    merges_by_first_row: dict[int, list[tuple[int, int]]] = {}
    # openpyxl reports merged ranges only for a sheet that is fully loaded in memory, so this searches the XML.
    with sheet._get_source() as xml_file:
        merged_ranges = re.findall(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"', xml_file.read())
    for column_letters, first_row_number, last_row_number in merged_ranges:
        column_index = column_index_from_string(column_letters.decode()) - 1
        merges_by_first_row.setdefault(int(first_row_number), []).append((column_index, int(last_row_number)))
    return merges_by_first_row


def _get_cell_text(formula_cell: Any, value_cell: Any) -> str:
    if value_cell.value is None:
        is_uncalculated = formula_cell.data_type == "f" and value_cell.data_type == "n"
        return UNCALCULATED_FORMULA if is_uncalculated else ""
    if type(value_cell.value) in (int, float):
        return NumericCell(repr(value_cell.value).removesuffix(".0"))
    return str(value_cell.value).strip()


@contextmanager
def _wrap_workbook_errors(path: Path) -> Iterator[None]:
    """Re-raise the block's exceptions as an InputError about the workbook at `path`. An InputError is unchanged."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # openpyxl propagates arbitrary exceptions from its parsers
        raise InputError(f"{path} is damaged, or not an Excel workbook: {error}") from None
