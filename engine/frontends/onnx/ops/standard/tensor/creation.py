"""Operators that make a tensor from attributes, sizes or a few scalars."""

from typing import Any

import numpy as np

from devices.kernel.dtypes import F32, F64, I64, STRING, Array, is_float
from engine import ir
from engine.frontends.onnx.protos import dtype_of
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value
from engine.ir.shape_tensors import per_axis
from engine.ir.sizes import assume_if_typical, clamped

_CONSTANT_DTYPES = {
    "value": None,
    "sparse_value": None,
    "value_float": F32,
    "value_floats": F32,
    "value_int": I64,
    "value_ints": I64,
    "value_string": STRING,
    "value_strings": STRING,
}


@operator("Constant")
def constant(**attributes: Any) -> Value:
    if len(attributes) != 1 or not attributes.keys() <= _CONSTANT_DTYPES.keys():
        raise ir.invalid(f"it needs exactly one value attribute, and has {sorted(attributes)}")
    ((name, value),) = attributes.items()
    return ir.constant(value, _CONSTANT_DTYPES[name])


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros(1, F32) if value is None else value
    return ir.full(per_axis(shape), fill.item(), fill.dtype)


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ir.from_dims(x.shape[start:end])


@operator("Size")
def size_of(x: Value) -> Value:
    return ir.from_dims([x.size], shape=())


@operator("Range", since=11)
def range_of(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    if not start.dtype == limit.dtype == delta.dtype:
        raise ir.invalid("the start, the limit and the delta must have one dtype")
    scalars = [ir.reshape(x, []) for x in (start, limit, delta)]
    if is_float(start.dtype):
        dtype = start.dtype if start.dtype in (F32, F64) else dtype_of(stash_type)
        return _float_range(*(x.cast(dtype) for x in scalars)).cast(start.dtype)
    first, end, step = (ir.dims(x)[0] for x in scalars)
    ir.require(1 - ir.same(step, 0), "the delta is 0")
    sign = 1 if ir.assume(step > 0) else ir.choose(step > 0, 1, -1)
    distance = (end - first) * sign
    if not assume_if_typical(distance >= 0):
        distance = clamped(distance, ir.larger(distance, 0))
    count = ir.ceil_div(distance, step * sign)
    return ir.tabulate([count], lambda i: ir.index(first + i[0] * step).cast(start.dtype))


def _float_range(start: Value, limit: Value, delta: Value) -> Value:
    steps = ir.ceil((limit - start).cast(F64) / delta.cast(F64))
    (count,) = ir.dims(ir.where(abs(steps) < 2.0**62, ir.maximum(steps, 0), -1).cast(I64))
    ir.require(count >= 0, "the delta is 0, or the range is not finite")
    return ir.tabulate([count], lambda i: start[()] + ir.lift(i[0], start.dtype) * delta[()])


@operator("EyeLike", since=9)
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    ir.require_shape(x, [None, None], "the input")
    wanted = x.dtype if dtype is None else dtype_of(dtype)
    return ir.tabulate(x.shape, lambda i: ir.lift(ir.same(i[1] - i[0], k), wanted))


@operator("OneHot", since=9)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1, opset: int) -> Value:
    classes: Dim = ir.dims(ir.reshape(depth, []).cast(I64))[0]
    axis = ir.axis_of(axis, indices.rank + 1)
    off_on = ir.reshape(values, [2])

    def at(i: Shape) -> Expr:
        hot = indices[ir.replaced(i, axis)].cast(I64)
        hot = ir.wrap(hot, classes) if opset >= 11 else hot
        return ir.where(ir.equal(hot, i[axis]), off_on[1], off_on[0])

    return ir.tabulate([*indices.shape[:axis], classes, *indices.shape[axis:]], at)
