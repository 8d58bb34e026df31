"""The reader of demand traces, with one row per sample (long format) or one column per node (wide format)."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hwctl.core.errors import InputError, format_suggestion
from hwctl.core.tables.header_detection import Headings, TableHeader, find_header, is_related_column, normalise_heading
from hwctl.core.tables.numbers import has_numeric_prefix, parse_number_candidates
from hwctl.core.tables.reader import MAX_ROWS, TableBody, TableRow, TableSchema, locate_table, read_body, read_rows
from hwctl.core.tables.sheets import NumericCell, get_cell, open_sheets
from hwctl.core.tables.summary_rows import is_summary_label
from hwctl.core.tables.timestamps import MIN_UNIX_TIME_S, parse_timestamps
from hwctl.domains.edge.demand import TracePoint
from hwctl.domains.tasks.node_ids import NodeIds, normalise_id
from hwctl.domains.tasks.scenario import ARRIVAL_RATE_HEADINGS

_SCHEMA = TableSchema(
    TracePoint,
    {
        "time_s": Headings(("timestamp", "datetime", "time", "time_utc", "timestamp_utc", "ts", "date")),
        "node": Headings(("id", "node_id", "site_id", "site", "host", "hostname", "instance")),
        "arrival_rate": Headings(("rate", "rps", "value")),
    },
)
_RATE_HEADING_PATTERN = f"{ARRIVAL_RATE_HEADINGS.related_pattern}|.*(rate|[rq]p[sm]|per(s|sec|second|min|minute))"
"""A regular expression for the normalised headings that denote a rate."""
_MISSING_SAMPLES = ("", "null", "nan")
"""The lowercase cells that monitoring systems write for a gap in a wide trace."""


def read_trace(source: Any, node_ids: NodeIds, rig_path: Path) -> list[TracePoint]:
    """Read a rig's `workload.trace`.

    Args:
        source: The name of a CSV or .xlsx file, or a list of rows.
        node_ids: The ids of the rig's nodes.
        rig_path: The rig's path, which a file name is relative to.

    Returns:
        The distinct samples, sorted by time and node. Timestamps are converted to seconds since the earliest one.

    Raises:
        InputError: If the table is unreadable, invalid or empty, names an unknown node, or has conflicting samples.
    """
    if isinstance(source, str):
        rows = _read_trace_file(rig_path.parent / source, node_ids)
    else:
        rows = read_rows(source, TracePoint, rig_path, "workload.trace")
    rows_by_time_and_node: dict[tuple[float, str], TableRow[TracePoint]] = {}
    for row in rows:
        location, trace_point = row
        node_id = node_ids.resolve(location, trace_point.node)
        first_row = rows_by_time_and_node.setdefault((trace_point.time_s, node_id), row)
        if first_row.value.arrival_rate != trace_point.arrival_rate:
            raise InputError(
                f'{location}: node "{node_id}" has another arrival_rate for the same time_s at {first_row.location}'
            )
    if not rows_by_time_and_node:
        raise InputError(f"{locate_table(source, rig_path, 'workload.trace')} has no rows")
    return [
        TracePoint(time_s, node_id, rows_by_time_and_node[time_s, node_id].value.arrival_rate)
        for time_s, node_id in sorted(rows_by_time_and_node)
    ]


def _read_trace_file(path: Path, node_ids: NodeIds) -> list[TableRow[TracePoint]]:
    with open_sheets(path) as sheets:
        header = find_header(path, sheets, partial(_match_columns, node_ids), _SCHEMA.fields)
        is_wide = "time_s" in header.column_indices and not header.column_indices.keys() & {"node", "arrival_rate"}
        if not is_wide:
            _SCHEMA.validate_header(header)
            _check_value_column(header)
        body = read_body(path, header, _SCHEMA, MAX_ROWS)
    time_cells = _read_times(header, body)
    if is_wide:
        samples = _iter_wide_samples(header, body, time_cells, node_ids)
    else:
        samples = (
            (header.locate_row(row_number), header.select_cells(cells) | {"time_s": time_cell})
            for (row_number, cells), time_cell in zip(body.rows, time_cells, strict=True)
        )
    rows: list[TableRow[TracePoint]] = []
    for location, cells in samples:
        if len(rows) == MAX_ROWS:
            raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} samples")
        rows.append(_SCHEMA.convert_row(location, cells, body.decimal_mark))
    return rows


def _match_columns(node_ids: NodeIds, cells: list[str]) -> dict[str, int]:
    """Match the candidate header row `cells` to the columns of a trace in long or wide format.

    The long format has the columns `time_s`, `node` and `arrival_rate`. The wide format has a time column, and one
    column per node with the node's id as its heading. A row that matches both formats is read as the long format.

    Returns:
        The index of each matched column. For the wide format, the keys are "time_s" and "node INDEX", where INDEX is
        the column index. For any other row, the keys are the names of the matched `TracePoint` fields.
    """
    column_indices = _SCHEMA.match_columns(cells)
    if "time_s" not in column_indices or len(column_indices) == len(_SCHEMA.fields):
        return column_indices
    node_column_indices = {f"node {index}": index for index, cell in enumerate(cells) if cell in node_ids}
    return {"time_s": column_indices["time_s"]} | node_column_indices if node_column_indices else column_indices


def _check_value_column(header: TableHeader) -> None:
    """Raise InputError if `arrival_rate` matched the generic heading "value", and another column holds a rate."""
    value_heading = header.cells[header.column_indices["arrival_rate"]]
    if normalise_heading(value_heading) != "value":
        return
    for column_index, heading in enumerate(header.cells):
        if "%" not in heading and is_related_column(header, column_index, _RATE_HEADING_PATTERN):
            raise InputError(
                f'{header.locate_row(header.row_number)}: either "{value_heading}" or "{heading}" can be the rate; '
                'rename the column that holds tasks per second to "arrival_rate"'
            )


def _find_date_column(header: TableHeader) -> int | None:
    """Return the index of the column headed "date" if there is one and the time column is headed "time", or None."""
    headings = [normalise_heading(cell) for cell in header.cells]
    if "date" in headings and headings[header.column_indices["time_s"]] == "time":
        return headings.index("date")
    return None


def _read_times(header: TableHeader, body: TableBody) -> list[str]:
    """Return the time cell of each row of `body`, as text that holds seconds since the start of the run.

    A column headed `time_s` is returned unchanged if its first cell is empty or a number up to `MIN_UNIX_TIME_S`.
    Otherwise, the cells are parsed as timestamps, together with any date column, and counted from the earliest one.
    """
    time_column_index = header.column_indices["time_s"]
    time_cells = [get_cell(cells, time_column_index) for _, cells in body.rows]
    if not time_cells:
        return []
    if normalise_heading(header.cells[time_column_index]) == normalise_heading("time_s"):
        first_time_candidates = parse_number_candidates(time_cells[0], body.decimal_mark)
        if not time_cells[0] or (first_time_candidates and first_time_candidates[0] <= MIN_UNIX_TIME_S):
            return time_cells
    if (date_column_index := _find_date_column(header)) is not None:
        # A workbook stores a date as midnight of that day.
        date_cells = (get_cell(cells, date_column_index).removesuffix(" 00:00:00") for _, cells in body.rows)
        time_cells = [
            f"{date_cell} {time_cell}" if ":" in time_cell[:3] else time_cell
            for date_cell, time_cell in zip(date_cells, time_cells, strict=True)
        ]
    locations_by_cell: dict[str, str] = {}
    for (row_number, _), time_cell in zip(body.rows, time_cells, strict=True):
        locations_by_cell.setdefault(time_cell, header.locate_row(row_number))
    elapsed_times_s = parse_timestamps(locations_by_cell)
    return [NumericCell(elapsed_times_s[time_cell]) for time_cell in time_cells]


def _iter_wide_samples(
    header: TableHeader, body: TableBody, time_cells: list[str], node_ids: NodeIds
) -> Iterator[tuple[str, dict[str, str]]]:
    """Convert `body`, a trace with one column per node, to one sample per time and node. Gaps are skipped.

    Yields:
        The sample's location for error messages, and its `time_s`, `node` and `arrival_rate` cells by field name.
    """
    node_ids_by_column = _match_node_columns(header, body, node_ids)
    for (row_number, cells), time_cell in zip(body.rows, time_cells, strict=True):
        for column_index, node_id in node_ids_by_column.items():
            rate_cell = get_cell(cells, column_index)
            if rate_cell.lower() not in _MISSING_SAMPLES:
                location = f'{header.locate_row(row_number)}, column "{node_id}"'
                yield location, {"time_s": time_cell, "node": node_id, "arrival_rate": rate_cell}


def _match_node_columns(header: TableHeader, body: TableBody, node_ids: NodeIds) -> dict[int, str]:
    """Match the headings of a trace that has one column per node to `node_ids`.

    The time and date columns, and columns without a heading, are skipped. A heading that is not an id is skipped if
    its column has no numbers. Otherwise, it is matched without regard to case, and an unmatched "Total" is skipped.

    Returns:
        The node ids, by column index.

    Raises:
        InputError: If the case-insensitive match finds no node, or several.
    """
    location = header.locate_row(header.row_number)
    time_column_indices = (header.column_indices["time_s"], _find_date_column(header))
    node_ids_by_column = {}
    for column_index, heading in enumerate(header.cells):
        if column_index in time_column_indices or not heading:
            continue
        if heading in node_ids:
            node_ids_by_column[column_index] = node_ids.resolve(location, heading)
        elif any(has_numeric_prefix(get_cell(row, column_index)) for _, row in body.rows):
            folded_heading = normalise_id(heading).casefold()
            matching_node_ids = [node_id for node_id in node_ids if normalise_id(node_id).casefold() == folded_heading]
            if not matching_node_ids and is_summary_label(heading):
                continue
            if len(matching_node_ids) != 1:
                raise InputError(
                    f'{location}: the column "{heading}" names no node; {format_suggestion(heading, node_ids)}'
                )
            node_ids_by_column[column_index] = matching_node_ids[0]
    return node_ids_by_column
