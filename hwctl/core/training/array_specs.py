"""The expected shape and dtype of a checkpoint's arrays."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Dimension:
    """A named, variable axis length in an `ArraySpec`, such as the width of a hidden layer.

    All arrays of a checkpoint that use the same dimension must agree on its size. The expression
    `dimension * factor + offset` describes an axis whose length is derived from that size.
    """

    name: str
    """The name that identifies the dimension, and appears in error messages."""
    min_size: int = 1
    """The smallest valid size, before `factor` and `offset` are applied."""
    factor: int = 1
    """The multiplier in `axis length = size * factor + offset`, where `size` is the value that training chooses."""
    offset: int = 0
    """The constant term of the axis length."""

    def __mul__(self, factor: int) -> Dimension:
        return replace(self, factor=self.factor * factor, offset=self.offset * factor)

    def __add__(self, offset: int) -> Dimension:
        return replace(self, offset=self.offset + offset)


type AxisLength = int | Dimension


class ArraySpec(NamedTuple):
    """The shape and dtype that an array of a checkpoint must have."""

    shape: tuple[AxisLength, ...]
    """The length of each axis. The first array that uses a `Dimension` determines its size."""
    dtype: type[np.generic] = np.float32
    """The element type."""


class _Binding(NamedTuple):
    size: int
    array_name: str


def find_array_mismatch(arrays: dict[str, Any], specs: dict[str, ArraySpec]) -> str | None:
    """Compare a checkpoint's arrays with their expected shapes and dtypes.

    Args:
        arrays: The arrays, by name. Those without an entry in `specs` are ignored.
        specs: The required arrays, by name. The dtype of an empty array is not checked.

    Returns:
        A message about the first required array that is missing or differs from its spec, or None if all match.
    """
    dimension_bindings: dict[str, _Binding] = {}
    for array_name, spec in specs.items():
        if array_name not in arrays:
            return f'it has no array "{array_name}"'
        array = arrays[array_name]
        if array.size and array.dtype != spec.dtype:
            return f'array "{array_name}" has dtype {array.dtype}; expected {np.dtype(spec.dtype)}'
        if array.ndim != len(spec.shape):
            return f'array "{array_name}" has shape {array.shape}; expected {len(spec.shape)} axes'
        for axis, (axis_length, length_spec) in enumerate(zip(array.shape, spec.shape, strict=True)):
            if violated_requirement := _check_axis_length(array_name, axis_length, length_spec, dimension_bindings):
                return (
                    f'array "{array_name}" has shape {array.shape}; expected axis {axis} to have {violated_requirement}'
                )
    return None


def _check_axis_length(
    array_name: str, axis_length: int, length_spec: AxisLength, bindings: dict[str, _Binding]
) -> str | None:
    """Check `axis_length` against `length_spec`, and record a `Dimension`'s size in `bindings` on its first use.

    Returns:
        The violated requirement as text, such as "length 7", or None if `axis_length` is valid.
    """
    if isinstance(length_spec, int):
        return None if axis_length == length_spec else f"length {length_spec}"
    dimension_size = (axis_length - length_spec.offset) // length_spec.factor
    binding = bindings.setdefault(length_spec.name, _Binding(dimension_size, array_name))
    if binding.size < length_spec.min_size:
        return f"a length of at least {length_spec.min_size * length_spec.factor + length_spec.offset}"
    expected_length = binding.size * length_spec.factor + length_spec.offset
    if axis_length != expected_length:
        return f'length {expected_length}, to match the {length_spec.name} of array "{binding.array_name}"'
    return None
