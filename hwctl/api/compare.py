"""Comparison of agents on the same seeds, at each point of a parameter sweep."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from hwctl.api.report import report
from hwctl.api.rigs import RigLike, load_rig
from hwctl.core.config.rig import Rig, RigOverrides
from hwctl.core.config.secrets import redact_sweep_points
from hwctl.core.errors import InputError
from hwctl.core.factory import AgentLike, BackendLike, build_backend, create_agent_factories, get_spec_name
from hwctl.core.results.comparisons import Comparison
from hwctl.core.seeds import check_seed
from hwctl.execution.run_recorder import OutputTarget
from hwctl.execution.runner import ProgressCallback, resolve_horizon
from hwctl.execution.sweep.comparison_runner import ComparisonPlan, run_comparison
from hwctl.execution.sweep.result_store import REPORT_FILE, ResultStore
from hwctl.execution.sweep.trial import SweepEntry, TrialConfig

MAX_POINTS = 10_000
MAX_RUNS = 1_000_000
_SIMULATED_SEED_COUNT = 10
_REAL_SEED_COUNT = 3


def compare(
    rig: RigLike,
    *,
    agents: Sequence[AgentLike] | None = None,
    seeds: int | Sequence[int] | None = None,
    backend: BackendLike = "sim",
    steps: int | None = None,
    duration: str | float | None = None,
    set: RigOverrides | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    train_seeds: int | None = None,
    train_steps: int | None = None,
    out: OutputTarget = None,
    resume: bool = False,
    force: bool = False,
    dask: Any = None,
    progress: ProgressCallback | None = None,
) -> Comparison:
    """Run several agents on the same seeds, and compare their metrics with 95% confidence intervals.

    Simulated runs use all CPU cores once that is estimated to save time. Runs on a real backend are sequential.

    Args:
        rig: The path of a rig file, the name of a built-in rig, or a loaded rig.
        agents: The agents to compare, each in a form that `build_agent` accepts, or one string of comma-separated
            names. Differences are relative to the first. Defaults to the rig's agent, followed by the domain's default
            agent and baselines.
        seeds: A number N, for the seeds 0 to N - 1, or a sequence of distinct seeds. Defaults to 10 seeds, or 3 on a
            real backend.
        backend: A registered backend name, `module:Class`, `file.py:Class` or a `Backend` subclass.
        steps: The number of steps in each run. It cannot be combined with `duration`.
        duration: The length of each run, in seconds or as a string such as `"90s"`, `"10m"` or `"2h"`. Without `steps`
            and `duration`, the length is chosen as in `run`.
        set: Overrides of rig values, by dotted key. An `agent.KEY` override applies to each agent with that option.
        sweep: The values to try for each dotted key. The comparison is repeated for every combination of them.
        train_seeds: The number of training seeds. Each learner without `@FILE` is first trained from scratch once per
            training seed, so that the intervals include the variance of training. By default, no agent is trained.
        train_steps: The number of environment steps in each training. Defaults to 1,000,000, and requires
            `train_seeds`.
        out: The directory for the results, CSV tables and HTML report, or True for a new directory under `runs/`. By
            default, nothing is written.
        resume: Whether to reuse the results that are stored in `out`. If `out` is not a path, the latest unfinished
            directory under `runs/` for this rig and backend is used. A result is reused only if its rig, options, seed,
            code and input files are unchanged.
        force: Whether to overwrite a comparison that `out` already contains.
        dask: The address of a Dask scheduler, or a `distributed.Client`, on whose workers to execute the runs. It
            requires the `dask` extra and a simulated backend.
        progress: A callback that receives the completed fraction of the work, from 0 to 1.

    Returns:
        For each sweep point, the mean metrics of every agent and their paired differences from the first agent.

    Raises:
        InputError: An argument or the rig is invalid, the comparison exceeds 10,000 points or 1,000,000 runs, `out`
            already contains a comparison and neither `resume` nor `force` is true, `out` is in use by another
            command, there is nothing to resume, or a source file changed during the comparison.
        AgentError: An agent raised an exception.
        ActionError: An agent returned an invalid action.
        BackendError: The backend or the Dask cluster failed or is unreachable, or a Dask worker lacks a file.
    """
    sweep = sweep or {}
    point_overrides = _expand_sweep(set or {}, sweep)
    _check_swept_keys(sweep, has_run_length=steps is not None or duration is not None)
    point_rigs = [load_rig(rig, overrides) for overrides in point_overrides]

    # These backends are never started. They validate each point before the first run, and say how it can be run.
    point_backends = [build_backend(point_rig, backend) for point_rig in point_rigs]
    for point_backend in point_backends:
        point_backend.prepare()
        resolve_horizon(point_backend, steps, duration)
    is_real = any(point_backend.real for point_backend in point_backends)
    is_exclusive = is_real or any(point_backend.exclusive for point_backend in point_backends)
    backend_name = get_spec_name(backend)
    if dask is not None and is_exclusive:
        raise InputError(f"the backend {backend_name} supports only one run at a time, so it cannot use Dask; use sim")

    sweep_entries = [
        SweepEntry(point_index, get_spec_name(agent), TrialConfig(agent_rig, agent, backend, steps, duration))
        for point_index, point_rig in enumerate(point_rigs)
        for agent, agent_rig in _iter_agent_rigs(point_rig, agents)
    ]
    if seeds is None:
        seeds = _REAL_SEED_COUNT if is_real else _SIMULATED_SEED_COUNT
    comparison_plan = ComparisonPlan(
        domain_name=point_rigs[0].domain.name,
        rig_name=point_rigs[0].path.stem,
        backend_name=backend_name,
        is_real=is_real,
        is_exclusive=is_exclusive,
        swept_keys=list(sweep),
        point_overrides=redact_sweep_points(point_overrides, list(sweep)),
        entries=sweep_entries,
        seeds=_resolve_seeds(seeds, runs_per_seed=len(sweep_entries) * (train_seeds or 1)),
        train_seeds=train_seeds,
        train_steps=train_steps,
    )
    with ResultStore(out, f"{comparison_plan.rig_name}-{backend_name}-compare", resume, force) as result_store:
        comparison = run_comparison(comparison_plan, result_store, dask, progress or (lambda fraction: None))
        if result_store.directory:
            report(comparison, out=result_store.directory / REPORT_FILE, force=True)
    return comparison


def _expand_sweep(overrides: RigOverrides, sweep: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Return one dict of rig overrides per combination of the swept values. Each dict includes `overrides`."""
    values_by_key = {}
    for swept_key, swept_values in sweep.items():
        is_collection = isinstance(swept_values, Iterable) and not isinstance(swept_values, str)
        values_by_key[swept_key] = list(swept_values) if is_collection else []
        if swept_key in overrides or not values_by_key[swept_key]:
            raise InputError(
                f'the swept key "{swept_key}" needs a list of one or more values, and must not also be set'
            )
    point_count = math.prod(map(len, values_by_key.values()))
    if point_count > MAX_POINTS:
        raise InputError(f"the sweep has {point_count:,} points, and the limit is {MAX_POINTS:,}")
    return [
        {**overrides, **dict(zip(values_by_key, value_combination, strict=True))}
        for value_combination in product(*values_by_key.values())
    ]


def _check_swept_keys(swept_keys: Iterable[str], has_run_length: bool) -> None:
    """Check that sweeping each of `swept_keys` would have an effect.

    Args:
        swept_keys: The dotted rig keys to sweep.
        has_run_length: Whether the caller passed `steps` or `duration`, which override the rig's `[run]` table.

    Raises:
        InputError: A key is `agent.name`. A `run.*` key is also rejected if `has_run_length` is true.
    """
    for swept_key in swept_keys:
        if swept_key == "agent.name":
            raise InputError(f'sweeping "{swept_key}" would have no effect; list the agents to compare instead')
        if has_run_length and swept_key.partition(".")[0] == "run":
            raise InputError(f'sweeping "{swept_key}" would have no effect; omit steps and duration')


def _iter_agent_rigs(rig: Rig, agents: Sequence[AgentLike] | None) -> Iterator[tuple[AgentLike, Rig]]:
    """Yield an (agent, rig) pair for each of `agents`.

    Each rig is a copy of `rig` that keeps an `agent.KEY` override only if the agent has an option named KEY.
    If `agents` is a string, it is split at commas. If it is None, it defaults to `rig.agent` and `rig.domain.agents`.

    Raises:
        InputError: There are no agents, or one is invalid or repeated.
    """
    agent_specs: list[AgentLike]
    if agents is None:
        agent_specs = list(dict.fromkeys([rig.agent, *rig.domain.agents]))
    elif isinstance(agents, str):
        agent_specs = [agent_name.strip() for agent_name in agents.split(",") if agent_name.strip()]
    else:
        agent_specs = list(agents)
    agent_names = [get_spec_name(agent_spec) for agent_spec in agent_specs]
    agent_factories = create_agent_factories(rig, agent_specs)
    if not agent_names or len(set(agent_names)) < len(agent_names):
        raise InputError(f'the agents to compare are "{", ".join(agent_names)}"; expected one or more, each named once')
    for agent_spec, agent_factory in zip(agent_specs, agent_factories, strict=True):
        accepted_overrides = {
            key: value for key, value in rig.agent_settings.items() if hasattr(agent_factory.options, key)
        }
        yield agent_spec, dataclasses.replace(rig, agent_settings=accepted_overrides)


def _resolve_seeds(seeds: int | Sequence[int], runs_per_seed: int) -> list[int]:
    """Return `seeds` as a list. A count N gives the seeds 0 to N - 1.

    Raises:
        InputError: There are no seeds, one is invalid or repeated, or their count * `runs_per_seed` exceeds MAX_RUNS.
    """
    # The count is capped so that a huge one fails the limit check without allocating a huge list.
    seed_list = list(seeds if isinstance(seeds, Iterable) else range(min(seeds, MAX_RUNS + 1)))
    if len(seed_list) * runs_per_seed > MAX_RUNS:
        raise InputError(f"the comparison exceeds the limit of {MAX_RUNS:,} runs")
    for seed in seed_list:
        check_seed(seed)
    if not seed_list or len(set(seed_list)) < len(seed_list):
        raise InputError("a comparison needs at least one seed, and the seeds must be distinct")
    return [int(seed) for seed in seed_list]
