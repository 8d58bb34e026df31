"""The content of the report's sections: for a run, for a comparison, and for several runs of one domain."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from msgspec.structs import replace

from hwctl.core import registry
from hwctl.core.agent import TrainingHistory
from hwctl.core.config.agent_spec import AgentSpec
from hwctl.core.config.secrets import redact_secrets, redact_sweep_points
from hwctl.core.domain import Domain
from hwctl.core.metrics import Histogram, MetricSummary
from hwctl.core.results.action_diff import ReplayResult
from hwctl.core.results.comparisons import Comparison, SweepPoint, build_sweep_point
from hwctl.core.results.downsampling import DownsampledRun, RunPlotter
from hwctl.core.support import codec
from hwctl.core.support.formatting import format_count, format_label, format_metric
from hwctl.reporting import charts
from hwctl.reporting.svg import FULL_WIDTH_INCHES, HALF_WIDTH_INCHES, Chart, render_chart
from hwctl.reporting.tables import IntervalsByAgent, Table, build_comparison_tables, build_interval_table

_MAX_LISTED_EVENTS = 50
_MAX_LISTED_EVENT_TYPES = 8
_MAX_PLOTTED_AGENTS = 40
_STATUS_WARNINGS = {
    "running": "The run is unfinished: it was killed, or is still in progress.",
    "interrupted": "The run was interrupted.",
}


@dataclass
class Section:
    """The titles, headline metrics, charts and tables of one report section, which the `page.html` template renders."""

    domain: str
    title: str
    subtitle: str
    """Items separated by " · ". The table of contents shows the first one."""
    warning: str = ""
    headline_metrics: dict[str, str] = field(default_factory=dict)
    """The formatted values that are shown prominently, by label."""
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)


class _LatencyData(NamedTuple):
    """The input of a latency chart: its histograms, keyed by label, and its caption."""

    histograms: Mapping[str, Histogram]
    caption: str


def build_run_section(run: DownsampledRun, include_charts: bool) -> Section:
    """Return the report section for `run`, with its headline metrics and tables.

    The section includes charts if `include_charts` is true. If the run has no steps, the section has only a title, a
    subtitle and a warning.
    """
    metadata = run.metadata
    domain = run.rig.domain
    title = f"{_truncate_paths(metadata.agent)} on {Path(metadata.rig_file).stem}"
    start_time_text = metadata.started_at[: len("YYYY-MM-DDThh:mm")].replace("T", " ")
    backend_label = f"{_truncate_paths(metadata.backend)}, {metadata.figures}"
    subtitle = f"{backend_label} · {_get_directory_name(run)} · seed {metadata.seed} · {start_time_text}"
    if metadata.status == "failed":
        warning_text = f"The run failed: {metadata.error}"
    else:
        warning_text = _STATUS_WARNINGS.get(metadata.status, "")
    if not run.run.has_events_file:
        warning_text = f"{warning_text} The run has no events.jsonl, so its events are not shown.".lstrip()
    if not run.aggregated_steps:
        return Section(domain.name, title, subtitle, f"{warning_text} The run has no steps.")
    merged_record = run.total
    metrics = merged_record.metrics.summary()
    subtitle += f" · {format_count(merged_record.step, 'step')} in {merged_record.time_s:,.4g} s"
    section = Section(domain.name, title, subtitle, warning_text)
    section.headline_metrics = {
        format_label(metric_name): format_metric(metric_name, metrics[metric_name]) for metric_name in domain.headline
    }
    section.headline_metrics["mean decision time"] = format_metric(
        "decision_s", merged_record.decision_s / merged_record.span
    )
    if include_charts:
        section.charts = _render_run_charts(run)
    if run.run.shadow:
        section.tables.append(_build_shadow_table(run.run.shadow))
    section.tables += _build_detail_tables(run, metrics)
    return section


def _redact_comparison(comparison: Comparison) -> Comparison:
    """Return a copy of `comparison` in which the secrets in each sweep point's rig overrides are redacted.

    This is needed for comparisons from hwctl 0.1.0, which stored secrets in plain text.
    """
    point_overrides = redact_sweep_points([point.set for point in comparison.points], comparison.swept)
    points = [
        replace(point, set=overrides) for point, overrides in zip(comparison.points, point_overrides, strict=True)
    ]
    return replace(comparison, points=points)


def build_comparison_section(comparison: Comparison) -> Section:
    """Return the report section for `comparison`, with charts and tables of the agents' headline metrics."""
    domain = registry.load_domain(comparison.domain)
    comparison = _redact_comparison(comparison)
    first_point, *other_points = comparison.points
    subtitle = f"{_truncate_paths(comparison.backend)}, {comparison.figures} · {comparison.sample_description}"
    for key, value in first_point.set.items():
        if key not in comparison.swept:
            subtitle += f" · {key} = {_truncate_paths(str(value))}"
    if other_points:
        title = f"A sweep on {comparison.rig}"
        main_chart = render_chart("", partial(charts.plot_sweep, comparison, domain.headline[:2]), height_inches=3.6)
    else:
        title = f"Agents compared on {comparison.rig}"
        main_chart = _render_interval_chart(first_point.agents, domain.headline)
    section = Section(comparison.domain, title, subtitle, charts=[main_chart])
    section.charts += _render_latency_and_learning_charts(domain, None, comparison.learning)
    labelled_points = [(_format_swept_values(comparison, point), point) for point in comparison.points]
    section.tables += build_comparison_tables(comparison, labelled_points, "Means", _truncate_paths)
    return section


def build_overview_section(runs: list[DownsampledRun]) -> Section:
    """Return a report section that compares `runs`, which must all belong to one domain.

    Runs that have the same rig and agent but different seeds are averaged into one table row.
    """
    domain = runs[0].rig.domain
    run_groups = _group_runs(runs)
    intervals_by_label = {}
    for group_label, group in run_groups.items():
        summaries = [run.total.metrics.summary() for run in group]
        intervals_by_label[group_label] = build_sweep_point({}, {group_label: [summaries]}).agents[group_label]
    subtitle = f"{len(runs)} runs · those that differ only in their seeds give a mean ± 95% interval"
    section = Section(domain.name, "Runs side by side", subtitle)
    section.charts.append(_render_interval_chart(intervals_by_label, domain.headline))
    latency_data = None
    if plotter := _create_plotter(runs[0]):
        histograms = {
            group_label: sum(map(_get_overall_latency, group), Histogram()) for group_label, group in run_groups.items()
        }
        latency_data = _LatencyData(histograms, plotter.latency_description)
    training_histories = {group[0].metadata.agent: group[0].metadata.learning for group in run_groups.values()}
    section.charts += _render_latency_and_learning_charts(domain, latency_data, training_histories)
    section.tables.append(build_interval_table("Means", [("", intervals_by_label)], domain.headline, _truncate_paths))
    return section


def _group_runs(runs: list[DownsampledRun]) -> dict[str, list[DownsampledRun]]:
    """Group `runs` by their resolved rig, which includes the agent.

    Two simulated runs with the same rig and the same seed go into different groups.

    Returns:
        A dict from a unique label, which names the agent and the backend, to the runs of that group.
    """
    run_groups: dict[tuple[bytes, int], list[DownsampledRun]] = defaultdict(list)
    repeat_counts = Counter[tuple[bytes, int]]()
    for run in runs:
        configuration_json = codec.encode(run.metadata.rig)
        seed = run.run.seed
        # A simulation is deterministic, so a repeated seed implies different code and starts another group.
        if run.metadata.figures != "measured":
            repeat_counts[configuration_json, seed] += 1
        run_groups[configuration_json, repeat_counts[configuration_json, seed]].append(run)
    first_runs = [group[0] for group in run_groups.values()]
    base_labels = [
        f"{_truncate_paths(run.metadata.agent)}, {_truncate_paths(run.metadata.backend)}" for run in first_runs
    ]
    labels = [
        f"{base_label}: {_get_directory_name(run)}" if base_labels.count(base_label) > 1 else base_label
        for base_label, run in zip(base_labels, first_runs, strict=True)
    ]
    return dict(zip(_make_unique(labels), run_groups.values(), strict=True))


def _format_swept_values(comparison: Comparison, point: SweepPoint) -> str:
    return ", ".join(f"{key} = {_truncate_paths(str(point.set[key]))}" for key in comparison.swept)


def _get_directory_name(run: DownsampledRun) -> str:
    return Path(run.run.run_dir or "").resolve().name


def _make_unique(names: Iterable[str]) -> list[str]:
    """Return `names` with " (2)" appended to each name's second occurrence, " (3)" to its third, and so on."""
    occurrence_counts = Counter[str]()
    unique_names = []
    for name in names:
        occurrence_counts[name] += 1
        unique_names.append(name if occurrence_counts[name] == 1 else f"{name} ({occurrence_counts[name]})")
    return unique_names


def _truncate_paths(spec: str) -> str:
    """Shorten absolute paths to their last two components, so that a shared report does not disclose them.

    `spec` is an agent or backend spec such as `file.py:Class@CHECKPOINT`, a plain path, or any other text.

    Returns:
        `spec` with its paths shortened.
    """
    truncated_spec = str(AgentSpec.parse(spec).map_paths(_truncate_path))
    return (
        str(_truncate_path(Path(truncated_spec))) if Path(truncated_spec).is_absolute() else truncated_spec
    )  # An option can be a plain path.


def _truncate_path(path: Path) -> Path:
    return Path(*path.parts[1:][-2:]) if path.is_absolute() else path


def _create_plotter(run: DownsampledRun) -> RunPlotter | None:
    class_reference = run.rig.domain.plotter
    return resolve_name(class_reference)(run) if class_reference else None


def _get_overall_latency(run: DownsampledRun) -> Histogram:
    plotter = _create_plotter(run)
    return plotter.get_overall_latency_histogram() if plotter else Histogram()


def _render_run_charts(run: DownsampledRun) -> list[Chart]:
    domain = run.rig.domain
    plotter = _create_plotter(run)
    run_charts = []
    time_series_metrics = domain.headline[:3]
    latency_data = None
    if plotter:
        run_charts.append(render_chart(plotter.title, plotter.draw, height_inches=4.8))
        time_series_metrics = plotter.time_series_metrics or time_series_metrics
        latency_data = _LatencyData(plotter.get_latency_histograms(), plotter.latency_description)
    draw_time_series = partial(charts.plot_time_series, run, time_series_metrics)
    run_charts.append(render_chart("Metrics over time", draw_time_series, height_inches=2.4))
    training_histories = {run.metadata.agent: run.metadata.learning}
    return run_charts + _render_latency_and_learning_charts(domain, latency_data, training_histories)


def _render_latency_and_learning_charts(
    domain: Domain, latency_data: _LatencyData | None, histories: Mapping[str, TrainingHistory]
) -> list[Chart]:
    """Return up to two rendered charts: the latency distributions and the learning curves.

    A chart without data is omitted. If both charts are rendered, each takes half of the page width.
    """
    draw_functions = {}
    if latency_data and any(any(histogram.counts) for histogram in latency_data.histograms.values()):
        draw_functions["Latency"] = partial(
            charts.plot_latency_distributions, latency_data.histograms, latency_data.caption
        )
    curves = {
        _truncate_paths(agent_name): history.learning_curve
        for agent_name, history in histories.items()
        if history.learning_curve
    }
    if curves:
        objective_name = resolve_name(domain.problem).objective if domain.problem else "score"
        draw_functions["Learning curve"] = partial(charts.plot_learning_curves, curves, objective_name)
    width_inches = HALF_WIDTH_INCHES if len(draw_functions) == 2 else FULL_WIDTH_INCHES
    return [
        render_chart(title, draw_function, width_inches, height_inches=2.6)
        for title, draw_function in draw_functions.items()
    ]


def _render_interval_chart(intervals_by_agent: IntervalsByAgent, metric_names: Sequence[str]) -> Chart:
    labels = _make_unique(map(_truncate_paths, intervals_by_agent))
    plotted_intervals = dict(islice(zip(labels, intervals_by_agent.values(), strict=True), _MAX_PLOTTED_AGENTS))
    draw_function = partial(charts.plot_intervals, plotted_intervals, metric_names)
    return render_chart("", draw_function, height_inches=0.8 + 0.27 * len(plotted_intervals))


def _build_shadow_table(shadow_result: ReplayResult) -> Table:
    rows = [
        (f"{disagreement.step:,}", disagreement.done, disagreement.proposed, f"{disagreement.size:.0%}")
        for disagreement in shadow_result.largest
    ]
    title = f"The shadow {_truncate_paths(shadow_result.agent)} {shadow_result.summary_text}"
    return Table(title, ("step", "recorded", "proposed", "difference"), rows, text_column_count=3)


def _build_detail_tables(run: DownsampledRun, metrics: MetricSummary) -> list[Table]:
    """Return the tables of details about `run`, which the report initially shows collapsed.

    - The first table lists all `metrics`.
    - The next lists the first `_MAX_LISTED_EVENTS` events, except machine-readable ones. It is omitted if it is empty.
    - The last lists the agent's options and the package versions.
    """
    metric_rows = [
        (format_label(metric_name), format_metric(metric_name, value)) for metric_name, value in metrics.items()
    ]
    tables = [Table("All metrics", (), metric_rows, collapsed=True)]
    event_rows = [
        (f"{event.time_s:,.3f}", event.kind, event.details_text)
        for event in run.first_events[:_MAX_LISTED_EVENTS]
        if not event.is_machine_readable
    ]
    if event_rows:
        event_counts = run.event_counts.most_common(_MAX_LISTED_EVENT_TYPES)
        title = "Events: " + ", ".join(f"{count:,} {event_type}" for event_type, count in event_counts)
        tables.append(Table(title, ("time (s)", "type", "details"), event_rows, text_column_count=3, collapsed=True))
    agent_options = {
        f"agent.{key}": _truncate_paths(str(value))
        for key, value in redact_secrets(run.metadata.rig["agent"], "agent").items()
    }
    option_rows = list((agent_options | run.metadata.versions).items())
    tables.append(Table("Options and versions", (), option_rows, text_column_count=2, collapsed=True))
    return tables
