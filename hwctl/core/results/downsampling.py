"""Single-pass downsampling of a run to a bounded size, and the base class for plotting the result."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, ClassVar

from hwctl.core.backend import Event
from hwctl.core.config.rig import Rig
from hwctl.core.loop import AnyStepRecord
from hwctl.core.metrics import BUCKET_COUNT, Histogram, get_bucket_index
from hwctl.core.results.metadata import RunMetadata
from hwctl.core.results.reader import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_AGGREGATED_STEPS = 120
_MAX_FIRST_STEPS = 250
_MAX_SAMPLED_STEPS = 4000
_MAX_FIRST_EVENTS = 200


@dataclass
class DownsampledRun:
    """A bounded selection of a run's steps and events, from which a report's plots and tables are built."""

    run: Run
    metadata: RunMetadata
    rig: Rig
    aggregated_steps: list[AnyStepRecord] = field(default_factory=list)
    """The entire run, merged into at most 120 records of about equal span."""
    first_steps: list[AnyStepRecord] = field(default_factory=list)
    """Up to 250 unmerged records from the start of the run."""
    sampled_steps: list[AnyStepRecord] = field(default_factory=list)
    """Up to 4,000 evenly spaced records from the entire run."""
    first_events: list[Event] = field(default_factory=list)
    """Up to 200 events from the start of the run."""
    event_counts: Counter[str] = field(default_factory=Counter)
    """The number of events of each type in the entire run, excluding machine-readable events."""

    @property
    def total(self) -> AnyStepRecord:
        """All steps merged into one record. The run must have at least one step."""
        return reduce(add, self.aggregated_steps)


def downsample_run(run: Run) -> DownsampledRun:
    """Read a run in a single pass, and keep a bounded number of its steps and events."""
    downsampled_run = DownsampledRun(run, run.read_metadata(), run.read_rig())
    aggregated_steps = downsampled_run.aggregated_steps
    target_span = 1
    sample_stride = 1
    for record_index, record in enumerate(run.turns()):
        if aggregated_steps and aggregated_steps[-1].span < target_span:
            aggregated_steps[-1] += record
        else:
            aggregated_steps.append(record)
        if len(aggregated_steps) > _MAX_AGGREGATED_STEPS:
            aggregated_steps[:] = [
                reduce(add, aggregated_steps[pair_start_index : pair_start_index + 2])
                for pair_start_index in range(0, len(aggregated_steps), 2)
            ]
            target_span *= 2
        if record_index < _MAX_FIRST_STEPS and record.span == 1:
            downsampled_run.first_steps.append(record)
        if record_index % sample_stride == 0:
            downsampled_run.sampled_steps.append(record)
            if len(downsampled_run.sampled_steps) > _MAX_SAMPLED_STEPS:
                downsampled_run.sampled_steps = downsampled_run.sampled_steps[::2]
                sample_stride *= 2
    for event in run.events() if run.has_events_file else ():
        if not event.is_machine_readable:
            downsampled_run.event_counts[event.kind] += 1
        if len(downsampled_run.first_events) < _MAX_FIRST_EVENTS:
            downsampled_run.first_events.append(event)
    return downsampled_run


class RunPlotter(ABC):
    """The base class for a domain's plots in a report. Plots use matplotlib's colour cycle: `C0`, `C1` and so on.

    Args:
        downsampled_run: The run to plot, which has at least one step.
    """

    title: ClassVar[str]
    """The heading of the plot that `draw` creates."""
    latency_description: ClassVar[str]
    """The caption of the latency distribution, which states what the latency measures."""
    time_series_metrics: ClassVar[tuple[str, ...]] = ()
    """The metrics to plot over time, if the domain's headline metrics are not meaningful over a few steps."""

    def __init__(self, downsampled_run: DownsampledRun) -> None:
        self.downsampled_run = downsampled_run
        self.system = downsampled_run.rig.system

    @abstractmethod
    def draw(self, figure: Figure) -> str:
        """Draw the domain's main plot of the run, such as the task flows of an edge cluster.

        Args:
            figure: An empty matplotlib figure to draw on.

        Returns:
            The caption of the plot.
        """

    @abstractmethod
    def get_latency_histograms(self) -> dict[str, Histogram]:
        """Collect the run's latency distributions.

        Returns:
            Histograms of latencies in seconds, by the label of their curve.
        """

    def get_overall_latency_histogram(self) -> Histogram:
        """Return one latency histogram for the entire run, for the chart that compares several runs.

        Returns:
            A histogram of latencies in seconds. By default, it is the sum of `get_latency_histograms`.
        """
        return sum(self.get_latency_histograms().values(), Histogram())


def build_histogram(values_s: Iterable[float]) -> Histogram:
    """Return the histogram of `values_s`, which are durations in seconds."""
    counts_by_bucket = Counter(map(get_bucket_index, values_s))
    first_index = min(counts_by_bucket, default=BUCKET_COUNT)
    last_index = max(counts_by_bucket, default=0)
    return Histogram(
        first_index, [counts_by_bucket[bucket_index] for bucket_index in range(first_index, last_index + 1)]
    )
