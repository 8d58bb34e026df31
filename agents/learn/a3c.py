"""Asynchronous advantage actor-critic (Mnih et al., 2016).

Each worker is a process with its own episodes and its own copy of the network. It applies each gradient to the shared
weights immediately, without a lock, and then copies those weights. The update is the same as in A2C. The workers share
Adam's moments, where the paper shares RMSProp's.
"""

import os
import shutil
import signal
import tempfile
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial
from pathlib import Path
from typing import Literal

import loky
import numpy as np
import torch
from torch import Tensor, nn

from hwctl.agents.learn.a2c import a2c
from hwctl.agents.learn.optimizer import SHARED_ROW_COUNT, SHARED_WEIGHTS_ROW, flatten_parameters
from hwctl.agents.learn.settings import A3c
from hwctl.core.budget import Budget
from hwctl.core.jit.arrays import IntArray
from hwctl.core.support.parent_monitor import exit_with_parent
from hwctl.core.training.problem import ProblemFactory

# The layout of the shared counters: a stop flag, then one step count for each worker.
_STOP_FLAG_INDEX = 0
_FIRST_WORKER_INDEX = 1
_POLL_INTERVAL_S = 0.05


def a3c(network: nn.Module, problems: ProblemFactory, settings: A3c, budget: Budget, seed: int) -> Generator[int]:
    """Train `network` in place with A2C in `settings.workers` processes, until the caller closes the generator.

    The workers update the shared weights in no fixed order, so a seed does not reproduce a training.

    Args:
        network: A module that maps `Choices` to a `NetworkOutput`. It is pickled for the workers.
        problems: A function that creates a `Problem` with the given number of parallel episodes. It is also pickled.
        settings: The hyperparameters.
        budget: The training budget. Each worker has a copy, and stops when that is exhausted.
        seed: The seed from which the workers' seeds are drawn.

    Yields:
        The number of environment steps since the previous yield, about every 50 ms. It can be zero.

    Raises:
        FloatingPointError: A worker's gradient is not finite. Any other exception in a worker is also raised here.
    """
    _, flat_weights = flatten_parameters(network)
    worker_seeds = np.random.default_rng(seed).integers(2**63, size=settings.workers).tolist()
    with (
        tempfile.TemporaryDirectory(prefix="hwctl-a3c-") as directory_name,
        loky.ProcessPoolExecutor(
            settings.workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)
        ) as pool,
    ):
        shared_directory = Path(directory_name)
        shared_state, shared_counters = _map_shared_files(shared_directory, "w+", len(flat_weights), settings.workers)
        shared_state[SHARED_WEIGHTS_ROW] = flat_weights
        common_arguments = (network, problems, settings, budget, shared_directory, os.getpid())
        worker_futures = [
            pool.submit(_run_worker, *common_arguments, counter_index, worker_seed)
            for counter_index, worker_seed in enumerate(worker_seeds, _FIRST_WORKER_INDEX)
        ]
        reported_step_count = 0
        try:
            while True:
                for future in wait(worker_futures, _POLL_INTERVAL_S, FIRST_COMPLETED).done:
                    future.result()  # raises the worker's exception, if it had one
                total_step_count = int(shared_counters[_FIRST_WORKER_INDEX:].sum())
                flat_weights.copy_(shared_state[SHARED_WEIGHTS_ROW])
                yield total_step_count - reported_step_count
                reported_step_count = total_step_count
        finally:
            shared_counters[_STOP_FLAG_INDEX] = 1


def _run_worker(
    network: nn.Module,
    problems: ProblemFactory,
    settings: A3c,
    budget: Budget,
    shared_directory: Path,
    parent_pid: int,
    counter_index: int,
    seed: int,
) -> None:
    # A parent that was killed cannot delete the shared files.
    exit_with_parent(parent_pid, partial(shutil.rmtree, shared_directory, ignore_errors=True))
    torch.set_num_threads(1)
    _, flat_weights = flatten_parameters(network)
    shared_state, shared_counters = _map_shared_files(shared_directory, "r+", len(flat_weights), settings.workers)
    for step_count in a2c(network, problems, settings, budget, seed, shared_state):
        shared_counters[counter_index] += step_count
        budget.spent_steps = int(shared_counters[_FIRST_WORKER_INDEX:].sum())
        if shared_counters[_STOP_FLAG_INDEX] or budget.fraction == 1:
            return


def _map_shared_files(
    directory: Path, mode: Literal["w+", "r+"], weight_count: int, worker_count: int
) -> tuple[Tensor, IntArray]:
    """Memory-map the files in `directory` that A3C's workers share. `mode` "w+" creates them, and "r+" opens them.

    Returns:
        The optimiser state, with `weight_count` columns, and the counters: a stop flag, then each worker's step count.
    """
    shared_state = np.memmap(directory / "weights", np.float32, mode, shape=(SHARED_ROW_COUNT, weight_count))
    shared_counters = np.memmap(directory / "counters", np.int64, mode, shape=(_FIRST_WORKER_INDEX + worker_count,))
    return torch.from_numpy(shared_state), shared_counters
