"""Operators that pick out elements by their values."""

import numpy as np

from devices.kernel.dtypes import BOOL, I64, STRING, Array, is_float
from devices.kernel.symbolic import strides_for
from engine import ir
from engine.frontends.onnx.registry import operator
from engine.ir import Expr, Shape, TensorType, Value


def _flat(x: Value) -> Value:
    return ir.reshape(x, [x.size])


def _placed(values: Value, places: Value, count: ir.Dim) -> Value:
    """A vector with each value at its place, unless that is negative."""
    return _flat(ir.scatter(ir.full([count, 1], 0, I64), places, ir.unsqueeze(values, [1])))


def _true_positions(mask: Value) -> tuple[Value, Value]:
    """Where a vector is true, and for each element how many are true up to and with it."""
    running = ir.cumulative("add", mask.cast(I64), 0)
    (count,) = ir.dims(ir.tabulate([], lambda _: ir.padded(running, [mask.size - 1], 0)))
    return _placed(ir.arange(mask.size), ir.where(mask, running - 1, -1), count), running


@operator("NonZero", since=9)
def non_zero(x: Value) -> Value:
    flat, _ = _true_positions(_flat(ir.not_equal(x, "") if x.dtype == STRING else x.cast(BOOL)))
    if x.rank == 0:
        return ir.full([0, flat.size], 0, I64)

    def at(i: Shape) -> Expr:
        def coordinate(axis: int) -> Expr:
            outer = flat[i[1]] / strides_for(x.shape)[axis]
            return Expr.apply("rem", outer, x.shape[axis]) if axis else outer

        return ir.pick(i[0], range(1, x.rank), coordinate)

    return ir.tabulate([x.rank, flat.size], at)


@operator("Compress", since=9)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if condition.rank != 1:
        raise ir.invalid("the condition must be a vector")
    x, axis = (_flat(x), 0) if axis is None else (x, ir.axis_of(axis, x.rank))
    mask = ir.narrow(condition, 0, 0, ir.smaller(condition.size, x.shape[axis]))
    return ir.take(x, _true_positions(mask.cast(BOOL))[0], axis)


@operator("TopK")
def top_k_by_attribute(x: Value, *, k: ir.Dim, axis: int = -1, largest: int = 1) -> list[Value]:
    axis = ir.axis_of(axis, x.rank)
    order = ir.argsort(x, axis, descending=bool(largest), k=k)
    return [ir.tabulate(order.shape, lambda i: x[ir.replaced(i, axis, order[i])]), order]


@operator("TopK", since=10)
def top_k(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    return top_k_by_attribute(x, k=ir.dims(ir.reshape(k, []))[0], axis=axis, largest=largest)


@operator("Unique", since=11)
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x, axis = (_flat(x), 0) if axis is None else (x, ir.axis_of(axis, x.rank))
    if x.rank == 1 and x.dtype != STRING:
        keys = ir.widened(x)
    else:
        slices = ir.move_axis(ir.widened(x), axis, 0)
        (keys,) = ir.call_host("rank_slices", [slices], [TensorType(I64, slices.shape[:1])])
    order = ir.argsort(keys, 0)
    heads, running = _true_positions(_changes(ir.take(keys, order, 0)))
    firsts = ir.take(order, heads, 0)
    counts = ir.tabulate(heads.shape, lambda i: ir.padded(heads, [i[0] + 1], keys.size) - heads[i])
    inverse = _placed(running - 1, order, keys.size)
    if not sorted:
        arrival = ir.argsort(firsts, 0)
        firsts, counts = ir.take(firsts, arrival, 0), ir.take(counts, arrival, 0)
        inverse = ir.take(_placed(ir.arange(heads.size), arrival, heads.size), inverse, 0)
    return [ir.take(x, firsts, axis), firsts, inverse, counts]


def _changes(x: Value) -> Value:
    """Whether each element of a sorted vector starts a run. All NaNs, which come last, are one."""

    def at(i: Shape) -> Expr:
        previous = x[i[0] - 1]
        differs = ir.not_equal(previous, x[i])
        return ir.when(
            i[0] > 0, differs & ~ir.is_nan(previous) if is_float(x.dtype) else differs, True
        )

    return ir.tabulate(x.shape, at)


@ir.host_function("rank_slices")
def _rank_slices(x: Array) -> Array:
    """Numbers that sort as the slices `x[n]` do, element by element."""
    if x.size == 0:
        return np.zeros(len(x), I64)
    elements = np.unique(x, return_inverse=True)[1].reshape(len(x), -1)
    return np.unique(elements, return_inverse=True, axis=0)[1].reshape(-1).astype(I64)
