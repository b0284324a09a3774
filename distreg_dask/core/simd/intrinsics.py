"""A SIMD vector type for Numba: sixteen float32 *lanes* that are held in registers.

Numba vectorises only simple inner loops by itself. With this type each lane can stand for one
direction or frequency, so that a product, a sorting network or a polynomial handles sixteen of
them at once with no shuffling. LLVM maps the type to whichever vector instructions the processor
has. `Lanes` support ``+``, ``-`` and ``*``. They and the intrinsics below exist only inside
compiled functions.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import DTypeLike

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled

WIDTH = 16
_LINE_BYTES = 64

Lanes: TypeAlias = Any

_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
_INDICES = ir.VectorType(ir.IntType(32), WIDTH)


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_LANES = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _declare_intrinsic(typer: Callable[..., Any]) -> Callable[..., Lanes]:
    """Declare an intrinsic from a function that returns its signature and its code generator."""
    declared: Callable[..., Lanes] = intrinsic(typer)
    return declared


def _row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of a row, where the first two arguments are the array and the row."""
    kind = signature.args[0]
    if (kind.dtype, kind.ndim, kind.layout) != (types.float32, 2, "C"):
        raise TypeError(f"Lanes are rows of a C-ordered float32 matrix, not of {kind}.")
    data = context.make_array(kind)(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [arguments[1]])


@_declare_intrinsic
def load(typing_context: Any, array: Any, row: Any) -> Any:
    """``load(array, row)`` reads a row of an (any, WIDTH) array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_row_pointer(context, builder, signature, arguments), align=4)

    return _LANES(array, types.intp), generate


@_declare_intrinsic
def store(typing_context: Any, array: Any, row: Any, lanes: Any) -> Any:
    """``store(array, row, lanes)`` overwrites a row of an (any, WIDTH) array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _row_pointer(context, builder, signature, arguments), align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, _LANES), generate


@_declare_intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    """``splat(value)`` copies a number into every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _INDICES([0] * WIDTH))

    return _LANES(types.float32), generate


def _call_llvm(builder: Any, name: str, arguments: Any, result: Any = _VECTOR) -> Any:
    """Emit a call of the LLVM intrinsic `name` on float32 vectors, assuming that none is NaN."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, arguments, fastmath=["nnan", "nsz", "reassoc"])


@_declare_intrinsic
def rint(typing_context: Any, lanes: Any) -> Any:
    """``rint(lanes)`` rounds each lane to the nearest whole number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call_llvm(builder, "rint", arguments)

    return _LANES(_LANES), generate


@_declare_intrinsic
def min_max(typing_context: Any, one: Any, other: Any) -> Any:
    """``min_max(one, other)`` returns the lane-wise minimum and the lane-wise maximum."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pair = [_call_llvm(builder, name, arguments) for name in ("minnum", "maxnum")]
        return context.make_tuple(builder, signature.return_type, pair)

    return types.UniTuple(_LANES, 2)(_LANES, _LANES), generate


@_declare_intrinsic
def reduce_sum(typing_context: Any, lanes: Any) -> Any:
    """``reduce_sum(lanes)`` returns the sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero = ir.FloatType()(0.0)
        return _call_llvm(builder, "vector.reduce.fadd", [zero, *arguments], ir.FloatType())

    return types.float32(_LANES), generate


@_declare_intrinsic
def reduce_max(typing_context: Any, lanes: Any) -> Any:
    """``reduce_max(lanes)`` returns the largest of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call_llvm(builder, "vector.reduce.fmax", arguments, ir.FloatType())

    return types.float32(_LANES), generate


@_declare_intrinsic
def select_less(typing_context: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """``select_less(left, right, then, otherwise)`` is ``where(left < right, then, otherwise)``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return _LANES(_LANES, _LANES, _LANES, _LANES), generate


def _overload_operator(operation: Callable[..., Any], opcode: str) -> None:
    """Make a binary Python operator on `Lanes` emit the LLVM instruction `opcode`."""

    @_declare_intrinsic
    def apply(typing_context: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, opcode)(*arguments, flags=["contract"])

        return _LANES(_LANES, _LANES), generate

    def select(left, right):  # type: ignore[no-untyped-def]  # Numba compares the signatures.
        return (lambda left, right: apply(left, right)) if left == right == _LANES else None

    overload(operation)(select)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")


def aligned_rows(count: int, width: int = WIDTH, dtype: DTypeLike = np.float32) -> Array:
    """Return `count` rows of zeros, each of `width` or as many more as fill whole cache lines."""
    itemsize = np.dtype(dtype).itemsize
    per_line = _LINE_BYTES // itemsize
    width += -width % per_line
    buffer = np.zeros(count * width + per_line, dtype)
    start = -buffer.ctypes.data % _LINE_BYTES // itemsize
    return buffer[start : start + count * width].reshape(count, width)


def pack_lanes(vectors: Array) -> Array:
    """Pack (L, d) vectors, one per lane, into zero-padded float32 (⌈L / WIDTH⌉, d, WIDTH)."""
    count, dim = vectors.shape
    starts = range(0, count, WIDTH)
    groups = aligned_rows(len(starts) * dim).reshape(len(starts), dim, WIDTH)
    for group, start in zip(groups, starts, strict=True):
        group[:, : count - start] = vectors[start : start + WIDTH].T
    return groups


@compiled
def centre_points(points: Array, centre: Array, centred: Array) -> None:
    """Write ``points - centre`` into the first rows of the float32 array `centred`.

    The subtraction is in float64, so points far from the origin keep their precision.
    """
    for i in range(len(points)):
        for k in range(len(centre)):
            centred[i, k] = points[i, k] - centre[k]


@compiled
def project(points: Array, count: int, group: Array, projections: Array) -> None:
    """Write ``points[:count] @ group`` into the first rows of `projections`.

    All three are float32, and `group` is one (d, WIDTH) entry of the result of `pack_lanes`.
    """
    last = count - 1
    for i0 in range(0, count, 4):
        i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
        sum0 = sum1 = sum2 = sum3 = splat(0.0)
        for k in range(len(group)):
            column = load(group, k)
            sum0 = sum0 + splat(points[i0, k]) * column
            sum1 = sum1 + splat(points[i1, k]) * column
            sum2 = sum2 + splat(points[i2, k]) * column
            sum3 = sum3 + splat(points[i3, k]) * column
        store(projections, i0, sum0)
        store(projections, i1, sum1)
        store(projections, i2, sum2)
        store(projections, i3, sum3)
