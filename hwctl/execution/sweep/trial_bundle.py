"""Packaging of a trial configuration with its files, for a worker that shares no file system with the caller."""

import dataclasses
import importlib
import os
import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import cloudpickle
from msgspec.structs import replace

from hwctl.core.config.file_references import map_file_references
from hwctl.core.errors import BackendError, HwctlError, InputError
from hwctl.core.support import user_modules
from hwctl.core.support.file_access import MISSING, FileAccessLog, FileVersions, has_version
from hwctl.execution.sweep.trial import CodeDigest, Trial, TrialConfig, TrialResult

MAX_BUNDLE_BYTES = 256_000_000
_PROCESS_STATE_LOCK = threading.Lock()
"""The lock that serialises trials, since the working directory, `sys.modules` and library seeds are process-wide."""
_MACHINE_CONFIG_DIRECTORY = "/etc/"
"""Libraries read files here that normally differ between machines."""
_RIG_FIELDS_WITH_PATHS = ("workload", "backend_options", "agent_options", "agent_settings")


class BundledTrialError(Exception):
    """A wrapper for the `error` of a trial on a Dask worker, with the `file_versions` that the trial had read."""

    def __init__(self, error: HwctlError, file_versions: FileVersions) -> None:
        super().__init__(error, file_versions)
        self.error = error
        self.file_versions = file_versions


@dataclasses.dataclass(frozen=True)
class TrialBundle:
    """A pickled `TrialConfig` with the contents of the files that it needs, for sending to a Dask worker.

    All paths are the absolute paths on the machine that created the bundle.
    """

    pickled_config: bytes
    """The `TrialConfig`. It stays pickled until the files are extracted, since they may define its classes."""
    files: dict[Path, bytes]
    """The content of each file, by path."""
    import_roots: Sequence[Path]
    """The directories to add to `sys.path`."""
    caller_import_directories: list[Path]
    """The directories that hwctl added to the caller's `sys.path`. A worker started by the caller inherits them."""
    working_directory: Path
    rig_directory: Path
    code_digest: CodeDigest
    """The caller's `TrialConfig.compute_code_digest()`, which detects a worker that imported different code."""

    @classmethod
    def from_config(cls, config: TrialConfig) -> Self:
        """Bundle `config` with its file dependencies. Raise InputError if they exceed MAX_BUNDLE_BYTES."""
        dependencies = config.dependencies
        sizes_bytes = {path: path.stat().st_size for path in dependencies.files}
        if sum(sizes_bytes.values()) > MAX_BUNDLE_BYTES:
            largest_path = max(sizes_bytes, key=lambda path: sizes_bytes[path])
            raise InputError(
                f"the files of a run exceed the limit of {MAX_BUNDLE_BYTES // 10**6} MB; the largest is {largest_path}"
            )
        return cls(
            pickled_config=cloudpickle.dumps(config),
            files={path: path.read_bytes() for path in dependencies.files},
            import_roots=sorted(dependencies.import_roots),
            caller_import_directories=user_modules.list_import_directories(),
            working_directory=Path.cwd(),
            rig_directory=config.rig.path.parent.resolve(),
            code_digest=config.compute_code_digest(ignore_absolute_paths=True),
        )

    def run_trial(self, seed: int, budget_fraction: float) -> TrialResult | None:
        """Extract the files to a temporary directory, and run the trial there.

        Args:
            seed: The random seed of the run.
            budget_fraction: The fraction, from 0 to 1, that this trial may spend of each spending limit in the agent's
                or backend's options, such as `max_qpu_s`.

        Returns:
            The result, with the caller's paths, or None if the files do not reproduce the code that the caller loaded.

        Raises:
            BundledTrialError: The trial failed.
        """
        with _PROCESS_STATE_LOCK, TemporaryDirectory(prefix="hwctl-") as temporary_directory:
            extraction_root = Path(temporary_directory).resolve()
            self._extract_files(extraction_root)
            with (
                chdir(_rebase_path(self.working_directory, extraction_root)),
                _use_import_roots(self.import_roots, extraction_root),
            ):
                user_modules.register_import_directories(self.caller_import_directories)
                user_modules.refresh_modules()
                access_log = FileAccessLog()
                try:
                    with access_log:
                        config = self._load_config(extraction_root)
                        if not config.matches_code_digest(self.code_digest):
                            return None
                        result = Trial(config, seed, budget_fraction).run()
                except HwctlError as error:
                    raise BundledTrialError(error, _restore_paths(access_log.versions, extraction_root)) from error
                except OSError as error:  # The module of a pickled class reads a file on import.
                    raise BundledTrialError(
                        BackendError(str(error)), _restore_paths(access_log.versions, extraction_root)
                    ) from error
                return replace(result, files=_restore_paths(result.files, extraction_root))

    def check_worker_files(self, file_versions: FileVersions) -> None:
        """Compare `file_versions`, the files that a worker read, with the files on this machine.

        Bundled files, files under `/etc/` and files that do not exist on this machine are not compared.

        Raises:
            BackendError: The worker lacks a file, or has a different version of it.
        """
        for path, version in sorted(file_versions.items(), key=lambda item: item[1] != MISSING):
            is_exempt = Path(os.path.normpath(path)) in self.files or path.startswith(_MACHINE_CONFIG_DIRECTORY)
            if is_exempt or has_version(path, version) or not Path(path).exists():
                continue
            mismatch_phrase = "lacks" if version == MISSING else "has a different version of"
            raise BackendError(
                f"a run reads {os.path.normpath(path)}, but the Dask worker {mismatch_phrase} it; to send a file "
                "to the workers, name it in an option, or in one string literal relative to the source file"
            )

    def _extract_files(self, extraction_root: Path) -> None:
        """Recreate the bundled files and their directory structure under `extraction_root`."""
        for directory in (self.working_directory, self.rig_directory, *(path.parent for path in self.files)):
            _rebase_path(directory, extraction_root).mkdir(parents=True, exist_ok=True)
        for path, content in self.files.items():
            _rebase_path(path, extraction_root).write_bytes(content)

    def _load_config(self, extraction_root: Path) -> TrialConfig:
        """Unpickle the configuration, and point its paths at the copies under `extraction_root`."""
        config: TrialConfig = pickle.loads(self.pickled_config)
        rig_path = _rebase_path(self.rig_directory, extraction_root) / config.rig.path.name
        rebase_references = partial(
            map_file_references,
            is_file=self._is_bundled_absolute_path,
            transform=partial(_rebase_path, root=extraction_root),
        )
        rig_fields = {
            field_name: rebase_references(getattr(config.rig, field_name), field_name)
            for field_name in _RIG_FIELDS_WITH_PATHS
        }
        rig_fields["agent"] = rebase_references(config.rig.agent, "agent.name")
        backend_spec = rebase_references(config.backend, "backend")
        backend_options = rig_fields["backend_options"]
        if isinstance(backend_spec, str) and config.backend in backend_options:
            backend_options[backend_spec] = backend_options[config.backend]
        return dataclasses.replace(
            config,
            rig=dataclasses.replace(config.rig, path=rig_path, **rig_fields),
            agent=rebase_references(config.agent, "agent.name"),
            backend=backend_spec,
            checkpoint=_rebase_path(self.working_directory / config.checkpoint, extraction_root)
            if config.checkpoint
            else None,
        )

    def _is_bundled_absolute_path(self, path: Path) -> bool:
        return Path(os.path.normpath(path)) in self.files


def _restore_paths(file_versions: FileVersions, extraction_root: Path) -> FileVersions:
    """Return `file_versions` with each path under `extraction_root` replaced by the caller's path."""
    return {path.removeprefix(str(extraction_root)): version for path, version in file_versions.items()}


def _rebase_path(path: Path, root: Path) -> Path:
    """Return the absolute `path` with its anchor replaced by `root`. A relative path is unchanged."""
    return root.joinpath(*path.parts[1:]) if path.is_absolute() else path


@contextmanager
def _use_import_roots(import_roots: Sequence[Path], extraction_root: Path) -> Iterator[None]:
    """Prepend the copies of `import_roots` under `extraction_root` to `sys.path` during a `with` block.

    On exit, remove those entries, and unload every module that was imported from under `extraction_root`.
    """
    sys.path[:0] = [str(_rebase_path(import_root, extraction_root)) for import_root in import_roots]
    importlib.invalidate_caches()
    try:
        yield
    finally:
        user_modules.unload_directory(extraction_root)  # The next bundle may contain other versions of the modules.
