"""The JSON encoding of observations, actions and results."""

import os
from typing import Any

import msgspec


def _to_serialisable(value: Any) -> Any:
    """Return a JSON-encodable substitute for a `value` that msgspec cannot encode.

    A NumPy value becomes a list or a number, and a path becomes a string. Anything else becomes the text `<TypeName>`.
    """
    if hasattr(value, "tolist"):  # a NumPy array or scalar
        builtin_value = value.tolist()
        # tolist() does not convert a long double.
        return float(builtin_value) if isinstance(builtin_value, type(value)) else builtin_value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return f"<{type(value).__name__}>"


encode = msgspec.json.Encoder(enc_hook=_to_serialisable).encode
"""Encode a value as compact JSON. Infinity becomes null, and an unsupported object becomes `<TypeName>`."""


def encode_pretty(value: object) -> bytes:
    """Encode `value` as indented JSON with a trailing newline."""
    return msgspec.json.format(encode(value), indent=2) + b"\n"
