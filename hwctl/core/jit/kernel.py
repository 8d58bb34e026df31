"""Decorators that compile hot loops with numba."""

from collections.abc import Callable
from typing import Any, cast

import numba

from hwctl.core.jit.cache import KernelCache, get_cache_directory


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` with numba on first use, and cache the machine code on disk if that is possible."""
    return _compile_function(function)


def no_alloc_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` with numba, without reference counting. `function` must not allocate or return an array."""
    # Reference counting takes most of the time of a small function whose arguments are tuples of arrays.
    return _compile_function(function, _nrt=False)


def _compile_function[F: Callable[..., Any]](function: F, **njit_options: bool) -> F:
    dispatcher = numba.njit(function, error_model="numpy", nogil=True, **njit_options)
    if get_cache_directory() is not None:
        dispatcher._cache = KernelCache(function)  # numba has no public way to select a cache class
    return cast(F, dispatcher)
