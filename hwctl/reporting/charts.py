"""The domain-independent charts. Each function draws on a matplotlib figure and returns the caption."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from hwctl.core.agent import Evaluation
from hwctl.core.metrics import BUCKETS_PER_OCTAVE, HISTOGRAM_MIN_VALUE, Histogram
from hwctl.core.results.comparisons import Comparison
from hwctl.core.results.confidence_intervals import ConfidenceInterval
from hwctl.core.results.downsampling import DownsampledRun
from hwctl.core.support.formatting import format_label, get_display_unit, truncate_label

_FAULT_EVENT_TYPES = ("fault", "lost", "outage", "stall", "unplugged")
_LOG_SCALE_RATIO = 30
"""The ratio of the maximum to the minimum value above which an axis is logarithmic."""
_MAX_LEGEND_ENTRIES = 12
_MAX_LABELLED_POINTS = 30
_DECIMAL_FORMATTER = FuncFormatter(lambda value, _: f"{value:,.10g}")


def plot_time_series(run: DownsampledRun, metrics: Sequence[str], figure: Figure) -> str:
    """Plot each metric against time, marking faults with dotted lines. Return the caption."""
    metric_summaries = [record.metrics.summary() for record in run.aggregated_steps]
    bin_edges_s = [0, *(record.time_s for record in run.aggregated_steps)]
    end_s = bin_edges_s[-1]
    fault_times_s = [
        event.time_s for event in run.first_events if event.kind in _FAULT_EVENT_TYPES and event.time_s <= end_s
    ]
    for axes, metric_name in zip(_create_axes_row(figure, len(metrics)), metrics, strict=True):
        metric_values = np.array([summary[metric_name] for summary in metric_summaries], float)
        scale_factor = _set_metric_title(axes, metric_name, metric_values)
        axes.stairs(metric_values * scale_factor, bin_edges_s, baseline=None, lw=1.3)
        axes.yaxis.set_major_formatter(_DECIMAL_FORMATTER)
        if np.isnan(metric_values).all():
            axes.set_yticks([])
            axes.text(0.5, 0.5, "no data", ha="center", color="C7", transform=axes.transAxes)
        axes.vlines(fault_times_s, 0, 1, "C3", "dotted", transform=axes.get_xaxis_transform(), lw=0.9)
        _, y_max = axes.get_ylim()
        axes.set(xlabel="time (s)", xlim=(0, end_s or 1), ylim=(0, 1.08 * y_max))
    steps_per_value = run.aggregated_steps[0].span
    caption = "One value per step." if steps_per_value == 1 else f"One value per {steps_per_value:,} steps."
    if fault_times_s:
        caption += " Dotted lines are faults."
    return caption


def plot_latency_distributions(histograms: Mapping[str, Histogram], caption: str, figure: Figure) -> str:
    """Plot the cumulative distribution of each histogram. Return `caption` with a full stop appended."""
    axes = figure.subplots()
    lines = []
    lower_limits_s = []
    for histogram in histograms.values():
        bucket_indices = histogram.first + np.arange(len(histogram.counts) + 1)
        bin_edges_s = HISTOGRAM_MIN_VALUE * 2 ** (bucket_indices / BUCKETS_PER_OCTAVE)
        cumulative_fractions = np.cumsum([0, *histogram.counts]) / (sum(histogram.counts) or np.nan)
        lines += axes.plot(bin_edges_s, cumulative_fractions)
        # The axis omits the fastest 0.5% of samples, and spans at most four decades for each histogram.
        lower_limits_s.append(max(histogram.compute_quantile(0.005) or np.inf, bin_edges_s[-1] / 1e4))
    axes.set(xscale="log", ylim=(0, 1.02), ylabel="cumulative fraction", xlim=(min(lower_limits_s) / 1.2, None))
    axes.xaxis.set(major_formatter=EngFormatter("s"), minor_formatter=NullFormatter())
    x_min, x_max = axes.get_xlim()
    if x_max < 100 * x_min:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(histograms) > 1:
        _add_legend(figure, lines, list(histograms))
    return f"{caption}."


def plot_learning_curves(curves: Mapping[str, list[Evaluation]], objective: str, figure: Figure) -> str:
    """Plot each agent's evaluation score and its confidence interval against training steps.

    `curves` maps each agent's name to its evaluations. `objective` is the metric name that labels the y axis.

    Returns:
        The chart's caption.
    """
    axes = figure.subplots()
    lines = []
    for curve in curves.values():
        step_counts, scores, ci_half_widths = np.array(
            [(evaluation.steps, evaluation.score, evaluation.ci95) for evaluation in curve]
        ).T
        lines += axes.plot(step_counts, scores, "o-", markersize=3)
        axes.fill_between(step_counts, scores - ci_half_widths, scores + ci_half_widths, alpha=0.15, lw=0)
    y_label = format_label(objective)
    if objective.endswith("_s"):
        y_label += " (s)"
    axes.set(xlabel="training steps", ylabel=y_label, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if len(curves) > 1:
        _add_legend(figure, lines, list(curves))
    return "Mean score on held-out episodes, with a 95% confidence interval."


def plot_intervals(
    agents: Mapping[str, Mapping[str, ConfidenceInterval]], metrics: Sequence[str], figure: Figure
) -> str:
    """Plot each agent's mean and confidence interval, with one panel per metric. Return an empty caption."""
    agent_indices = np.arange(len(agents))
    for axes, metric_name in zip(_create_axes_row(figure, len(metrics), share_y=True), metrics, strict=True):
        means, ci_half_widths = _scale_intervals(
            axes, metric_name, [intervals[metric_name] for intervals in agents.values()]
        )
        for agent_index in agent_indices:
            axes.errorbar(
                means[agent_index],
                agent_index,
                xerr=ci_half_widths[agent_index],
                fmt="o",
                color=f"C{agent_index}",
                capsize=3,
            )
        if _needs_log_scale(means):
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.locator_params("x", nbins=4)
        axes.xaxis.set_major_formatter(_DECIMAL_FORMATTER)
        axes.set_yticks(agent_indices, [truncate_label(agent_name, 32) for agent_name in agents])
        axes.set_ylim(len(agent_indices) - 0.5, -0.5)
    return ""


def plot_sweep(comparison: Comparison, metrics: Sequence[str], figure: Figure) -> str:
    """Plot each metric against the swept values, with one series per agent. Return an empty caption."""
    points = comparison.points
    agent_names = list(dict.fromkeys(agent_name for point in points for agent_name in point.agents))
    swept_values = [[point.set[key] for key in comparison.swept] for point in points]
    is_numeric_sweep = all(
        len(point_values) == 1 and isinstance(point_values[0], Real) for point_values in swept_values
    )
    x_positions = (
        np.array([point_values[0] for point_values in swept_values], float)
        if is_numeric_sweep
        else np.arange(len(points))
    )
    sort_indices = x_positions.argsort()
    missing_interval = ConfidenceInterval(None, None)
    line_format = "o-" if is_numeric_sweep else "o"
    for axes, metric_name in zip(_create_axes_row(figure, len(metrics)), metrics, strict=True):
        intervals = [
            point.agents.get(agent_name, {}).get(metric_name, missing_interval)
            for agent_name in agent_names
            for point in points
        ]
        means, ci_half_widths = _scale_intervals(axes, metric_name, intervals)
        means = means.reshape(len(agent_names), -1)[:, sort_indices]
        ci_half_widths = ci_half_widths.reshape(len(agent_names), -1)[:, sort_indices]
        lines = []
        for agent_means, agent_half_widths in zip(means, ci_half_widths, strict=True):
            line, _, _ = axes.errorbar(
                x_positions[sort_indices], agent_means, agent_half_widths, fmt=line_format, markersize=4, capsize=3
            ).lines
            lines.append(line)
        if not is_numeric_sweep and len(points) <= _MAX_LABELLED_POINTS:
            tick_labels = [truncate_label(", ".join(map(str, point_values))) for point_values in swept_values]
            axes.set_xticks(x_positions, tick_labels, rotation=40, ha="right")
        if _needs_log_scale(means):
            axes.set_yscale("log")
            axes.yaxis.set(major_formatter=_DECIMAL_FORMATTER, minor_formatter=NullFormatter())
        axes.set_xlabel(truncate_label(", ".join(comparison.swept), 48))
    _add_legend(figure, lines, agent_names)
    return ""


def _create_axes_row(figure: Figure, column_count: int, share_y: bool = False) -> list[Axes]:
    return list(figure.subplots(1, column_count, sharey=share_y, squeeze=False).flat)


def _set_metric_title(axes: Axes, metric_name: str, values: np.ndarray) -> float:
    """Set the title of `axes` to the metric's label and display unit. The maximum of `values` determines the unit.

    Returns:
        The factor that converts `values` to the display unit.
    """
    scale_factor, unit = get_display_unit(metric_name, np.nan_to_num(values).max(initial=0))
    title = format_label(metric_name)
    if unit:
        title += f" ({unit.strip()})"
    axes.set_title(title)
    return scale_factor


def _scale_intervals(
    axes: Axes, metric_name: str, intervals: list[ConfidenceInterval]
) -> tuple[np.ndarray, np.ndarray]:
    """Set the title of `axes` with a display unit. Return the means and half-widths of `intervals` in that unit."""
    means, ci_half_widths = np.array([(interval.mean, interval.ci95 or 0) for interval in intervals], float).T
    scale_factor = _set_metric_title(axes, metric_name, means)
    return scale_factor * means, scale_factor * ci_half_widths


def _needs_log_scale(values: np.ndarray) -> bool:
    finite_values = values[np.isfinite(values)]
    return bool(
        finite_values.size and finite_values.min() > 0 and finite_values.max() > _LOG_SCALE_RATIO * finite_values.min()
    )


def _add_legend(figure: Figure, lines: Sequence[Artist], names: list[str]) -> None:
    labels = [truncate_label(name, 32) for name in names[:_MAX_LEGEND_ENTRIES]]
    figure.legend(lines[:_MAX_LEGEND_ENTRIES], labels, loc="outside right upper")
