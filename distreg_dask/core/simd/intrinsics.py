"""Sixteen float32 values that compiled loops hold in registers and work on at once.

Numba vectorises only simple inner loops. Here each lane is a direction or a frequency, so a
product, a sorting network or a polynomial serves sixteen of them with no shuffling. LLVM maps
the type to whichever vector instructions the processor has. Lanes support ``+``, ``-`` and ``*``.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from distreg_dask.core.arrays import Array
from distreg_dask.core.jit import compiled

WIDTH = 16

Lanes: TypeAlias = Any

_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
_INDICES = ir.VectorType(ir.IntType(32), WIDTH)


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_LANES = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _instruction(typer: Callable[..., Any]) -> Callable[..., Lanes]:
    """Declare a function of compiled code by its signature and the IR that it emits."""
    declared: Callable[..., Lanes] = intrinsic(typer)
    return declared


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0]
    if (kind.dtype, kind.ndim, kind.layout) != (types.float32, 2, "C"):
        raise TypeError(f"Lanes are rows of a C-ordered float32 matrix, not of {kind}.")
    data = context.make_array(kind)(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [arguments[1]])


@_instruction
def load(typing_context: Any, array: Any, row: Any) -> Any:
    """``load(array, row)``: a row of an (any, WIDTH) array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _LANES(array, types.intp), generate


@_instruction
def store(typing_context: Any, array: Any, row: Any, lanes: Any) -> Any:
    """``store(array, row, lanes)``: overwrite a row of an (any, WIDTH) array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, _LANES), generate


@_instruction
def splat(typing_context: Any, value: Any) -> Any:
    """``splat(value)``: a number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _INDICES([0] * WIDTH))

    return _LANES(types.float32), generate


def _call(builder: Any, name: str, arguments: Any, result: Any = _VECTOR) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, arguments, fastmath=["nnan", "nsz", "reassoc"])


@_instruction
def nearest(typing_context: Any, lanes: Any) -> Any:
    """``nearest(lanes)``: the nearest whole numbers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "rint", arguments)

    return _LANES(_LANES), generate


@_instruction
def in_order(typing_context: Any, one: Any, other: Any) -> Any:
    """``in_order(one, other)``: the lesser and the greater of each lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pair = [_call(builder, name, arguments) for name in ("minnum", "maxnum")]
        return context.make_tuple(builder, signature.return_type, pair)

    return types.UniTuple(_LANES, 2)(_LANES, _LANES), generate


@_instruction
def total(typing_context: Any, lanes: Any) -> Any:
    """``total(lanes)``: the sum across the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero = ir.FloatType()(0.0)
        return _call(builder, "vector.reduce.fadd", [zero, *arguments], ir.FloatType())

    return types.float32(_LANES), generate


@_instruction
def greatest(typing_context: Any, lanes: Any) -> Any:
    """``greatest(lanes)``: the maximum across the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "vector.reduce.fmax", arguments, ir.FloatType())

    return types.float32(_LANES), generate


@_instruction
def if_less(typing_context: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """``if_less(left, right, then, otherwise)``: choose lane by lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return _LANES(_LANES, _LANES, _LANES, _LANES), generate


def _define(operation: Callable[..., Any], opcode: str) -> None:
    @_instruction
    def apply(typing_context: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, opcode)(*arguments, flags=["contract"])

        return _LANES(_LANES, _LANES), generate

    def select(left, right):  # type: ignore[no-untyped-def]  # Numba compares the signatures.
        return (lambda left, right: apply(left, right)) if left == right == _LANES else None

    overload(operation)(select)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


def lane_rows(count: int) -> Array:
    """A zeroed (count, WIDTH) float32 array in which no row straddles two cache lines."""
    buffer = np.zeros((count + 1) * WIDTH, np.float32)
    start = -buffer.ctypes.data % (4 * WIDTH) // 4
    return buffer[start : start + count * WIDTH].reshape(count, WIDTH)


def in_lanes(vectors: Array) -> Array:
    """(L, d) vectors as (⌈L / WIDTH⌉, d, WIDTH) float32 groups, padded with zeros."""
    count, dim = vectors.shape
    padded = np.pad(vectors, ((0, -count % WIDTH), (0, 0)))
    groups = lane_rows(padded.size // WIDTH).reshape(len(padded) // WIDTH, dim, WIDTH)
    groups[:] = padded.reshape(len(groups), WIDTH, dim).transpose(0, 2, 1)
    return groups


@compiled
def centre_points(points: Array, centre: Array, centred: Array) -> None:
    """Subtract in float64, and only then round into the first rows of float32 `centred`."""
    for i in range(len(points)):
        for k in range(len(centre)):
            centred[i, k] = points[i, k] - centre[k]


@compiled
def project(points: Array, count: int, group: Array, projections: Array) -> None:
    """Multiply the first `count` float32 points by one (d, WIDTH) group of `in_lanes`."""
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
