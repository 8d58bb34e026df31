"""Tables of formatted cells, which both the terminal and the HTML report display."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from hwctl.core import registry
from hwctl.core.support.formatting import format_label, format_metric

if TYPE_CHECKING:
    from hwctl.core.results.comparisons import Comparison, SweepPoint
    from hwctl.core.results.confidence_intervals import ConfidenceInterval

type IntervalsByAgent = Mapping[str, Mapping[str, ConfidenceInterval]]
"""Confidence intervals by agent name and then by metric name."""

_MAX_EXPANDED_ROWS = 40


class Table(NamedTuple):
    """A table of formatted cells."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1
    """The number of leading columns that are left-aligned. The others contain right-aligned numbers."""
    collapsed: bool = False
    """Whether the HTML report initially shows only the title."""


def build_comparison_tables(
    comparison: Comparison,
    labelled_points: Sequence[tuple[str, SweepPoint]],
    means_title: str,
    format_agent_name: Callable[[str], str] = str,
) -> list[Table]:
    """Tabulate the headline metrics of a comparison.

    Args:
        comparison: The comparison, whose domain determines the metric columns.
        labelled_points: One `(label, point)` pair per sweep point to include. The label identifies that point's rows,
            and may be empty.
        means_title: The title of the table of means.
        format_agent_name: A function that takes an agent's name and returns the text to display for it.

    Returns:
        One or two tables. The first shows each agent's means. The second shows each other agent's difference from the
        first agent, and is included only if the comparison has several agents and several seeds.
    """
    metric_names = registry.load_domain(comparison.domain).headline
    labelled_means = [(label, point.agents) for label, point in labelled_points]
    tables = [build_interval_table(means_title, labelled_means, metric_names, format_agent_name)]
    _, first_point = labelled_points[0]
    if first_point.differences and len(comparison.seeds) > 1:
        labelled_differences = [(label, point.differences) for label, point in labelled_points]
        title = f"Difference from {format_agent_name(next(iter(first_point.agents)))}, paired by seed"
        tables.append(build_interval_table(title, labelled_differences, metric_names, format_agent_name, signed=True))
    return tables


def build_interval_table(
    title: str,
    points: Iterable[tuple[str, IntervalsByAgent]],
    metrics: Sequence[str],
    format_agent_name: Callable[[str], str],
    signed: bool = False,
) -> Table:
    """Return a table of means and confidence intervals, with one column per metric name in `metrics`.

    Each element of `points` is a sweep point's label and its intervals by agent. The table has one row for each agent
    of each point. If `signed` is true, positive means have a plus sign.
    """
    rows = []
    for point_label, intervals_by_agent in points:
        label_prefix = f"{point_label}: " if point_label else ""
        for agent_name, intervals in intervals_by_agent.items():
            cells = [
                format_metric(metric_name, intervals[metric_name].mean, intervals[metric_name].ci95, signed)
                for metric_name in metrics
            ]
            rows.append([label_prefix + format_agent_name(agent_name), *cells])
    return Table(title, ("agent", *map(format_label, metrics)), rows, collapsed=len(rows) > _MAX_EXPANDED_ROWS)
