"""The array types that numba-compiled functions take as arguments."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type FeatureArray = NDArray[np.float32]
type IntArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]
type RecordArray = Any
"""A structured array. Kernels read its fields as attributes, and it is much cheaper to pass than many arrays."""


def make_record_dtype(int_fields: str = "", float_fields: str = "") -> np.dtype[np.void]:
    """Return a structured NumPy dtype whose int64 fields are followed by its float64 fields.

    `int_fields` and `float_fields` list the field names, separated by spaces.
    """
    int_columns = [(field_name, np.int64) for field_name in int_fields.split()]
    float_columns = [(field_name, np.float64) for field_name in float_fields.split()]
    return np.dtype([*int_columns, *float_columns])
