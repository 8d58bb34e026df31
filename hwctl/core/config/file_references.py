"""References to files within rig values, and the traversal that finds and rewrites them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self, override

from msgspec import Struct
from msgspec.structs import asdict, replace

from hwctl.core.config.agent_spec import AgentSpec
from hwctl.core.support.files import split_path_selector

_AGENT_KEY = "agent.name"
_FILE_OPTION_NAME = "file"
"""The value of an option with this name is always treated as a path, even if the file does not exist yet."""
_MAX_PATH_LENGTH = 4096
_MAX_SCANNED_ROWS = 100
"""A longer list is treated as a data table and is not searched, unless its first item is a string or a path."""


class FileReference(NamedTuple):
    """A path with an optional selector, such as `sites.xlsx:May` or `agent.py:Class`. `str` gives the text form."""

    path: Path
    selector: str = ""
    """The sheet or the object within the file, or an empty string."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text`, which is `PATH` or `PATH:SELECTOR`. A leading `~` is expanded to the home directory."""
        return cls(*split_path_selector(Path(os.path.expanduser(text))))  # noqa: PTH111  # pathlib's may raise

    @override
    def __str__(self) -> str:
        return f"{self.path}:{self.selector}" if self.selector else str(self.path)


def is_file_with_suffix(directory: Path, path: Path) -> bool:
    """Return whether `directory / path` is an existing file whose name has an extension, such as `.csv`.

    The extension is required so that a plain option value, such as `"random"`, is not mistaken for a path.
    """
    return bool(path.suffix) and (directory / path).is_file()


def map_file_references(
    value: Any, key: str, is_file: Callable[[Path], bool], transform: Callable[[Path], Path]
) -> Any:
    """Replace the path of each file reference in a rig value with the result of `transform`.

    A list of more than 100 items is treated as a data table and skipped, unless its first item is a string or a path.

    Args:
        value: A scalar, or nested dictionaries, lists, tuples and structs. It is not modified.
        key: The dotted key of `value` in the rig.
        is_file: A predicate that receives each candidate path in `value`, and returns whether it refers to a file. Any
            string can be a candidate. A string under a key named `file` is always treated as a file path.
        transform: A function that returns the replacement for the path of a file.

    Returns:
        `value` with the paths replaced. A container is copied only if a path in it changes.
    """

    def map_path(path: Path) -> Path:
        return transform(path) if is_file(path) else path

    def map_text(text: str, key: str) -> str:
        if key == _AGENT_KEY:
            agent_spec = AgentSpec.parse(text)
            new_agent_spec = agent_spec.map_paths(map_path)
            return text if new_agent_spec == agent_spec else str(new_agent_spec)
        if not 0 < len(text) < _MAX_PATH_LENGTH:
            return text
        file_reference = FileReference.parse(text)
        path = (
            transform(file_reference.path)
            if key.rpartition(".")[2] == _FILE_OPTION_NAME
            else map_path(file_reference.path)
        )
        return text if path == file_reference.path else str(file_reference._replace(path=path))

    def visit(node: Any, key: str) -> Any:
        if isinstance(node, str):
            return map_text(node, key)
        if isinstance(node, Path):
            return map_path(node)
        if isinstance(node, Struct | dict):
            fields = asdict(node) if isinstance(node, Struct) else node
            new_fields = {field_name: visit(item, f"{key}.{field_name}") for field_name, item in fields.items()}
            if all(new_fields[field_name] is item for field_name, item in fields.items()):
                return node
            return replace(node, **new_fields) if isinstance(node, Struct) else new_fields
        if type(node) in (list, tuple) and not _is_data_table(node):
            new_items = [visit(item, key) for item in node]
            is_unchanged = all(new_item is item for new_item, item in zip(new_items, node, strict=True))
            return node if is_unchanged else type(node)(new_items)
        return node

    return visit(value, key)


def _is_data_table(items: list[Any] | tuple[Any, ...]) -> bool:
    return len(items) > _MAX_SCANNED_ROWS and not isinstance(items[0], str | Path)
