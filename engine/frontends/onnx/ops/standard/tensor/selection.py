"""Operators that pick out elements by their values."""

import numpy as np

from devices.kernel.dtypes import BOOL, I64, STRING, Array, is_float
from engine import ir
from engine.frontends.common.indexing import flattened, non_zero, placed, true_positions
from engine.frontends.onnx.ops.standard.older_opsets import with_attributes
from engine.frontends.onnx.registry import operator
from engine.ir import Expr, Shape, TensorType, Value

operator("NonZero", since=9)(non_zero)


@operator("Compress", since=9)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    ir.require_shape(condition, [None], "the condition")
    x, axis = (flattened(x), 0) if axis is None else (x, ir.axis_of(axis, x.rank))
    mask = ir.narrow(condition, 0, 0, ir.smaller(condition.size, x.shape[axis]))
    return ir.take(x, true_positions(mask.cast(BOOL))[0], axis)


@with_attributes("TopK", k=I64)
@operator("TopK", since=10)
def top_k(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    axis = ir.axis_of(axis, x.rank)
    order = ir.argsort(x, axis, descending=bool(largest), k=ir.dims(ir.reshape(k, []))[0])
    return [ir.tabulate(order.shape, lambda i: x[ir.replaced(i, axis, order[i])]), order]


@operator("Unique", since=11)
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x, axis = (flattened(x), 0) if axis is None else (x, ir.axis_of(axis, x.rank))
    if x.rank == 1 and x.dtype != STRING:
        keys = ir.widened(x)
    else:
        slices = ir.move_axis(ir.widened(x), axis, 0)
        (keys,) = ir.call_host("rank_slices", [slices], [TensorType(I64, slices.shape[:1])])
    order = ir.argsort(keys, 0)
    heads, running = true_positions(_changes(ir.take(keys, order, 0)))
    firsts = ir.take(order, heads, 0)
    counts = ir.tabulate(heads.shape, lambda i: ir.padded(heads, [i[0] + 1], keys.size) - heads[i])
    inverse = placed(running - 1, order, keys.size)
    if not sorted:
        arrival = ir.argsort(firsts, 0)
        firsts, counts = ir.take(firsts, arrival, 0), ir.take(counts, arrival, 0)
        inverse = ir.take(placed(ir.arange(heads.size), arrival, heads.size), inverse, 0)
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
