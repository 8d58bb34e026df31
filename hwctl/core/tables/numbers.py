"""Parsing of numbers with a decimal point or comma and with thousands separators."""

import re
from collections.abc import Iterable

from hwctl.core.tables.sheets import NumericCell

_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
"""A number such as 1,200, whose mark could be a decimal mark or a thousands separator."""
_GROUPED_NUMBER_PATTERN = re.compile(
    r"(?P<integer>[+-]?[1-9]\d{0,2}(?P<separator>[.,'\N{RIGHT SINGLE QUOTATION MARK}\s])\d{3}((?P=separator)\d{3})*)"
    r"((?!(?P=separator))[.,](?P<fraction>\d+))?"
)
"""A number with thousands separators, and optionally a decimal mark that differs from them."""
_NUMERIC_PREFIX_PATTERN = re.compile(r"[+\-\N{MINUS SIGN}]?[.,]?\d")


def has_numeric_prefix(cell: str) -> bool:
    """Return whether `cell` starts with a number, as `2.4` and `2.4 GHz` do."""
    return _NUMERIC_PREFIX_PATTERN.match(cell) is not None


def detect_decimal_mark(cells: Iterable[str], separator: str | None) -> str | None:
    """Infer a table's decimal mark from its unambiguous numbers, such as 0,25.

    Args:
        cells: The cells of the numeric columns. Cells that a workbook stores as numbers are ignored.
        separator: The CSV separator, or None for a worksheet.

    Returns:
        The mark that those numbers use, or None if they use both marks. If they use neither, the result is "." for a
        `separator` of "," or "|", and otherwise None.
    """
    text_cells = (cell for cell in cells if not isinstance(cell, NumericCell))
    unambiguous_cells = (
        cell for cell in text_cells if _NUMBER_PATTERN.fullmatch(cell) and not _AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell)
    )
    decimal_marks = {mark for cell in unambiguous_cells for mark in ".," if mark in cell}
    if not decimal_marks and separator in (",", "|"):
        return "."
    return decimal_marks.pop() if len(decimal_marks) == 1 else None


def parse_number_candidates(cell: str, decimal_mark: str | None) -> tuple[float, ...]:
    """Return the values that a cell can denote.

    Args:
        cell: The text of the cell.
        decimal_mark: The table's decimal mark, or None if it is unknown.

    Returns:
        No value if `cell` is not a number, two if it is ambiguous (the integer first), and otherwise one.
    """
    text = cell.replace("\N{MINUS SIGN}", "-")
    if _NUMBER_PATTERN.fullmatch(text):
        value = float(text.replace(",", "."))
        if not isinstance(cell, NumericCell) and _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text) and text[-4] != decimal_mark:
            return float(text[:-4] + text[-3:]), value
        return (value,)
    if grouped_match := _GROUPED_NUMBER_PATTERN.fullmatch(text):
        return (
            float(
                f"{grouped_match['integer'].replace(grouped_match['separator'], '')}.{grouped_match['fraction'] or 0}"
            ),
        )
    return ()
