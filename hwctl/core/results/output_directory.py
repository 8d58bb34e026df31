"""The directory in which a command stores a run, a comparison or a batch."""

import re
from collections.abc import Iterable
from contextlib import ExitStack
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Literal, Self

from hwctl.core.support.files import PathLike
from hwctl.core.support.locks import lock_output_directory


class OutputDirectory:
    """A context manager that gives one command exclusive use of its output directory.

    A directory that is given by its path is locked on entry. A new one under `runs/` is locked by `create`, so that
    invalid input leaves no files. The context manager is reentrant, so a batch can pass it to the run that it starts.
    An instance is falsy if `target` is None or empty.

    Args:
        target: The path of the directory, True for a new one under `runs/`, or None to write nothing.
    """

    def __init__(self, target: PathLike | Literal[True] | None) -> None:
        self.path = Path(target) if target and target is not True else None
        """The directory. It is None if nothing is written, and for a new directory until `create` is called."""
        self._is_enabled = bool(target)
        self._exit_stack = ExitStack()
        self._depth = 0

    def __bool__(self) -> bool:
        return self._is_enabled

    def __enter__(self) -> Self:
        if self.path and self._depth == 0:
            self._exit_stack.enter_context(lock_output_directory(self.path))
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._exit_stack.close()

    def create(self, label: str) -> Path:
        """Create and lock the directory `runs/YYYYMMDD-HHMMSS-LABEL`, unless `path` is already set.

        Args:
            label: The text after the timestamp. Each character that is not a letter or a digit becomes a hyphen.

        Returns:
            `path`, which is now set.
        """
        if self.path is None:
            self.path = _create_unique_directory(label)
            self._exit_stack.enter_context(lock_output_directory(self.path))
        return self.path

    def find_existing_file(self, file_names: Iterable[str]) -> Path | None:
        """Return the path of the first of `file_names` that exists in this directory, or None if none exists.

        A broken symbolic link counts as an existing file.
        """
        paths = (self.path / file_name for file_name in file_names) if self.path else ()
        return next((path for path in paths if path.exists(follow_symlinks=False)), None)


def find_run_directories(label: str) -> list[Path]:
    """Return the directories under `runs/` that `OutputDirectory.create` created for `label`, in arbitrary order."""
    name_pattern = rf"\d{{8}}-\d{{6}}-{_make_slug(label)}(-\d+)?"
    return [path for path in Path("runs").glob("*") if re.fullmatch(name_pattern, path.name)]


def _create_unique_directory(label: str) -> Path:
    base_name = f"{datetime.now():%Y%m%d-%H%M%S}-{_make_slug(label)}"
    for attempt_number in count(1):
        directory = Path("runs", base_name if attempt_number == 1 else f"{base_name}-{attempt_number}")
        try:
            directory.mkdir(parents=True)
        except FileExistsError:
            if directory.parent.is_dir():
                continue
            raise
        break
    return directory


def _make_slug(label: str) -> str:
    return "".join(character if character.isalnum() else "-" for character in label[:80])
