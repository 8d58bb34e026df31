"""Detection of the totals, averages and notes that a spreadsheet has in addition to its data rows."""

import math
import re
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from hwctl.core.errors import InputError
from hwctl.core.tables.header_detection import TableHeader
from hwctl.core.tables.numbers import parse_number_candidates
from hwctl.core.tables.sheets import UNCALCULATED_FORMULA, RawRow, get_cell

MAX_FOOTER_ROWS = 30
_ROUNDING_TOLERANCE = 0.01
"""The relative error of a summary whose terms were rounded for display."""
_Aggregate = Callable[[Sequence[float]], float]


def _compute_mean(terms: Sequence[float]) -> float:
    return sum(terms) / len(terms)  # statistics.fmean raises on overflow


_RESERVED_LABELS: dict[_Aggregate, str] = {
    sum: "(grand |sub-?)?totals?|sum",
    _compute_mean: "average|avg|mean",
    statistics.median: "median",
}
"""The patterns of the labels that are never ids, by the aggregate that they denote."""
_TRANSLATED_LABELS: dict[_Aggregate, str] = {
    sum: (
        "summe|gesamt(summe|ergebnis)?|insgesamt|somme|total g[eé]n[eé]ral|totale|totaal|"
        "suma|soma|summa|totalt|razem|celkem|toplam|yhteensä|итого?|всего|合计|总计|合計|總計|総計|합계"
    ),
    _compute_mean: "mittelwert|durchschnitt|moyenne|promedio|gemiddelde|среднее|平均值?|평균",
}
"""The patterns of the labels that can also be ids, such as "SoMa", by the aggregate that they denote."""
_LABEL_SUFFIX = r"( ?\(.*\))? ?:?"
_QUALIFIED_TOTAL_LABEL_PATTERN = re.compile(
    r".+ totals?( ?\(.*\))?:?|totals? .+|all (sites|nodes|devices):?", re.IGNORECASE
)
"""A label such as "North Total", which can be a subtotal or an ordinary name."""
_SUMMARY_LABEL_PATTERN = re.compile(
    f"({'|'.join([*_RESERVED_LABELS.values(), *_TRANSLATED_LABELS.values()])}){_LABEL_SUFFIX}",
    re.IGNORECASE,
)
_NOTE_PREFIX_PATTERN = re.compile(r"(notes?|sources?) ?:|[*#] |```", re.IGNORECASE)


def is_summary_label(text: str) -> bool:
    """Return whether `text` is a label such as "Total" or "Average", or a translation of one."""
    return _SUMMARY_LABEL_PATTERN.fullmatch(text) is not None


def _find_aggregate(label: str, patterns: Mapping[_Aggregate, str]) -> _Aggregate | None:
    """Return the aggregate whose pattern in `patterns` matches `label`, or None."""
    if is_summary_label(label):
        for aggregate, pattern in patterns.items():
            if re.fullmatch(f"({pattern}){_LABEL_SUFFIX}", label, re.IGNORECASE):
                return aggregate
    return None


@dataclass(frozen=True)
class SummaryFilter:
    """Separates a table's data rows from its summaries and notes, by their labels and their values."""

    header: TableHeader
    text_column_indices: Collection[int]
    """The indices of the columns that are read as text."""
    numeric_column_indices: Collection[int]
    """The indices of the columns that are read as numbers."""
    additive_column_indices: Collection[int]
    """The indices of the numeric columns whose sum is meaningful, which excludes coordinates."""
    decimal_mark: str | None
    column_defaults: Mapping[int, float]
    """The value of an empty cell, by column index. A summary may include or omit these values."""
    is_referenced_id: Callable[[str], bool] | None
    """A predicate for the ids that another table refers to. Their rows are data, unless the label is reserved."""

    @property
    def _defines_ids(self) -> bool:
        """Whether the table has an `id` column, as a table of nodes does and a table of links does not."""
        return "id" in self.header.column_indices

    def select_data_rows(self, rows: list[RawRow]) -> list[RawRow]:
        """Return `rows` without the trailing summaries and notes. Raise InputError if another row looks like one."""
        footer_start_index = len(rows)
        while footer_start_index > max(1, len(rows) - MAX_FOOTER_ROWS) and self._has_footer_label(
            rows[footer_start_index - 1][1]
        ):
            footer_start_index -= 1
        data_rows = rows[:footer_start_index]
        for row_index in range(footer_start_index, len(rows)):
            _, cells = rows[row_index]
            if not self._is_note(cells) and not self._is_verified_summary(cells, data_rows):
                data_rows = rows[: row_index + 1]  # the footer starts after the last data row
        self._check_labels(data_rows)
        if self._defines_ids and len(data_rows) > 2:
            self._check_last_row(data_rows)
        return data_rows

    def _get_label(self, cells: list[str]) -> str:
        """Return the first non-empty cell in the text columns, or else the first non-empty one in `cells`."""
        for column_index in self.text_column_indices:
            if label := get_cell(cells, column_index):
                return label
        return next(filter(None, cells))

    def _has_footer_label(self, cells: list[str]) -> bool:
        is_reserved = _find_aggregate(self._get_label(cells), _RESERVED_LABELS) is not None
        return is_reserved or self._has_ambiguous_label(cells) or self._is_note(cells)

    def _has_ambiguous_label(self, cells: list[str]) -> bool:
        """Return whether the label of the row `cells` can be an id or a summary's, as "North Total" and "Suma" can.

        In a table without an `id` column, a complete row is data, in which the label refers to a node.
        """
        label = self._get_label(cells)
        if not (_QUALIFIED_TOTAL_LABEL_PATTERN.fullmatch(label) or is_summary_label(label)):
            return False
        if self._defines_ids:
            return not self._is_referenced(label)
        return not (self.text_column_indices and all(self.header.select_cells(cells).values()))

    def _is_referenced(self, label: str) -> bool:
        return self.is_referenced_id is not None and self.is_referenced_id(label)

    def _is_note(self, cells: list[str]) -> bool:
        return _has_single_value(cells) and bool(_NOTE_PREFIX_PATTERN.match(self._get_label(cells)))

    def _parse_cell(self, cells: list[str], column_index: int) -> tuple[float, ...]:
        return parse_number_candidates(get_cell(cells, column_index), self.decimal_mark)

    def _parse_column(self, rows: list[RawRow], column_index: int) -> list[float]:
        return [value for _, cells in rows for value in self._parse_cell(cells, column_index)[:1]]

    def _select_number_columns(self, cells: list[str], column_indices: Collection[int]) -> list[int]:
        """Return those of `column_indices` at which the row `cells` has a number other than zero."""
        return [column_index for column_index in column_indices if any(self._parse_cell(cells, column_index))]

    def _has_value(self, cells: list[str], column_index: int, expected_value: float) -> bool:
        cell = get_cell(cells, column_index)
        return _is_rounded_value(cell, self._parse_cell(cells, column_index), expected_value)

    def _fill_column(self, rows: list[RawRow], column_index: int) -> list[float]:
        """Return one value for each of `rows`, with the column's default for a cell that has no number."""
        default_values = (self.column_defaults.get(column_index, 0),)
        return [(self._parse_cell(cells, column_index) or default_values)[0] for _, cells in rows]

    def _has_aggregate(self, cells: list[str], rows: list[RawRow], column_index: int, aggregate: _Aggregate) -> bool:
        """Return whether `cells` has `aggregate` of a column of `rows`, with or without the column's defaults."""
        column_values = self._parse_column(rows, column_index)
        return bool(column_values) and any(
            self._has_value(cells, column_index, aggregate(terms))
            for terms in (column_values, self._fill_column(rows, column_index))
        )

    def _has_mean_or_weighted_sum(self, cells: list[str], rows: list[RawRow], column_index: int) -> bool:
        """Return whether `cells` has the mean of a column of `rows`, or its sum or mean weighted by another column."""
        column_values = self._fill_column(rows, column_index)
        expected_values = []
        for weight_column_index in set(self.additive_column_indices) - {column_index}:
            weights = self._fill_column(rows, weight_column_index)
            if weight_sum := sum(weights):
                weighted_sum = sum(value * weight for value, weight in zip(column_values, weights, strict=True))
                expected_values += [weighted_sum, weighted_sum / weight_sum]
        return self._has_aggregate(cells, rows, column_index, _compute_mean) or any(
            self._has_value(cells, column_index, value) for value in expected_values
        )

    def _is_verified_summary(self, cells: list[str], data_rows: list[RawRow]) -> bool:
        """Return whether the numbers in the row `cells`, which has a footer label, show that it summarises `data_rows`.

        A translated label requires its aggregate in every additive column. A label such as "North Total" requires sums
        in at least half of them, and means or weighted sums in the others. Both require two or more `data_rows`,
        because the sum of one row is indistinguishable from a second, equal row.
        """
        label = self._get_label(cells)
        if aggregate := _find_aggregate(label, _RESERVED_LABELS):
            return self._is_verified_reserved_summary(cells, data_rows, aggregate)
        column_indices = self._select_number_columns(cells, self.additive_column_indices)
        if len(data_rows) < 2 or not column_indices or self._has_own_coordinates(cells, data_rows):
            return False
        if aggregate := _find_aggregate(label, _TRANSLATED_LABELS):
            has_enough_columns = len(column_indices) > 1 or not self._defines_ids
            return has_enough_columns and all(
                self._has_aggregate(cells, data_rows, column_index, aggregate) for column_index in column_indices
            )
        non_sum_indices = [index for index in column_indices if not self._has_aggregate(cells, data_rows, index, sum)]
        return 2 * len(non_sum_indices) <= len(column_indices) and all(
            self._has_mean_or_weighted_sum(cells, data_rows, column_index) for column_index in non_sum_indices
        )

    def _has_own_coordinates(self, cells: list[str], rows: list[RawRow]) -> bool:
        """Return whether `cells` has a non-additive number that is neither the mean nor the sum of `rows`."""
        return not all(
            any(self._has_aggregate(cells, rows, column_index, aggregate) for aggregate in (_compute_mean, sum))
            for column_index in self.numeric_column_indices
            if column_index not in self.additive_column_indices and self._parse_cell(cells, column_index)
        )

    def _is_verified_reserved_summary(self, cells: list[str], data_rows: list[RawRow], aggregate: _Aggregate) -> bool:
        """Return whether the row `cells`, whose reserved label denotes `aggregate`, summarises `data_rows`.

        It does if its numeric columns have no numbers. Otherwise, one cell must be `aggregate` of its column, or an
        uncalculated formula, and each other number in a numeric column must be some aggregate of that column.
        """
        column_indices = self._select_number_columns(cells, self.numeric_column_indices)
        if not column_indices:
            return True
        # A totals row often has an average or a count in the columns where a sum is meaningless.
        has_only_aggregates = all(
            any(self._has_aggregate(cells, data_rows, index, function) for function in (aggregate, sum, min, max, len))
            or self._has_mean_or_weighted_sum(cells, data_rows, index)
            for index in column_indices
        )
        return has_only_aggregates and (
            UNCALCULATED_FORMULA in cells
            or not self._select_number_columns(cells, self.additive_column_indices)
            or any(self._has_aggregate(cells, data_rows, index, aggregate) for index in range(len(cells)))
        )

    def _check_labels(self, rows: list[RawRow]) -> None:
        """Raise InputError if one of `rows` has a reserved label, may be a subtotal, or looks like a note."""
        column_sums = dict.fromkeys(self.additive_column_indices, 0.0)
        summed_row_count = 0
        for row_index, (row_number, cells) in enumerate(rows):
            label = self._get_label(cells)
            if _find_aggregate(label, _RESERVED_LABELS):
                error_description = "looks like a total, but is not a footer whose values summarise the rows above it"
            elif label.count(" ") > 1 and _has_single_value(cells) and not _has_single_value(self.header.cells):
                error_description = "looks like a note"
            elif row_index > 0 and self._has_ambiguous_label(cells):
                for column_index in column_sums:
                    column_sums[column_index] += sum(self._parse_column(rows[summed_row_count:row_index], column_index))
                summed_row_count = row_index
                if not self._is_possible_subtotal(cells, column_sums, row_index):
                    continue
                error_description = "looks like a total of the rows above it"
            else:
                continue
            raise InputError(
                f'{self.header.locate_row(row_number)}: "{label[:60]}" {error_description}; remove or rename it'
            )

    def _is_possible_subtotal(self, cells: list[str], column_sums: dict[int, float], summed_row_count: int) -> bool:
        """Return whether the row `cells` has enough of `column_sums`, the sums of `summed_row_count` rows above it.

        A translated label requires all the sums of at least two rows. A label such as "North Total" requires one sum.
        """
        sum_matches = [
            self._has_value(cells, column_index, column_sums[column_index])
            for column_index in self._select_number_columns(cells, column_sums)
        ]
        if is_summary_label(self._get_label(cells)):
            return summed_row_count > 1 and any(sum_matches) and all(sum_matches)
        return any(sum_matches)

    def _check_last_row(self, rows: list[RawRow]) -> None:
        """Raise InputError if the last of `rows`, in a table with an `id` column, may be an unverified total."""
        *other_rows, (row_number, cells) = rows
        label = self._get_label(cells)
        if _QUALIFIED_TOTAL_LABEL_PATTERN.fullmatch(label):
            is_possible_total = self._has_no_own_values(cells, other_rows) or self._has_partial_sums(cells, other_rows)
        else:
            is_possible_total = self._has_independent_sums(cells, other_rows) and _get_id_format(label) not in {
                _get_id_format(self._get_label(other_cells)) for _, other_cells in other_rows
            }
        if is_possible_total and not self._is_referenced(label):
            raise InputError(
                f'{self.header.locate_row(row_number)}: "{label[:60]}" looks like a total of the rows above it; '
                "remove it if it is a total, or make it the first row if it is data"
            )

    def _has_no_own_values(self, cells: list[str], rows: list[RawRow]) -> bool:
        """Return whether `rows` have numbers, while the row `cells` has none other than aggregated coordinates."""
        return (
            any(self._parse_column(rows, column_index) for column_index in self.numeric_column_indices)
            and not any(self._parse_cell(cells, column_index) for column_index in self.additive_column_indices)
            and not self._has_own_coordinates(cells, rows)
        )

    def _has_partial_sums(self, cells: list[str], rows: list[RawRow]) -> bool:
        """Return whether `cells` has the sums of two or more leading or trailing `rows`, in two or more columns."""
        column_indices = self._select_number_columns(cells, self.additive_column_indices)
        if len(column_indices) < 2:
            return False
        for ordered_rows in (rows, rows[::-1]):
            cumulative_columns = (accumulate(self._fill_column(ordered_rows, index)) for index in column_indices)
            for column_sums in list(zip(*cumulative_columns, strict=True))[1:]:
                if all(self._has_value(cells, *item) for item in zip(column_indices, column_sums, strict=True)):
                    return True
        return False

    def _has_independent_sums(self, cells: list[str], rows: list[RawRow]) -> bool:
        """Return whether `cells` has the exact sums of `rows`, in at least two columns that are not proportional."""
        sum_to_first_ratios = set()
        for column_index in self._select_number_columns(cells, self.additive_column_indices):
            column_values = self._parse_column(rows, column_index)
            if not any(math.isclose(value, sum(column_values)) for value in self._parse_cell(cells, column_index)):
                return False
            if len(column_values) > 1 and min(column_values) > 0:
                # Proportional columns, as in the rows (10, 1), (20, 2) and (30, 3), are a single coincidence.
                sum_to_first_ratios.add(round(sum(column_values) / column_values[0], 9))
        return len(sum_to_first_ratios) > 1


def _get_id_format(label: str) -> str:
    """Return `label` with each run of letters replaced by "a", or "A" if capitalised, and of digits by "0"."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "A" if label[0].isupper() else "a", label))


def _is_rounded_value(cell: str, candidate_values: tuple[float, ...], expected_value: float) -> bool:
    """Return whether one of `candidate_values`, the numbers that `cell` can denote, is close to `expected_value`.

    The tolerance is the relative `_ROUNDING_TOLERANCE`, or half a unit of the last digit of `cell` if that is larger. A
    candidate of zero must match exactly.
    """
    fraction_match = re.search(r"[.,](\d+)$", cell)
    max_rounding_error = 0.5 * 10.0 ** -(len(fraction_match[1]) if fraction_match else 0)
    return any(
        math.isclose(
            candidate, expected_value, rel_tol=_ROUNDING_TOLERANCE, abs_tol=max_rounding_error if candidate else 0
        )
        for candidate in candidate_values
    )


def _has_single_value(cells: list[str]) -> bool:
    return sum(map(bool, cells)) == 1
