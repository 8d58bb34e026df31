"""Execution of a validated comparison: optional retraining, the trials, and the aggregation of their results."""

from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from msgspec.structs import replace

from hwctl.core.agent import TrainingHistory
from hwctl.core.metrics import MetricSummary
from hwctl.core.results.comparisons import Comparison, SweepPoint, build_sweep_point
from hwctl.core.support import codec
from hwctl.execution.runner import ProgressCallback
from hwctl.execution.sweep.cache_keys import (
    SUFFIX_SEPARATOR,
    build_cache_key,
    find_current_key,
    omit_fingerprinted_sources,
)
from hwctl.execution.sweep.local_executor import run_trials_locally
from hwctl.execution.sweep.result_store import ResultStore
from hwctl.execution.sweep.retraining import check_retraining_arguments, retrain_learners
from hwctl.execution.sweep.trial import SweepEntry, Trial, TrialResult

_RETRAINING_PROGRESS_FRACTION = 0.5
"""The fraction of the reported progress that is assigned to retraining, if there is any."""


@dataclass(frozen=True, kw_only=True)
class ComparisonPlan:
    """The validated arguments of `hwctl.compare`, with one `SweepEntry` per agent and combination of swept values."""

    domain_name: str
    rig_name: str
    backend_name: str
    is_real: bool
    """Whether the backend measures its metrics instead of modelling them."""
    is_exclusive: bool
    """Whether the backend supports only one run at a time."""
    swept_keys: list[str]
    point_overrides: list[dict[str, Any]]
    """The rig overrides of each sweep point, including those that are not swept."""
    entries: list[SweepEntry]
    """One entry for each sweep point and agent."""
    seeds: list[int]
    train_seeds: int | None
    """The number of times to retrain each learner, or None for no retraining."""
    train_steps: int | None
    """The number of steps in each retraining, or None for the default."""


class _PlannedRun(NamedTuple):
    """A `SweepEntry` paired with a seed. Runs with identical inputs share a `trial_key`, and execute only once."""

    entry: SweepEntry
    seed: int
    trial_key: str


def run_comparison(plan: ComparisonPlan, store: ResultStore, dask: Any, progress: ProgressCallback) -> Comparison:
    """Run each agent in `plan` on each sweep point and seed, and aggregate the metrics.

    Agents are first retrained if `plan` requests it. A run is skipped if `store` already has its result.

    Args:
        plan: The agents, sweep points, seeds and retraining settings of the comparison.
        store: The source of reusable results, and the destination of new results and of the final tables.
        dask: The address of a Dask scheduler or a `distributed.Client`, or None to use this machine.
        progress: A callback that receives the completed fraction of the retraining and the runs together, from 0 to 1.

    Returns:
        The aggregated comparison.
    """
    entries = plan.entries
    training_progress_fraction = 0.0 if plan.train_seeds is None else _RETRAINING_PROGRESS_FRACTION
    with TemporaryDirectory(prefix="hwctl-") as temporary_directory:
        if plan.train_seeds is not None or plan.train_steps is not None:
            check_retraining_arguments(entries, plan.train_seeds, plan.train_steps)
            entries = retrain_learners(
                entries,
                plan.train_seeds or 1,
                plan.train_steps,
                checkpoint_directory=(store.directory or Path(temporary_directory)) / "checkpoints",
                progress=lambda fraction: progress(training_progress_fraction * fraction),
            )
        planned_runs = _plan_runs(entries, plan.seeds)
        trials = {
            planned_run.trial_key: Trial(
                planned_run.entry.config, planned_run.seed, budget_fraction=1 / len(planned_runs)
            )
            for planned_run in planned_runs
        }
        trial_results = _execute_trials(
            trials,
            store,
            dask,
            allow_parallel=not plan.is_exclusive,
            progress=lambda fraction: progress(
                training_progress_fraction + (1 - training_progress_fraction) * fraction
            ),
        )

    planned_runs.sort(key=lambda planned_run: planned_run.entry.point_index)
    comparison = _build_comparison(plan, planned_runs, trial_results, store.directory)
    if store.directory:
        labelled_overrides = _label_objects(plan.point_overrides)
        labelled_points = [
            replace(point, set=overrides)
            for point, overrides in zip(comparison.points, labelled_overrides, strict=True)
        ]
        run_rows = [
            _build_run_row(plan, planned_run, labelled_overrides, trial_results[planned_run.trial_key])
            for planned_run in planned_runs
        ]
        store.write_tables(replace(comparison, points=labelled_points), run_rows)
    return comparison


def _plan_runs(entries: list[SweepEntry], seeds: list[int]) -> list[_PlannedRun]:
    """Return every combination of `entries` and `seeds`, ordered by seed."""
    fingerprints = [entry.config.fingerprint for entry in entries]
    return [
        _PlannedRun(entry, seed, f"{fingerprint}-{seed}")
        for seed in seeds
        for entry, fingerprint in zip(entries, fingerprints, strict=True)
    ]


def _execute_trials(
    trials: dict[str, Trial],
    store: ResultStore,
    dask_cluster: Any,
    allow_parallel: bool,
    progress: ProgressCallback,
) -> dict[str, TrialResult]:
    """Run the `trials` that have no up-to-date result in `store`, and add their results to it.

    They run on `dask_cluster` or, if that is None, on this machine, where `allow_parallel` permits a process pool.

    Returns:
        The stored or new result of every trial, by trial key.
    """
    results = _find_current_results(trials, store)
    pending_keys = [pending_key for pending_key in trials if pending_key not in results]
    pending_trials = [trials[pending_key] for pending_key in pending_keys]
    completed_count = len(trials) - len(pending_keys)
    if dask_cluster is None or not pending_trials:
        indexed_results = run_trials_locally(pending_trials, allow_parallel)
    else:
        from hwctl.execution.sweep.dask_executor import run_trials_on_dask

        indexed_results = run_trials_on_dask(pending_trials, dask_cluster)
    try:
        with closing(indexed_results):
            for pending_index, result in indexed_results:
                trial_key = pending_keys[pending_index]
                config = trials[trial_key].config
                file_versions = omit_fingerprinted_sources(config, result.files)
                results[trial_key] = replace(result, files=file_versions)
                store.add_result(build_cache_key(trial_key, config, file_versions), results[trial_key])
                completed_count += 1
                progress(completed_count / len(trials))
    except BaseException as error:
        if completed_count and store.directory:
            error.add_note(
                f"{completed_count:,} of {len(trials):,} runs are saved in {store.directory}; add --resume to continue"
            )
        raise
    return results


def _find_current_results(trials: dict[str, Trial], store: ResultStore) -> dict[str, TrialResult]:
    """Return the results in `store` that belong to `trials` and whose files are unchanged, by trial key."""
    candidates_by_trial_key = defaultdict(list)
    for cache_key, result in store.results.items():
        candidates_by_trial_key[cache_key.partition(SUFFIX_SEPARATOR)[0]].append((cache_key, result.files))
    return {
        trial_key: store.results[current_key]
        for trial_key, trial in trials.items()
        if (current_key := find_current_key(trial_key, trial.config, candidates_by_trial_key.get(trial_key, ())))
    }


def _label_objects(point_overrides: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a copy of `point_overrides` in which each object without a JSON representation is replaced by a label.

    The label is `<NAME>`, from the object's `__name__` or type. Further objects with the same name get `<NAME 2>`, etc.
    """
    labels_by_id: dict[int, str] = {}
    name_counts = Counter[str]()

    def label_value(value: Any) -> Any:
        if isinstance(value, str) or not codec.encode(value).startswith(b'"<'):
            return value
        if id(value) not in labels_by_id:
            object_name = getattr(value, "__name__", type(value).__name__)
            name_counts[object_name] += 1
            labels_by_id[id(value)] = (
                f"<{object_name}>" if name_counts[object_name] == 1 else f"<{object_name} {name_counts[object_name]}>"
            )
        return labels_by_id[id(value)]

    return [{key: label_value(value) for key, value in overrides.items()} for overrides in point_overrides]


def _build_comparison(
    plan: ComparisonPlan,
    planned_runs: list[_PlannedRun],
    results: dict[str, TrialResult],
    output_directory: Path | None,
) -> Comparison:
    training_histories = {
        planned_run.entry.agent_name: results[planned_run.trial_key].training_history
        for planned_run in planned_runs
        if planned_run.entry.point_index == 0
    }
    return Comparison(
        domain=plan.domain_name,
        rig=plan.rig_name,
        backend=plan.backend_name,
        figures="measured" if plan.is_real else "modelled",
        seeds=plan.seeds,
        points=_build_sweep_points(plan, planned_runs, results),
        swept=plan.swept_keys,
        train_seeds=plan.train_seeds,
        learning={
            agent_name: history for agent_name, history in training_histories.items() if history != TrainingHistory()
        },
        out=str(output_directory) if output_directory else None,
    )


def _build_sweep_points(
    plan: ComparisonPlan, planned_runs: list[_PlannedRun], results: dict[str, TrialResult]
) -> list[SweepPoint]:
    # Indexed by sweep point, agent name, training seed and position in `plan.seeds`.
    metric_summaries: list[dict[str, dict[int | None, list[MetricSummary]]]] = [
        defaultdict(lambda: defaultdict(list)) for _ in plan.point_overrides
    ]
    for entry, _, trial_key in planned_runs:
        metric_summaries[entry.point_index][entry.agent_name][entry.training_seed].append(results[trial_key].metrics)
    return [
        build_sweep_point(
            overrides,
            {
                agent_name: list(summaries_by_training_seed.values())
                for agent_name, summaries_by_training_seed in summaries_by_agent.items()
            },
        )
        for overrides, summaries_by_agent in zip(plan.point_overrides, metric_summaries, strict=True)
    ]


def _build_run_row(
    plan: ComparisonPlan, planned_run: _PlannedRun, point_overrides: list[dict[str, Any]], result: TrialResult
) -> dict[str, Any]:
    """Build the row of `runs.csv` for `planned_run`, from the swept values in `point_overrides` and its `result`."""
    overrides = point_overrides[planned_run.entry.point_index]
    row = {key: overrides[key] for key in plan.swept_keys}
    row["agent"] = planned_run.entry.agent_name
    if plan.train_seeds:
        row["training"] = planned_run.entry.training_seed
    row["seed"] = planned_run.seed
    return row | result.metrics
