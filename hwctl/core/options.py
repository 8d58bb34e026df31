"""Conversion of user input to typed structs, with error messages that name the key and the expected value."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, inspect

from hwctl.core.errors import InputError, format_suggestion

# The upper bounds also exclude infinity.
Seconds = Annotated[float, Meta(ge=0, le=1e9, description="seconds, zero or more")]
"""A duration from 0 to 1e9 seconds."""
PositiveSeconds = Annotated[float, Meta(gt=0, le=1e9, description="seconds, above zero")]
"""A duration above 0 and up to 1e9 seconds."""
Fraction = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
"""A number from 0 to 1."""


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base class for the schema of a TOML table, such as the options of an agent or a backend.

    A subclass is a `msgspec.Struct` with `frozen=True`, and has one annotated field per key. Unknown keys are errors.
    Its `__post_init__` may raise `ValueError` for keys that contradict each other, which hwctl reports as `InputError`.
    """


def convert[T](raw: object, target_type: type[T], source: object, key: str = "") -> T:
    """Validate raw data, such as a parsed TOML table, and convert it to a type.

    Args:
        raw: The data to convert. It may contain NumPy scalars and arrays.
        target_type: Any type that msgspec supports, usually a subclass of `Options`.
        source: The origin of the data, such as the rig's path. Error messages start with it.
        key: The dotted key of `raw` within `source`. The default is the top level.

    Returns:
        An instance of `target_type`.

    Raises:
        InputError: If `raw` does not match `target_type`.
    """
    raw = _to_builtins(raw)
    try:
        return msgspec.convert(raw, target_type)
    except msgspec.ValidationError as error:
        error_message, _, error_location = str(error).partition(" - at `$")
        explanation = _format_validation_error(error_message, error_location.removesuffix("`"), raw, target_type, key)
        raise InputError(f"{source}: {explanation}") from None


def describe_expected_type(type_info: inspect.Type) -> str | None:
    """Describe the valid values of a type, for an error message.

    Args:
        type_info: The result of `msgspec.inspect.type_info` for the type.

    Returns:
        The `description` in the type's `Meta` annotation, or the values of a `Literal` joined by "or". For a union, the
        first such member is described. The result is None for any other type.
    """
    for member_type in _get_union_members(type_info):
        if isinstance(member_type, inspect.Metadata) and member_type.extra_json_schema:
            return str(member_type.extra_json_schema["description"])
        if isinstance(member_type, inspect.LiteralType):
            return " or ".join(json.dumps(value) for value in member_type.values)
    return None


def _to_builtins(raw_value: Any) -> Any:
    """Return `raw_value` with its NumPy scalars and arrays replaced by Python numbers and lists."""
    if isinstance(raw_value, dict):
        return {key: _to_builtins(value) for key, value in raw_value.items()}
    if isinstance(raw_value, list):
        return [_to_builtins(item) for item in raw_value]
    return raw_value.tolist() if hasattr(raw_value, "tolist") else raw_value


def _find_invalid_key(table: Any, value_type: inspect.Type) -> str | None:
    """Return the first key of `table` whose value does not match the regex of `value_type`.

    This search is needed because msgspec's validation errors do not name the dictionary key. The result is None if all
    values match, `value_type` has no regex, or `table` is not a dict.
    """
    pattern = getattr(getattr(value_type, "type", value_type), "pattern", None)
    if not pattern or not isinstance(table, dict):
        return None
    entries: Iterable[tuple[str, Any]] = table.items()
    for key, value in entries:
        if not isinstance(value, str) or not re.search(str(pattern), value):
            return key
    return None


def _format_validation_error(
    error_message: str, error_location: str, raw_value: Any, root_type: type, dotted_key: str
) -> str:
    """Rewrite a msgspec validation error in terms of TOML keys and tables.

    Args:
        error_message: msgspec's message, without its location.
        error_location: msgspec's location of the invalid value, such as `.nodes[2].id`.
        raw_value: The data that failed validation.
        root_type: The type that `raw_value` should match.
        dotted_key: The dotted key of `raw_value`, or an empty string for the top level.

    Returns:
        The error message for the user.
    """
    type_info = inspect.type_info(root_type)
    for field_name, index_text in re.findall(r"\.(\w+)|\[(\d+|\.\.\.)\]", error_location):
        type_info = _get_child_type(type_info, field_name)
        if index_text == "...":  # msgspec's placeholder for a dictionary key
            invalid_key = _find_invalid_key(raw_value, type_info)
            if invalid_key is None:
                raw_value = None
            else:
                raw_value = raw_value[invalid_key]
                error_location = error_location.replace("[...]", f".{invalid_key}", 1)
        elif isinstance(raw_value, dict | list):
            raw_value = raw_value[field_name or int(index_text)]
    dotted_key = (dotted_key + error_location).lstrip(".")
    prefix = f"{dotted_key}." if dotted_key else ""
    if match := re.fullmatch(r"Object contains unknown field `(?P<name>.*)`", error_message, re.DOTALL):
        return f'unknown key "{prefix}{match["name"]}"; {format_suggestion(match["name"], _get_field_types(type_info))}'
    if match := re.fullmatch(r"Object missing required field `(?P<name>.*)`", error_message):
        return f"{prefix}{match['name']} is missing"
    if raw_value is not None and (expected_text := describe_expected_type(type_info)):
        return (
            f"{dotted_key} is {json.dumps(raw_value, default=str, ensure_ascii=False)[:60]}; expected {expected_text}"
        )
    error_message = error_message.replace("`", "").replace("object", "table").replace(" | null", "")
    return f"{dotted_key}: {error_message[0].lower()}{error_message[1:]}".removeprefix(": ")


def _get_union_members(type_info: inspect.Type) -> tuple[inspect.Type, ...]:
    return type_info.types if isinstance(type_info, inspect.UnionType) else (type_info,)


def _get_field_types(type_info: inspect.Type) -> dict[str, inspect.Type]:
    struct_types = (
        member_type for member_type in _get_union_members(type_info) if isinstance(member_type, inspect.StructType)
    )
    return {field.encode_name: field.type for struct_type in struct_types for field in struct_type.fields}


def _get_child_type(type_info: inspect.Type, field_name: str) -> inspect.Type:
    """Return the type of a value that is nested directly in `type_info`.

    - For a struct, the result is the type of the field `field_name`.
    - For a collection or a dict, `field_name` is empty. The result is the type of its items or values.
    - In any other case, the result is `AnyType`.
    """
    if field_name:
        return _get_field_types(type_info).get(field_name, inspect.AnyType())
    for member_type in _get_union_members(type_info):
        if isinstance(member_type, inspect.CollectionType):
            return member_type.item_type
        if isinstance(member_type, inspect.DictType):
            return member_type.value_type
    return inspect.AnyType()
