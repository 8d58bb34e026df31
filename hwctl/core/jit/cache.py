"""The on-disk cache of compiled kernels. A cache that is damaged or unwritable causes recompilation, never an error."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import numba
from numba.core import caching

_KERNEL_LAYERS = ("core", "domains", "backends", "agents", "gym")
"""The packages that define kernels or the constants that kernels read."""


def list_kernel_sources() -> list[Path]:
    """Return the sorted paths of all Python files in `_KERNEL_LAYERS`, the packages that numba kernels depend on."""
    package_directory = Path(__file__).parents[2]
    return sorted(path for package_name in _KERNEL_LAYERS for path in (package_directory / package_name).rglob("*.py"))


@cache
def get_cache_directory() -> Path | None:
    """Return the directory for compiled kernels, `ROOT/hwctl/HASH`.

    HASH is a digest of the files from `list_kernel_sources`. ROOT is the first available of numba's `CACHE_DIR`,
    `$XDG_CACHE_HOME` and `~/.cache`. If none is available, the result is None.
    """
    try:
        cache_root = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    except RuntimeError:
        return None
    # numba does not detect an edit to a function or constant in another file, so any edit changes the directory.
    source_digest = hashlib.sha256(
        b"".join(source_path.read_bytes() for source_path in list_kernel_sources())
    ).hexdigest()[:16]
    return Path(cache_root, "hwctl", source_digest).absolute()


class _Locator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """A numba cache locator that puts each source file's kernels in a subdirectory of `get_cache_directory()`.

    Unlike numba's own locators, it does not require the directory to exist or be writable.
    """

    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        super().__init__(function, source_path)
        self._directory = f"{get_cache_directory()}/{self.get_suitable_cache_subpath(source_path)}"

    @classmethod
    def from_function(cls, function: Callable[..., Any], source_path: str) -> Self:
        return cls(function, source_path)

    def get_cache_path(self) -> str:
        return self._directory


class _CacheImplementation(caching.CompileResultCacheImpl):  # type: ignore[misc]
    # numba's own locators fall back to `__pycache__`, where an edit in another file would leave stale code.
    _locator_classes = (_Locator,)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """The cache of one kernel's machine code, in `get_cache_directory()`."""

    _impl_class = _CacheImplementation

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Load the cached machine code for `signature` and `target_context`.

        If loading raises an exception, this kernel's cache files are deleted as damaged.

        Returns:
            The compile result, or None if the kernel must be compiled.
        """
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling a damaged file can raise any exception
            self._delete_files()
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        """Write `compile_result` to the cache under `signature`. Any OSError, such as a full disk, is ignored."""
        with suppress(OSError):
            super().save_overload(signature, compile_result)

    def _delete_files(self) -> None:
        """Delete this kernel's index and data files. If that fails, disable its cache for this process."""
        try:
            for path in Path(self.cache_path).glob(f"{self._impl.filename_base}.*nb[ic]"):
                path.unlink(missing_ok=True)
        except OSError:
            self.disable()
