"""A numba type that packs several complex numbers into one SIMD register, so that kernels can batch samples.

Values of `ComplexLanes` add, subtract and multiply like complex numbers, and have `real`, `imag` and `conjugate()`.
They can also be multiplied by a scalar on the right. The type is needed because the compiler's auto-vectorizer does not
handle the short, strided loops of a statevector simulation.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import extending, types

from hwctl.core.jit.arrays import RecordArray

REGISTER_BYTES = 64 if binding.get_host_cpu_features().get("avx512f") else 32
_FMA_FLAGS = ("contract",)
"""The LLVM fast-math flags that allow fused multiply-add instructions."""
_REAL_OFFSET = 0
_IMAG_OFFSET = 1


@cache
def get_lane_layout(real_dtype: np.dtype[Any], lane_count: int) -> RecordArray:
    """Return an empty array whose dtype encodes the precision and the number of SIMD lanes.

    numba compiles a kernel once for each argument type, so passing this array makes both values compile-time constants.
    """
    return np.empty(0, [("lanes", real_dtype, (lane_count, 2))])


class ComplexLanes(types.Type):  # type: ignore[misc]
    """The numba type of a SIMD vector of `lane_count` complex numbers. `real_type` is float32 or float64."""

    def __init__(self, real_type: Any, lane_count: int) -> None:
        self.real_type = real_type
        self.lane_count = lane_count
        super().__init__(f"ComplexLanes({real_type}, {lane_count})")

    @property
    def complex_type(self) -> Any:
        """The numba type of the complex number in one lane."""
        return types.complex64 if self.real_type == types.float32 else types.complex128


@extending.register_model(ComplexLanes)
class _ComplexLanesModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    """The LLVM representation of `ComplexLanes`: a vector in which real and imaginary components alternate."""

    def __init__(self, model_manager: Any, lanes_type: ComplexLanes) -> None:
        component_type = model_manager.lookup(lanes_type.real_type).get_value_type()
        super().__init__(model_manager, lanes_type, ir.VectorType(component_type, 2 * lanes_type.lane_count))


def allocate_lanes(lane_layout: Any, row_count: Any, column_count: Any) -> Any:
    """Return an uninitialised, SIMD-aligned array of `ComplexLanes` with shape (`row_count`, `column_count`).

    Only compiled code can call this. The body is a numba overload: it receives the argument types, and returns the
    implementation. `lane_layout` comes from `get_lane_layout`, and selects the element type.
    """
    field_type = lane_layout.dtype.typeof("lanes")
    lanes_class = types.NumberClass(ComplexLanes(field_type.dtype, field_type.shape[0]))
    item_bytes = lane_layout.dtype.size

    def allocate_aligned(lane_layout: Any, row_count: Any, column_count: Any) -> Any:
        # numba's own arrays are not aligned to the size of a register.
        size_bytes = row_count * column_count * item_bytes
        buffer = np.empty(size_bytes + REGISTER_BYTES, np.uint8)
        aligned_offset = REGISTER_BYTES - np.intp(buffer.ctypes.data) % REGISTER_BYTES
        return (
            buffer[aligned_offset : aligned_offset + size_bytes]
            .reshape(row_count, column_count * item_bytes)
            .view(lanes_class)
        )

    return allocate_aligned


# numba calls the function with the types of its arguments, and compiles the function that it returns.
extending.overload(allocate_lanes)(allocate_lanes)


@extending.intrinsic  # type: ignore[untyped-decorator]
def as_complex(_: Any, array: Any) -> Any:
    """Return a view of a `ComplexLanes` array as ordinary complex numbers. Only compiled code can call this."""
    return _make_view_intrinsic(array, array.dtype.complex_type)


@extending.intrinsic  # type: ignore[untyped-decorator]
def as_full_registers(_: Any, array: Any) -> Any:
    """Return a view of a `ComplexLanes` array in which adjacent elements are merged to fill a SIMD register.

    If `array` is None, the result is None. Only compiled code can call this.
    """
    if array == types.none:
        return array(array), lambda context, *_: context.get_dummy_value()
    lane_count = 8 * REGISTER_BYTES // array.dtype.complex_type.bitwidth
    return _make_view_intrinsic(array, ComplexLanes(array.dtype.real_type, lane_count))


def _make_view_intrinsic(array_type: Any, item_type: Any) -> Any:
    """Return the signature and code generator of a numba intrinsic that computes `array.view(item_type)`.

    The intrinsic also works in a `no_alloc_kernel`, which is compiled without reference counting.
    """
    view_type = array_type.copy(dtype=item_type)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_view = context.get_function("array.view", view_type(array_type, types.NumberClass(item_type)))
        return emit_view(builder, [*arguments, context.get_dummy_value()])

    return view_type(array_type), generate_code


@extending.intrinsic  # type: ignore[untyped-decorator]
def multiply_components(_: Any, left: Any, right: Any) -> Any:
    """Return `complex(left.real * right.real, left.imag * right.imag)` in each SIMD lane.

    Applying `sum_components` to the result gives the real part of the inner product of `left` and `right`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fmul(*arguments, flags=_FMA_FLAGS)

    return left(left, right), generate_code


@extending.intrinsic  # type: ignore[untyped-decorator]
def sum_components(_: Any, lanes: Any) -> Any:
    """Return the sum of all real and imaginary components of `lanes`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        [vector] = arguments
        stride = lanes.lane_count
        while stride:
            vector = builder.fadd(vector, _emit_shuffle(builder, vector, stride.__xor__))
            stride //= 2
        return builder.extract_element(vector, ir.IntType(32)(0))

    return lanes.real_type(lanes), generate_code


def _emit_shuffle(builder: Any, vector: Any, get_source_index: Callable[[int], int]) -> Any:
    """Emit an LLVM shuffle whose result has `vector[get_source_index(i)]` as its component `i`.

    A source index of `len(vector)` or more selects zero.

    Returns:
        The LLVM value of the shuffled vector.
    """
    source_indices = [get_source_index(index) for index in range(vector.type.count)]
    shuffle_mask = ir.VectorType(ir.IntType(32), len(source_indices))(source_indices)
    return builder.shuffle_vector(vector, vector.type(None), shuffle_mask)


def _emit_conjugate(builder: Any, vector: Any) -> Any:
    return builder.fmul(vector, vector.type([1.0, -1.0] * (vector.type.count // 2)))


def _emit_complex_product(builder: Any, left: Any, right: Any) -> Any:
    # (a + bi)(c + di) = (a, b) * (c, c) - (b, a) * (d, -d), componentwise.
    right_real = _emit_shuffle(builder, right, lambda index: index & ~1)
    direct_terms = builder.fmul(left, right_real, flags=_FMA_FLAGS)
    signed_right_imag = _emit_conjugate(builder, _emit_shuffle(builder, right, lambda index: index | 1))
    swapped_left = _emit_shuffle(builder, left, lambda index: index ^ 1)
    cross_terms = builder.fmul(swapped_left, signed_right_imag, flags=_FMA_FLAGS)
    return builder.fsub(direct_terms, cross_terms, flags=_FMA_FLAGS)


def _emit_broadcast(context: Any, builder: Any, lanes_type: ComplexLanes, scalar_type: Any, scalar: Any) -> Any:
    """Emit an LLVM vector that holds `scalar` in every SIMD lane.

    A real `scalar` is copied to both the real and the imaginary component of each lane. A componentwise product with
    the vector then scales both components.

    Returns:
        The LLVM value of the vector.
    """
    complex_type = lanes_type.complex_type
    complex_value = context.make_complex(
        builder, complex_type, context.cast(builder, scalar, scalar_type, complex_type)
    )
    vector = context.get_value_type(lanes_type)(None)
    for component_offset, component in enumerate((complex_value.real, complex_value.imag)):
        vector = builder.insert_element(vector, component, ir.IntType(32)(component_offset))
    if isinstance(scalar_type, types.Complex):
        return _emit_shuffle(builder, vector, lambda index: index % 2)
    return _emit_shuffle(builder, vector, lambda index: _REAL_OFFSET)


def _register_binary_operators(instruction: str, *python_operators: Any) -> None:
    """Make numba compile each of `python_operators` on `ComplexLanes` values as the LLVM `instruction`.

    `instruction` is "fadd", "fsub" or "fmul". With "fmul", the right operand may also be a scalar. Multiplication by
    a complex scalar or by another `ComplexLanes` compiles to a full complex product.
    """

    def infer_result_type(left: Any, right: Any) -> Any:
        is_supported = right == left or (instruction == "fmul" and isinstance(right, types.Number))
        return left if isinstance(left, ComplexLanes) and is_supported else None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left_type, right_type = signature.args
        left, right = arguments
        if right_type != left_type:
            right = _emit_broadcast(context, builder, left_type, right_type, right)
        if instruction == "fmul" and isinstance(right_type, ComplexLanes | types.Complex):
            return _emit_complex_product(builder, left, right)
        return getattr(builder, instruction)(left, right, flags=_FMA_FLAGS)

    for python_operator in python_operators:
        extending.type_callable(python_operator)(lambda context: infer_result_type)
        extending.lower_builtin(python_operator, ComplexLanes, types.Any)(generate_code)


def _make_unary_overload(emit_operation: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    """Return a numba overload for a unary operation on `ComplexLanes`. `emit_operation` generates its LLVM code."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_operation(builder, *arguments)

    intrinsic = extending.intrinsic(lambda _, lanes: (lanes(lanes), generate_code))
    return lambda lanes: lambda lanes: intrinsic(lanes)


def _make_component_overload(component_offset: int) -> Callable[[Any], Any]:
    """Return the numba overload for `ComplexLanes.real` if `component_offset` is 0, or `ComplexLanes.imag` if it is 1.

    The attribute's value is also a `ComplexLanes`. For example, `.imag` gives `complex(z.imag, 0)` in each lane `z`.
    """

    def emit_component(builder: Any, vector: Any) -> Any:
        zero_index = vector.type.count
        return _emit_shuffle(builder, vector, lambda index: zero_index if index % 2 else index + component_offset)

    return _make_unary_overload(emit_component)


_register_binary_operators("fadd", operator.add, operator.iadd)
_register_binary_operators("fsub", operator.sub, operator.isub)
_register_binary_operators("fmul", operator.mul, operator.imul)
extending.overload_method(ComplexLanes, "conjugate", strict=False)(_make_unary_overload(_emit_conjugate))
extending.overload_attribute(ComplexLanes, "real")(_make_component_overload(_REAL_OFFSET))
extending.overload_attribute(ComplexLanes, "imag")(_make_component_overload(_IMAG_OFFSET))
