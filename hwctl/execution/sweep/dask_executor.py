"""Execution of trials on a Dask cluster."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

from hwctl.core import registry
from hwctl.core.errors import BackendError, InputError
from hwctl.execution.sweep.trial import Trial, TrialResult
from hwctl.execution.sweep.trial_bundle import BundledTrialError, TrialBundle

try:
    from dask import delayed
    from distributed import Client, KilledWorker, as_completed
    from distributed.client import FutureCancelledError
except ModuleNotFoundError as error:
    raise registry.make_missing_package_error("a comparison on Dask", error, ["dask"]) from None

CONNECT_TIMEOUT_S = 10.0
FIRST_WORKER_TIMEOUT_S = 120.0


def run_trials_on_dask(trials: Sequence[Trial], cluster: Any) -> Generator[tuple[int, TrialResult]]:
    """Execute trials on a Dask cluster. Dask reschedules the trials of a worker that is lost.

    A trial runs in this process instead if the worker's copy of its code differs from the code that is loaded here.

    Args:
        trials: The trials to execute.
        cluster: The address of a Dask scheduler, or a `distributed.Client`.

    Yields:
        The index in `trials` and the result of each trial, in order of completion.

    Raises:
        InputError: `cluster` is not a valid address, or a trial's files exceed the size limit.
        BackendError: The cluster is unreachable or has no workers, a worker has another version of hwctl, a trial
            killed every worker that ran it, or a worker lacks a file that a trial reads.
    """
    with ExitStack() as exit_stack:
        client = cluster if isinstance(cluster, Client) else exit_stack.enter_context(_connect_client(cluster))
        _check_workers(client)
        configs_by_id = {id(trial.config): trial.config for trial in trials}
        bundles_by_config_id = {
            config_id: TrialBundle.from_config(config) for config_id, config in configs_by_id.items()
        }
        futures = client.compute(_build_tasks(trials, bundles_by_config_id), optimize_graph=False)
        trial_index_by_key = {future.key: trial_index for trial_index, future in enumerate(futures)}
        try:
            for future in as_completed(futures, loop=client.loop):
                trial_index = trial_index_by_key[future.key]
                trial = trials[trial_index]
                yield trial_index, _fetch_result(future, bundles_by_config_id[id(trial.config)]) or trial.run()
        except KilledWorker:
            raise BackendError("a run killed every Dask worker that executed it; it may need more memory") from None
        except (FutureCancelledError, OSError) as error:
            raise BackendError(f"the connection to the Dask cluster was lost: {error}") from None
        finally:
            for future in futures:
                future.release()


def _build_tasks(trials: Sequence[Trial], bundles_by_config_id: dict[int, TrialBundle]) -> list[Any]:
    """Build one Dask task for each of `trials`. `bundles_by_config_id` is keyed by `id(trial.config)`."""
    # Each bundle is the result of a task, which the scheduler can recompute. Scattered data is lost with its worker.
    bundle_tasks = {
        config_id: delayed(_return_bundle)(delayed(bundle, traverse=False))
        for config_id, bundle in bundles_by_config_id.items()
    }
    return [
        delayed(TrialBundle.run_trial)(bundle_tasks[id(trial.config)], trial.seed, trial.budget_fraction)
        for trial in trials
    ]


def _fetch_result(future: Any, bundle: TrialBundle) -> TrialResult | None:
    """Return the result of `future`, or None if the worker could not reproduce the caller's code from `bundle`.

    A trial's error is re-raised. BackendError is raised first if a file that the worker read differs on this machine.
    """
    try:
        result: TrialResult | None = future.result()
    except BundledTrialError as failure:
        bundle.check_worker_files(failure.file_versions)
        raise failure.error from failure.error.__cause__
    if result:
        bundle.check_worker_files(result.files)
    return result


def _return_bundle(bundle: TrialBundle) -> TrialBundle:
    return bundle


def _connect_client(scheduler_address: Any) -> Any:
    try:
        return Client(scheduler_address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise InputError(
            f'"{scheduler_address}" is not a Dask scheduler address, such as tcp://host:8786: {error}'
        ) from None
    except OSError:
        raise BackendError(
            f"no Dask scheduler responded at {scheduler_address} within {CONNECT_TIMEOUT_S:g} s"
        ) from None


def _check_workers(client: Any) -> None:
    """Wait for the first Dask worker. Raise BackendError on timeout, or if a worker's hwctl version differs."""

    def get_installed_version() -> str:  # A nested function is pickled by value, so it also runs without hwctl.
        from importlib.metadata import distributions

        return next((distribution.version for distribution in distributions(name="hwctl")), "none")

    try:
        client.wait_for_workers(1, FIRST_WORKER_TIMEOUT_S)
    except TimeoutError:
        raise BackendError(f"no worker joined the Dask scheduler within {FIRST_WORKER_TIMEOUT_S:g} s") from None
    local_version = version("hwctl")
    for worker_address, worker_version in client.run(get_installed_version, on_error="ignore").items():
        if worker_version != local_version:
            raise BackendError(
                f"the Dask worker {worker_address} has hwctl {worker_version}; "
                f"install {local_version} to match this machine"
            )
