"""Recording of the files that Python code reads, so that a later change to one of them can be detected."""

import hashlib
import os
import stat
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from importlib.util import source_from_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Self

type FileVersions = dict[str, str]
"""The version of each file, by absolute path. A path that ends in a separator stands for a directory's listing."""

MISSING = "missing"
"""The version of a path that does not exist."""
PRESENT = "present"
"""The version of a path that exists, and whose content was not read."""

_MAX_HASHED_BYTES = 64_000_000
"""The version of a larger file is its size and modification time."""
_TIMESTAMP_RESOLUTION_S = 2.0
"""The coarsest resolution of common file systems. A file this recent can change again with the same timestamp."""
_SYSTEM_DIRECTORIES = ("/dev", "/proc", "/sys", "/usr/lib", "/usr/share")
_INSTALLATION_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages", "__pycache__"})
_CACHE_SUFFIXES = (".pyc", ".nbc", ".nbi")
"""The suffixes of Python's and numba's compiled code."""
_IMPORT_MODULE_PREFIXES = ("importlib._bootstrap", "_frozen_importlib", "importlib.metadata")
_AUDIT_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "sqlite3.connect"})
_MONITORING_TOOL_IDS = (3, 4)
"""The `sys.monitoring` identifiers that are not reserved for debuggers, coverage, profilers or optimisers."""

_active_logs: list[FileAccessLog] = []
_files_by_module: dict[str, FileVersions] = {}
"""The files that each user module has read, by `get_module_key`. A module may keep their content between calls."""
_written_paths_by_module: dict[str, set[str]] = {}
"""The files that each user module has opened for writing. They may stay open, even after the module is unloaded."""
_thread_state = threading.local()


class FileAccessLog:
    """A context manager that records the user files that any thread of this process reads while it is active.

    It observes opened files, listed directories and existence checks. It cannot observe native code or subprocesses.
    """

    def __init__(self) -> None:
        self.versions: FileVersions = {}
        """The version that each file had when it was first read."""
        self.written_paths: set[str] = set()
        self._created_paths: set[str] = set()
        """The paths whose entire content was written while the log was active, so that they are not inputs."""
        self._entry_frame: FrameType | None = None

    def __enter__(self) -> Self:
        _install_hooks()
        self._entry_frame = sys._getframe(1)
        _active_logs.append(self)
        return self

    def __exit__(self, *exception_info: object) -> None:
        _active_logs.remove(self)
        self._entry_frame = None


def is_recording() -> bool:
    """Return whether a `FileAccessLog` is active."""
    return bool(_active_logs)


def is_user_path(path: str) -> bool:
    """Return whether the absolute `path` is outside Python, installed packages, hwctl, code caches and the OS."""
    if path.startswith(_list_installation_prefixes()) or path.endswith(_CACHE_SUFFIXES):
        return False
    return _INSTALLATION_DIRECTORY_NAMES.isdisjoint(path.split(os.sep))  # noqa: PTH206


def get_module_key(namespace: dict[str, Any]) -> str | None:
    """Return the source path of the user module with the globals `namespace`, or its name if it has no file.

    Returns:
        None for a module that belongs to hwctl, Python or an installed package.
    """
    module_name = str(namespace.get("__name__"))
    if module_file := namespace.get("__file__"):
        source_path = os.path.abspath(module_file)  # noqa: PTH100
        return source_path if is_user_path(source_path) else None
    return (
        None if module_name.partition(".")[0] in sys.stdlib_module_names or namespace.get("__spec__") else module_name
    )


@contextmanager
def suspend_recording() -> Iterator[None]:
    """Stop every `FileAccessLog` from recording this thread's file accesses until the `with` block exits."""
    was_suspended = getattr(_thread_state, "is_suspended", False)
    _thread_state.is_suspended = True
    try:
        yield
    finally:
        _thread_state.is_suspended = was_suspended


@suspend_recording()
def get_file_version(path: str) -> str:
    """Compute a string that identifies the current content of `path`.

    Returns:
        The SHA-256 digest of the file, or of the directory's entry names if `path` ends in a separator. A file over
        64 MB gives its size and modification time instead. Any other path gives `PRESENT`, or `MISSING` if it does not
        exist or cannot be read.
    """
    try:
        if path.endswith(os.sep):
            entry_names = sorted(set(os.listdir(path)) - {"__pycache__"})  # noqa: PTH208
            return hashlib.sha256(os.fsencode("/".join(entry_names))).hexdigest()
        file_stat = Path(path).stat()
        if not stat.S_ISREG(file_stat.st_mode):  # Reading a pipe would consume its data.
            return PRESENT
        if file_stat.st_size > _MAX_HASHED_BYTES:
            return f"{file_stat.st_size}-{file_stat.st_mtime_ns}"
        is_recently_changed = time.time() - file_stat.st_ctime < _TIMESTAMP_RESOLUTION_S
        hash_file = _hash_file.__wrapped__ if is_recently_changed else _hash_file
        return hash_file(path, (file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns))
    except OSError, ValueError:
        return MISSING


def has_version(path: str, version: str) -> bool:
    """Return whether `path` is still at `version`. Any readable path satisfies the version `PRESENT`."""
    current_version = get_file_version(path)
    return current_version == version or (version == PRESENT and current_version != MISSING)


def record_native_read(path: Path) -> None:
    """Record a read of `path` in every active `FileAccessLog`. Call this before native code reads the file."""
    _handle_audit_event("open", (path, "r", os.O_RDONLY))


def record_import(path: str) -> None:
    """Record in every active `FileAccessLog` that the importing module has read the source file at `path`."""
    _record_read(path, _skip_import_frames(sys._getframe(2)), reads_content=True)


def record_missing_module(directory: str, module_name: str) -> None:
    """Record that `directory` has no module or package `module_name`, on behalf of the user module that imports it."""
    frame = _skip_import_frames(sys._getframe(2))
    if directory_path := _get_recordable_path(directory):
        for relative_path in (f"{module_name}.py", f"{module_name}/__init__.py"):
            _record_read(str(Path(directory_path, relative_path)), frame, reads_content=False)


def add_module_file(module_key: str, path: str) -> None:
    """Record that the module `module_key` depends on the current version of `path`."""
    _files_by_module.setdefault(module_key, {})[path] = get_file_version(path)


def get_module_files(module_key: str) -> FileVersions:
    """Return the versions of the files that the module `module_key` has read or imported directly."""
    return _files_by_module.get(module_key, {}).copy()


def collect_written_paths(module_keys: Iterable[str]) -> set[str]:
    """Return the paths that the modules `module_keys` have written while a log was active."""
    return set().union(*(_written_paths_by_module.get(module_key, ()) for module_key in module_keys))


def collect_module_files(module_keys: Iterable[str]) -> FileVersions:
    """Return the versions of the files that the modules `module_keys` have read, following imports transitively."""
    versions: FileVersions = {}
    pending_keys = list(module_keys)
    while pending_keys:
        for path, version in get_module_files(pending_keys.pop()).items():
            if path not in versions:
                pending_keys.append(path)
            if versions.get(path, PRESENT) == PRESENT:
                versions[path] = version
    return versions


def clear_module_files(module_key: str) -> None:
    """Discard the record of the files that the module `module_key` has read."""
    _files_by_module.pop(module_key, None)


@lru_cache(maxsize=4096)
def _hash_file(path: str, stat_signature: tuple[int, ...]) -> str:
    """Return the SHA-256 digest of the file at `path`. `stat_signature` serves only to invalidate the cache."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _list_installation_prefixes() -> tuple[str, ...]:
    package_directory = Path(__file__).parents[2]
    directories = [
        Path(os.__file__).parent,
        *map(Path, _SYSTEM_DIRECTORIES),
        # In a source tree, the last two are symbolic links.
        *(package_directory / subdirectory_name for subdirectory_name in ("", "agents", "backends")),
    ]
    return tuple(
        {f"{path_variant}{os.sep}" for directory in directories for path_variant in (directory, directory.resolve())}
    )


@cache
def _install_hooks() -> None:
    """Start observing file access. An audit hook cannot be removed, so the hooks do nothing while no log is active."""
    _list_installation_prefixes()
    sys.addaudithook(_handle_audit_event)
    # An existence check raises no audit event, so the functions that implement it, also for pathlib, are monitored.
    monitoring = sys.monitoring
    tool_id = next((tool_id for tool_id in _MONITORING_TOOL_IDS if monitoring.get_tool(tool_id) is None), None)
    if tool_id is None:
        return
    monitoring.use_tool_id(tool_id, "hwctl")
    monitoring.register_callback(tool_id, monitoring.events.PY_START, _handle_existence_check)
    for existence_check in (os.path.exists, os.path.lexists, os.path.isfile, os.path.isdir):
        if code_object := getattr(existence_check, "__code__", None):
            monitoring.set_local_events(tool_id, code_object, monitoring.events.PY_START)


def _handle_audit_event(event_name: str, arguments: tuple[Any, ...]) -> None:
    if event_name not in _AUDIT_EVENTS or not _active_logs:
        return
    raw_path = arguments[1] if event_name == "os.rename" else arguments[0]
    frame: FrameType | None = sys._getframe(1)
    if frame and frame.f_code.co_name == "get_data" and _is_import_frame(frame):
        # A loader is reading a module or a resource for its caller. Cached bytecode stands for its source file.
        frame = _skip_import_frames(frame)
        with suppress(TypeError, ValueError):
            raw_path = source_from_cache(raw_path)
    path = _get_recordable_path(os.curdir if raw_path is None else raw_path)
    if path is None:
        return
    if event_name in ("os.mkdir", "os.rename"):
        _record_write(path, frame, is_created=event_name == "os.rename" or get_file_version(path) == MISSING)
    elif event_name == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        _record_write(path, frame, is_created=bool(arguments[2] & (os.O_TRUNC | os.O_EXCL)))
    elif event_name in ("os.listdir", "os.scandir"):
        _record_read(path.removesuffix(os.sep) + os.sep, frame, reads_content=True)
    else:
        _record_read(path, frame, reads_content=True)


def _handle_existence_check(code: CodeType, instruction_offset: int) -> None:
    if _active_logs:
        frame = sys._getframe(1)
        if path := _get_recordable_path(frame.f_locals[code.co_varnames[0]]):
            _record_read(path, frame, reads_content=False)


def _get_recordable_path(raw_path: Any) -> str | None:
    """Return `raw_path` made absolute, or None if it is not a user path or this thread has suspended recording."""
    if not getattr(_thread_state, "is_suspended", False):
        with suppress(TypeError, OSError):
            path = str(Path(os.fsdecode(raw_path)).absolute())
            normalised_path = os.path.normpath(path)
            if is_user_path(normalised_path + os.sep) and is_user_path(normalised_path):
                return path
    return None


def _is_import_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_IMPORT_MODULE_PREFIXES)


def _skip_import_frames(frame: FrameType | None) -> FrameType | None:
    """Return the first frame on the stack from `frame` that is outside the import system."""
    while frame and _is_import_frame(frame):
        frame = frame.f_back
    return frame


def _record_write(path: str, frame: FrameType | None, is_created: bool) -> None:
    """Add `path` to the written paths of the active logs, and of the first user module on the stack from `frame`."""
    while frame:
        if module_key := get_module_key(frame.f_globals):
            _written_paths_by_module.setdefault(module_key, set()).add(path)
            break
        frame = frame.f_back
    for log in _active_logs.copy():
        log.written_paths.add(path)
        if is_created:
            log._created_paths.add(path)
        # An existence check before a write only decides how to start the output.
        for versions in (log.versions, *_files_by_module.copy().values()):
            if versions.get(path) in (MISSING, PRESENT):
                del versions[path]


def _record_read(path: str, innermost_frame: FrameType | None, reads_content: bool) -> None:
    """Add `path` to the active logs, and attribute it to the first user module on the stack from `innermost_frame`.

    Access by the import system is ignored, and a log ignores the paths created while it was active. `reads_content` is
    false for an existence check, which is recorded only if a user module made it and `path` has not been written.
    """
    logs = [log for log in _active_logs.copy() if path.removesuffix(os.sep) not in log._created_paths]
    module_key = None
    frame = innermost_frame
    while logs and frame and frame is not logs[0]._entry_frame and module_key is None:
        if _is_import_frame(frame):
            return  # The import system is searching for a module, or an installed package is initialising.
        module_key = get_module_key(frame.f_globals)
        frame = frame.f_back
    if not reads_content:
        logs = [log for log in logs if module_key and path not in log.written_paths]
    if not logs:
        return
    version = logs[-1].versions.get(path, PRESENT)
    if version == PRESENT:
        if reads_content:
            version = get_file_version(path)
        elif not os.access(path, os.F_OK):
            version = MISSING
    for log in logs:
        if log.versions.get(path, PRESENT) == PRESENT:
            log.versions[path] = version
    if module_key:
        module_versions = _files_by_module.setdefault(module_key, {})
        if version != PRESENT or module_versions.get(path, MISSING) == MISSING:
            module_versions[path] = version
