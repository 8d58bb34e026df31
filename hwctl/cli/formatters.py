"""Human-readable terminal output for the results of the commands that work in every domain."""

import shlex
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from hwctl.cli.display import print_line, print_table
from hwctl.core import registry
from hwctl.core.support.formatting import format_label, format_metric
from hwctl.reporting.tables import build_comparison_tables

if TYPE_CHECKING:
    from hwctl.api.catalogue import Catalogue
    from hwctl.core.agent import Evaluation
    from hwctl.core.backend import Event
    from hwctl.core.diagnostics import Diagnostic
    from hwctl.core.results.action_diff import ReplayResult
    from hwctl.core.results.comparisons import Comparison
    from hwctl.core.results.reader import Run
    from hwctl.execution.calibration import CalibrationResult

MAX_EVENTS_PER_TYPE = 3
_MAX_CHANGE_ROWS = 24
_MAX_INLINE_VALUES = 3
_DIAGNOSTIC_STYLES = {"ok": None, "lacking": "yellow", "problem": "red"}


def create_event_printer() -> Callable[[Event], None]:
    """Return an `on_event` callback that prints the first MAX_EVENTS_PER_TYPE events of each type to standard error.

    Events with `is_machine_readable` set are not printed.
    """
    event_counts = Counter[str]()

    def print_event(event: Event) -> None:
        event_counts[event.kind] += 1
        if event_counts[event.kind] <= MAX_EVENTS_PER_TYPE and not event.is_machine_readable:
            with suppress(OSError):  # A closed terminal must not prevent a device from being stopped.
                print(f"At {round(event.time_s, 3):g} s, {event.kind}: {event.details_text}", file=sys.stderr)

    return print_event


def print_evaluation(evaluation: Evaluation) -> None:
    """Print `evaluation`, one point of the learning curve, to standard error."""
    score_text = format_metric("score", evaluation.score, evaluation.ci95)
    print(f"{evaluation.steps:>13,} steps {evaluation.training_s:>7,.0f} s   score {score_text}", file=sys.stderr)


def print_run(run: Run) -> None:
    """Print a table of the metrics of `run`, and the path of its directory.

    If the run has human-readable events, their count is printed too. If it had a shadow agent, that agent's
    disagreements with the applied actions are printed too.
    """
    title = f"{run.agent} on {run.domain} ({run.backend}, {run.figures}): seed {run.seed}, {run.steps} steps"
    rows = [
        (format_label(metric_name), format_metric(metric_name, value)) for metric_name, value in run.metrics.items()
    ]
    print_table(title, ("", ""), rows)
    event_count = sum(not event.is_machine_readable for event in run.events())
    if event_count:
        print_line(f"Events: {event_count:,}, in events.jsonl")
    if run.shadow:
        print_replay(run.shadow, prefix="The shadow ")
    print_line(f"Recorded in {run.run_dir}")


def print_replay(result: ReplayResult, prefix: str = "") -> None:
    """Print a replay's summary line, and a table of its largest disagreements. `prefix` precedes the agent's name."""
    print_line(f"{prefix}{result.agent} {result.summary_text}")
    rows = [
        (
            f"{disagreement.step:,}",
            f"{disagreement.time_s:,.3f}",
            f"{disagreement.size:.1%}",
            disagreement.done,
            disagreement.proposed,
        )
        for disagreement in result.largest
    ]
    if rows:
        headings = ("step", "time (s)", "difference", "recorded", "proposed")
        print_table("The largest disagreements", headings, rows, text_column_count=len(headings))


def print_calibration(result: CalibrationResult) -> None:
    """Print the result of `hwctl calibrate`.

    The output has these parts:

    - The first _MAX_CHANGE_ROWS rig values that the calibration changed.
    - The domain's headline metrics: as recorded, as simulated before the fit, and as simulated after it.
    - The calibration's notes, and the path of the fitted rig.
    """
    change_rows = [
        (change.key, _format_rig_value(change.before), _format_rig_value(change.after))
        for change in result.changes[:_MAX_CHANGE_ROWS]
    ]
    omitted_count = len(result.changes) - len(change_rows)
    if omitted_count:
        change_rows.append((f"and {omitted_count:,} more", "", ""))
    if change_rows:
        print_table("Changed", ("", "before", "after"), change_rows)
    metric_summaries = (result.real, result.before or {}, result.after)
    metric_rows = [
        (
            format_label(metric_name),
            *(format_metric(metric_name, metric_summary.get(metric_name)) for metric_summary in metric_summaries),
        )
        for metric_name in registry.load_domain(result.domain).headline
    ]
    print_table(f"Over {result.steps:,} steps", ("", "real", "simulated before", "simulated after"), metric_rows)
    for note in result.notes:
        print_line(note)
    print_line(f"Wrote {result.rig}. To use it: hwctl compare {shlex.quote(str(result.rig))}")


def _format_rig_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        if len(value) > _MAX_INLINE_VALUES:
            return f"{len(value)} values"
        return ", ".join(map(_format_rig_value, value))
    if value is None:
        return "-"
    return f"{value:,.6g}" if isinstance(value, float) else str(value)


def print_diagnostics(diagnostics: list[Diagnostic]) -> None:
    """Print one line per diagnostic. Lines are not wrapped, so that suggested commands and udev rules can be copied."""
    for diagnostic in diagnostics:
        line = f"{diagnostic.verdict:<8} {diagnostic.subject}: {diagnostic.detail}"
        print_line(line, _DIAGNOSTIC_STYLES[diagnostic.verdict])
    problem_count = sum(diagnostic.verdict == "problem" for diagnostic in diagnostics)
    problem_noun = "problem" if problem_count == 1 else "problems"
    print_line(f"{problem_count or 'No'} {problem_noun}.", "bold")


def print_comparison(comparison: Comparison) -> None:
    """Print each agent's main metrics at each sweep point, and their differences from those of the first agent."""
    for sweep_point in comparison.points:
        title = f"{comparison.domain} ({comparison.backend}, {comparison.figures})"
        if comparison.swept:
            title += f" at {comparison.format_swept_values(sweep_point)}"
        for table in build_comparison_tables(
            comparison, [("", sweep_point)], f"{title}: {comparison.sample_description}"
        ):
            print_table(table.title, table.headings, table.rows)
    if comparison.out:
        print_line(f"In {comparison.out}: report.html, means.csv and runs.csv")


def print_catalogue(catalogue: Catalogue) -> None:
    """Print one table each for the rigs, backends and agents in `catalogue`."""
    for category, entries in asdict(catalogue).items():
        rows = []
        for entry in entries:
            display_name = f"{entry.name} (default)" if entry.default else entry.name
            rows.append((entry.domain, display_name, entry.needs or "nothing", entry.summary))
        print_table(category.capitalize(), ("domain", "name", "still needs", ""), rows, text_column_count=4)
