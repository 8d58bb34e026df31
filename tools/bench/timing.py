"""Timing of function calls for the benchmarks."""

from collections.abc import Callable
from statistics import median
from time import perf_counter


def time_call[T](function: Callable[[], T], repeats: int = 1) -> tuple[T, float]:
    """Call `function` `repeats` times, and return its last result and the median duration in seconds."""
    times_s = []
    for _ in range(repeats):
        started_s = perf_counter()
        result = function()
        times_s.append(perf_counter() - started_s)
    return result, median(times_s)
