"""Removal of secret values from the configuration that is stored in runs, reports and fitted rigs.

Two types of value are secret:

- Text under a key such as `token` or `password`.
- Any value in a backend's nested table named `options`, which hwctl passes to user code without interpreting it.
"""

import operator
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from hwctl.core.errors import InputError

REDACTED = "(redacted)"
"""The text that is stored instead of a secret value."""
_OPAQUE_TABLE_NAME = "options"
_SECRET_KEY_PATTERN = re.compile(
    r"(token|secret|password|passphrase|credentials?|(api|access|private|secret)[_-]?key)$", re.IGNORECASE
)


def redact_secrets(value: Any, key: str = "") -> Any:
    """Return `value` with its secrets, such as the text under a `token` or `password` key, replaced by `REDACTED`.

    `key` is the dotted key of `value` in the rig, or empty. `value` is not modified. A container is copied only if it
    contains a secret, and the copy of a struct is a dict.
    """
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.fields(value)
        redacted_fields = {
            field.name: redact_secrets(getattr(value, field.name), f"{key}.{field.encode_name}") for field in fields
        }
        is_unchanged = all(item is getattr(value, name) for name, item in redacted_fields.items())
        return value if is_unchanged else {field.encode_name: redacted_fields[field.name] for field in fields}
    if isinstance(value, dict):
        redacted_items = {name: redact_secrets(item, f"{key}.{name}") for name, item in value.items()}
        return value if all(item is value[name] for name, item in redacted_items.items()) else redacted_items
    if _is_secret(value, key):
        return REDACTED
    if isinstance(value, list | tuple):
        redacted_list = [redact_secrets(item, key) for item in value]
        return value if all(map(operator.is_, redacted_list, value, strict=True)) else redacted_list
    return value


def _is_secret(value: Any, key: str) -> bool:
    *table_names, option_name = key.split(".")
    if _OPAQUE_TABLE_NAME in table_names and table_names[0] != "agent":
        return True
    return isinstance(value, str) and value != "" and _SECRET_KEY_PATTERN.search(option_name) is not None


def redact_agent_options(options: msgspec.Struct) -> dict[str, Any]:
    """Return an agent's `options` as a dict, with secrets redacted.

    A secret that has its default value is omitted instead, so that a replay uses the default again.
    """
    redacted_options = {}
    for field in msgspec.structs.fields(options):
        value = getattr(options, field.name)
        redacted_value = redact_secrets(value, f"agent.{field.name}")
        if redacted_value is value or value != field.default:
            redacted_options[field.name] = redacted_value
    return redacted_options


def redact_sweep_points(points: list[dict[str, Any]], swept_keys: list[str]) -> list[dict[str, Any]]:
    """Return a copy of `points`, the rig overrides of each sweep point, with secrets redacted.

    The points must stay distinguishable, so two special rules apply to the values of `swept_keys`:

    - A number is never redacted.
    - The distinct secret values of a key are numbered: "(redacted) 1", "(redacted) 2" and so on.
    """
    redacted_points = [{key: redact_secrets(value, key) for key, value in point.items()} for point in points]
    for key in swept_keys:
        secret_numbers_by_value: dict[str, int] = {}
        for point, redacted_point in zip(points, redacted_points, strict=True):
            value = point[key]
            if isinstance(value, int | float):
                redacted_point[key] = value
            elif redacted_point[key] is not value:
                secret_number = secret_numbers_by_value.setdefault(repr(value), len(secret_numbers_by_value) + 1)
                redacted_point[key] = f"{REDACTED} {secret_number}"
    return redacted_points


def iter_redacted_keys(value: Any, key: str) -> Iterator[str]:
    """Yield the dotted key of each `REDACTED` placeholder that is nested in `value`.

    `key` is the dotted key of `value` itself, so each result starts with it. A list item is written as `key[index]`.
    """
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        for child_key, item in value.items():
            yield from iter_redacted_keys(item, f"{key}.{child_key}")
    elif isinstance(value, list | tuple):
        for item_index, item in enumerate(value):
            yield from iter_redacted_keys(item, f"{key}[{item_index}]")
    elif isinstance(value, str) and value == REDACTED:
        yield key


def check_not_redacted(options: Any, source: object, key: str) -> None:
    """Check that `options` contains no `REDACTED` placeholder in place of a secret.

    Args:
        options: The options of an agent or a backend.
        source: The rig's path, for the error message.
        key: The dotted key of `options` in the rig, such as `backend.zmq`.

    Raises:
        InputError: If a value is `REDACTED`. The message lists the keys of all such values.
    """
    if redacted_keys := list(iter_redacted_keys(options, key)):
        raise InputError(
            f"{source}: hwctl does not store secrets, so it has no value for {', '.join(redacted_keys)}; "
            "copy each from the original rig, or pass it with --set"
        )
