"""Execution of trials on this machine, in this process or in a process pool."""

import os
from collections.abc import Generator, Sequence
from contextlib import chdir
from functools import lru_cache
from pathlib import Path
from time import monotonic
from typing import NamedTuple
from uuid import UUID, uuid4

from hwctl.core.support import user_modules
from hwctl.core.support.parent_monitor import exit_with_parent
from hwctl.execution.sweep.trial import CodeDigest, Trial, TrialResult

_PARALLEL_THRESHOLD_S = 5.0
"""The estimated remaining time above which a process pool is used. Its workers take 1 to 2 s to start."""


class _WorkerRequest(NamedTuple):
    """A trial to run in a worker process, with the calling process's state that the worker must reproduce."""

    caller_pid: int
    working_directory: Path
    import_directories: list[Path]
    comparison_id: UUID
    code_digest: CodeDigest
    """The caller's `TrialConfig.compute_code_digest()`, which detects a worker that imported different code."""
    trial_index: int
    trial: Trial


def run_trials_locally(trials: Sequence[Trial], allow_parallel: bool) -> Generator[tuple[int, TrialResult]]:
    """Execute trials in this process, and switch to a process pool once that is estimated to save time.

    Args:
        trials: The trials to execute.
        allow_parallel: Whether a process pool may be used. If true, the pool takes over once the remaining trials are
            estimated to need more than `_PARALLEL_THRESHOLD_S` seconds.

    Yields:
        The index in `trials` and the result of each trial, in order of completion.
    """
    elapsed_s = 0.0
    timed_trial_count = 0
    for trial_index, trial in enumerate(trials):
        if allow_parallel and timed_trial_count:
            estimated_remaining_s = elapsed_s / timed_trial_count * (len(trials) - trial_index)
            if estimated_remaining_s > _PARALLEL_THRESHOLD_S:
                yield from _run_in_process_pool(trials, start_index=trial_index)
                return
        started_s = monotonic()
        yield trial_index, trial.run()
        if trial_index > 0:  # The first trial also loads the compiled code, so its duration is not representative.
            elapsed_s += monotonic() - started_s
            timed_trial_count += 1


def _run_in_process_pool(trials: Sequence[Trial], start_index: int) -> Generator[tuple[int, TrialResult]]:
    from joblib import Parallel, delayed

    comparison_id = uuid4()
    import_directories = user_modules.list_import_directories()
    configs_by_id = {id(trial.config): trial.config for trial in trials[start_index:]}
    code_digests = {config_id: config.compute_code_digest() for config_id, config in configs_by_id.items()}
    requests = [
        _WorkerRequest(
            os.getpid(),
            Path.cwd(),
            import_directories,
            comparison_id,
            code_digests[id(trials[trial_index].config)],
            trial_index,
            trials[trial_index],
        )
        for trial_index in range(start_index, len(trials))
    ]
    code_mismatch_indices = []
    for trial_index, result in Parallel(n_jobs=-1, return_as="generator_unordered")(
        map(delayed(_run_in_worker), requests)
    ):
        if result is None:
            code_mismatch_indices.append(trial_index)
        else:
            yield trial_index, result
    for trial_index in code_mismatch_indices:
        yield trial_index, trials[trial_index].run()


def _run_in_worker(request: _WorkerRequest) -> tuple[int, TrialResult | None]:
    """Run the trial of `request` in this worker process, unless the worker's code does not match `code_digest`.

    Returns:
        The trial's index, and its result or None if it was not run.
    """
    if os.getppid() == request.caller_pid:
        exit_with_parent(request.caller_pid)
    with chdir(request.working_directory):  # A reused worker is still in the directory in which it was started.
        user_modules.register_import_directories(request.import_directories)
        _refresh_modules_once(request.comparison_id)
        if not request.trial.config.matches_code_digest(request.code_digest):
            return request.trial_index, None
        return request.trial_index, request.trial.run()


@lru_cache(maxsize=1)
def _refresh_modules_once(comparison_id: UUID) -> None:
    """Unload a reused worker's user modules if any of their files changed. It runs once per `comparison_id`."""
    user_modules.refresh_modules()
