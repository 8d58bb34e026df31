"""Cache keys for trial results and checkpoints. A key is invalidated when a file that its run read changes."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from hwctl.core.errors import InputError
from hwctl.core.support.file_access import PRESENT, FileVersions, has_version
from hwctl.execution.sweep.trial import TrialConfig

SUFFIX_SEPARATOR = "+"
_SUFFIX_LENGTH = 16


def omit_fingerprinted_sources(config: TrialConfig, file_versions: FileVersions) -> FileVersions:
    """Return `file_versions` without the source files that the fingerprint of `config` covers.

    Raises:
        InputError: A run imported another version of a source file than the one with which the comparison started.
    """
    expected_versions = config.source_versions
    for path, version in file_versions.items():
        if version != PRESENT and expected_versions.get(path, version) != version:
            raise InputError(f"{path} changed during the comparison, so its runs would use different code")
    return {path: version for path, version in file_versions.items() if path not in expected_versions}


def build_cache_key(base_key: str, config: TrialConfig, file_versions: FileVersions) -> str:
    """Return `base_key` with a hash suffix, or unchanged if `file_versions` is empty.

    The hash covers `file_versions` (the files that a run read), the working directory, and the rig directory and
    source file paths of `config`.
    """
    if not file_versions:
        return base_key
    # With another base directory, the same code could open other files.
    base_paths = [Path.cwd(), config.rig.path.parent.resolve(), *sorted(config.dependencies.source_files)]
    digest = hashlib.sha256(ascii(([*map(str, base_paths)], sorted(file_versions.items()))).encode()).hexdigest()
    return f"{base_key}{SUFFIX_SEPARATOR}{digest[:_SUFFIX_LENGTH]}"


def find_current_key(base_key: str, config: TrialConfig, candidates: Iterable[tuple[str, FileVersions]]) -> str | None:
    """Return the first up-to-date key among the (key, file versions) pairs in `candidates`, or None.

    A key is up to date if its files are unchanged, and `build_cache_key` reproduces it from `base_key` and `config`.
    """
    for cache_key, file_versions in candidates:
        is_unchanged = all(has_version(path, version) for path, version in file_versions.items())
        if is_unchanged and cache_key == build_cache_key(base_key, config, file_versions):
            return cache_key
    return None
