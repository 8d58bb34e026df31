"""Locks that give one command exclusive use of an output file or directory.

They are operating system locks, so they also exclude other threads, and they are released if the process is killed.
A command checks for existing output while it holds the lock, so no other command can write between its check and its
own write.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from hwctl.core.errors import InputError
from hwctl.core.support import files

LOCK_FILE = ".hwctl.lock"


def lock_output_directory(directory: Path) -> AbstractContextManager[None]:
    """Return a context manager that creates and locks `directory`. Raise InputError if it is in use or unwritable."""
    if any(path.is_file() for path in (directory, *directory.parents)):
        raise InputError(f"{directory} cannot be a directory, as it is a file or lies under one; choose another path")
    return _hold_lock(directory / LOCK_FILE, directory)


@contextmanager
def lock_output_file(path: Path, force: bool) -> Iterator[None]:
    """Lock the output file `path` for the duration of a `with` block.

    Raises:
        InputError: If `path` is already locked, cannot be written as a file, or exists while `force` is false.
    """
    files.check_writable(path, force=True)
    with _hold_lock(path.with_name(f".{path.name}.lock"), path):
        files.check_writable(path, force)
        yield


@contextmanager
def _hold_lock(lock_path: Path, output_path: Path) -> Iterator[None]:
    """Hold an exclusive lock on the file `lock_path` for the duration of a `with` block.

    Missing parent directories are created on entry, and are removed on exit if they are empty. The lock file is also
    removed on exit. `output_path` is the file or directory that the lock protects. It appears only in error messages.

    Raises:
        InputError: If the lock is already held, or the lock file cannot be created.
    """
    from filelock import FileLock, Timeout  # A command that writes no output does not pay for this import.

    with ExitStack() as exit_stack:
        new_directories = list(takewhile(lambda directory: not directory.exists(), lock_path.parents))
        exit_stack.callback(_remove_empty_directories, new_directories)
        try:
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            exit_stack.enter_context(FileLock(lock_path, blocking=False))
        except Timeout:
            raise InputError(
                f"another process is working on {output_path}; wait until it ends, or choose another path"
            ) from None
        except OSError as error:
            raise InputError(f"{output_path} cannot be written: {error.strerror}") from None
        # The file is removed before it is unlocked. filelock rejects a lock on a file that has been removed.
        exit_stack.callback(_remove_lock_file, lock_path)
        yield


def _remove_lock_file(lock_path: Path) -> None:
    with suppress(OSError):
        lock_path.unlink()


def _remove_empty_directories(directories: list[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()
