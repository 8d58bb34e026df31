"""Serialisation of a rig to TOML."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from hwctl.core.config.file_references import is_file_with_suffix, map_file_references
from hwctl.core.config.rig import FORMAT, Rig

_MULTILINE_LIST_PATTERN = re.compile(r'\[\n(?P<items>(?: +[-+\d"\[].*,\n)+) *\]')
"""A list as tomli_w writes it, whose items are one-line numbers, strings or lists."""
_MAX_JOINED_LIST_DEPTH = 2
_OBJECT_PLACEHOLDER = re.compile(r"<\w+>")
"""The text that a run stores in place of an object that cannot be serialised."""


def build_rig_tables(rig: Rig, directory: Path) -> dict[str, Any]:
    """Return a rig as TOML data, with its relative paths adjusted for a file in `directory`.

    Tables that were read from CSV or .xlsx files are included inline.
    """
    system_fields = msgspec.structs.asdict(rig.system)
    tables = {
        "domain": rig.domain.name,
        "system": {
            field_name: _to_toml_value(value) for field_name, value in system_fields.items() if value is not None
        },
    }
    optional_tables = {
        "workload": _to_toml_value(rig.workload),
        "faults": _to_toml_value(rig.faults),
        "backend": _to_toml_value(rig.backend_options),
        "agent": _to_toml_value({"name": rig.agent} | rig.agent_options),
        "run": _to_toml_value(rig.horizon),
    }
    for table_name, table in optional_tables.items():
        if table:
            tables[table_name] = _rebase_paths(table, table_name, rig.path.parent, directory)
    return tables


def format_rig_toml(comment: str, tables: dict[str, Any]) -> str:
    """Return `tables` as the TOML text of a rig file, whose first line is the comment `comment`.

    A list of numbers or strings is written on one line. So is a list of such lists.
    """
    toml_text = tomli_w.dumps({"format": FORMAT} | tables)
    for _ in range(_MAX_JOINED_LIST_DEPTH):  # first the pairs, then the lists of pairs
        toml_text = _MULTILINE_LIST_PATTERN.sub(_join_list_lines, toml_text)
    printable_comment = "".join(character if character.isprintable() else " " for character in comment)
    return f"# {printable_comment}\n{toml_text}"


def _join_list_lines(match: re.Match[str]) -> str:
    joined_items = " ".join(line.lstrip() for line in match["items"].split("\n"))
    return f"[{joined_items.removesuffix(', ')}]"


def _to_toml_value(value: Any) -> Any:
    """Return `value` converted recursively to dicts and lists.

    A struct field or dict entry is omitted if it is None or a `<TypeName>` placeholder. So is a struct field that
    equals its default.
    """
    if isinstance(value, msgspec.Struct):
        field_defaults: dict[str, Any] = {
            field.name: [] if field.default_factory is list else field.default
            for field in msgspec.structs.fields(value)
        }
        value = {
            field_name: item
            for field_name, item in msgspec.structs.asdict(value).items()
            if item != field_defaults[field_name]
        }
    if isinstance(value, dict):
        return {key: _to_toml_value(item) for key, item in value.items() if _is_serialisable(item)}
    if isinstance(value, list | tuple):
        return [_to_toml_value(item) for item in value]
    return value


def _is_serialisable(value: Any) -> bool:
    is_placeholder = isinstance(value, str) and _OBJECT_PLACEHOLDER.fullmatch(value)
    return value is not None and not is_placeholder


def _rebase_paths(table: Any, table_name: str, old_directory: Path, new_directory: Path) -> Any:
    """Return `table` with the file paths that are relative to `old_directory` made relative to `new_directory`."""

    def rebase_path(path: Path) -> Path:
        return path if path.is_absolute() else Path(os.path.relpath(old_directory / path, new_directory))

    return map_file_references(table, table_name, partial(is_file_with_suffix, old_directory), rebase_path)
