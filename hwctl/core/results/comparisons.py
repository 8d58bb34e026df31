"""The result of `hwctl compare`: the metrics of several agents on the same seeds, with confidence intervals."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from hwctl.core.agent import TrainingHistory
from hwctl.core.metrics import MetricSummary
from hwctl.core.results.confidence_intervals import ConfidenceInterval, compute_crossed_interval, subtract_samples
from hwctl.core.support import files

FORMAT = 1
COMPARISON_FILE = "comparison.json"

type _SampleTable = list[list[float | None]]
"""The values of one metric, with a row per training seed and a column per run seed."""


class SweepPoint(Struct, frozen=True):
    """The results of all agents for one combination of swept values."""

    set: dict[str, Any]
    """The rig overrides at this point, by dotted key."""
    agents: dict[str, dict[str, ConfidenceInterval]]
    """The mean of each metric, by agent name and then by metric name."""
    differences: dict[str, dict[str, ConfidenceInterval]]
    """The mean per-seed difference from the first agent, by agent name and metric name. The first agent is omitted."""


class Comparison(Struct, frozen=True, kw_only=True):
    """The results of running several agents on the same seeds, as stored in `comparison.json`."""

    format: int = FORMAT
    """The version of the file format."""
    domain: str
    """The name of the domain."""
    rig: str
    """The name of the rig."""
    backend: str
    """The name of the backend."""
    figures: str
    """The source of the metrics: "measured" on a real backend, or "modelled" by a simulator."""
    seeds: list[int]
    """The seeds that each agent ran on."""
    points: list[SweepPoint]
    """The results for each combination of swept values. Without a sweep, there is one point."""
    swept: list[str] = []
    """The dotted keys whose values differ between the points."""
    train_seeds: int | None = None
    """The number of times that each learner was trained from scratch, or None if none was."""
    learning: dict[str, TrainingHistory] = {}
    """The training history of each agent, by name."""
    out: str | None = None
    """The directory that contains the comparison's files, or None if it was not recorded."""

    @property
    def sample_description(self) -> str:
        """A caption that states the sample size, such as "mean ± 95% interval over 5 seeds"."""
        if len(self.seeds) > 1:
            description = f"mean ± 95% interval over {len(self.seeds)} seeds"
        else:
            description = f"seed {self.seeds[0]}"
        if self.train_seeds:
            description += f", and {self.train_seeds} trainings of each learner"
        return description

    def format_swept_values(self, point: SweepPoint) -> str:
        """Format the swept rig keys and their values at `point` as comma-separated `key = value` pairs.

        Args:
            point: An element of `points`.

        Returns:
            Text such as "workload.scale = 0.5", which is empty without a sweep.
        """
        return ", ".join(f"{key} = {point.set[key]}" for key in self.swept)


def load_comparison(directory: Path) -> Comparison:
    """Read `comparison.json` from `directory`, or raise InputError if it is missing or damaged."""
    return files.read_json(directory / COMPARISON_FILE, Comparison, FORMAT)


def build_sweep_point(overrides: dict[str, Any], summaries: dict[str, list[list[MetricSummary]]]) -> SweepPoint:
    """Aggregate the metrics of the runs at one point of a sweep.

    Args:
        overrides: The rig overrides at this point.
        summaries: The metrics of each run, indexed by agent name, training seed and run seed. An agent that was not
            retrained has one training seed. The first agent is the baseline.

    Returns:
        The mean metrics of each agent, and their paired differences from the baseline.
    """
    samples_by_agent = {agent_name: _group_by_metric(summary_rows) for agent_name, summary_rows in summaries.items()}
    mean_intervals = {
        agent_name: {
            metric_name: compute_crossed_interval(sample_table)
            for metric_name, sample_table in tables_by_metric.items()
        }
        for agent_name, tables_by_metric in samples_by_agent.items()
    }
    baseline_name, *other_agent_names = samples_by_agent
    difference_intervals = {
        agent_name: {
            metric_name: _compare_samples(sample_table, samples_by_agent[baseline_name][metric_name])
            for metric_name, sample_table in samples_by_agent[agent_name].items()
        }
        for agent_name in other_agent_names
    }
    return SweepPoint(set=overrides, agents=mean_intervals, differences=difference_intervals)


def _group_by_metric(summary_rows: list[list[MetricSummary]]) -> dict[str, _SampleTable]:
    first_summary = summary_rows[0][0]
    return {
        metric_name: [[summary[metric_name] for summary in summary_row] for summary_row in summary_rows]
        for metric_name in first_summary
    }


def _compare_samples(agent_table: _SampleTable, baseline_table: _SampleTable) -> ConfidenceInterval:
    """Return the confidence interval of the mean of the element-wise differences `agent_table - baseline_table`.

    Each table holds the values of one metric, with a row per training seed and a column per run seed. If the tables
    differ in row count, the rows of the shorter table are repeated cyclically.
    """
    row_count = max(len(agent_table), len(baseline_table))
    difference_rows = [
        subtract_samples(agent_table[row_index % len(agent_table)], baseline_table[row_index % len(baseline_table)])
        for row_index in range(row_count)
    ]
    return compute_crossed_interval(difference_rows)
