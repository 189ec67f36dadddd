"""Operators that read elements at positions that another tensor gives."""

from engine import ir
from engine.frontends.common.indexing import checked_lengths, require_within
from engine.frontends.onnx.registry import operator
from engine.ir import Expr, Shape, Value


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ir.take(x, indices, axis)


@operator("GatherElements", since=11)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = ir.axis_of(axis, x.rank)
    require_within(indices, x, axis)
    return ir.tabulate(
        indices.shape, lambda i: x[ir.replaced(i, axis, ir.wrap(indices[i], x.shape[axis]))]
    )


@operator("GatherND", since=11)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise ir.invalid(f"batch_dims is {batch_dims}, which the ranks do not allow")
    depth, outer = ir.static_size(indices.shape[-1]), indices.rank - 1
    if batch_dims + depth > x.rank:
        raise ir.invalid(f"an index has {depth} parts, which is more than the data has axes")
    for axis in range(batch_dims):
        ir.require_same(x.shape[axis], indices.shape[axis], "the batch sizes")

    def at(i: Shape) -> Expr:
        parts = [ir.wrap(indices[(*i[:outer], n)], x.shape[batch_dims + n]) for n in range(depth)]
        return x[(*i[:batch_dims], *parts, *i[outer:])]

    return ir.tabulate([*indices.shape[:-1], *x.shape[batch_dims + depth :]], at)


@operator("ReverseSequence", since=10)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2:
        raise ir.invalid("the batch and time axes must be 0 and 1")
    ir.require_shape(lengths, [x.shape[batch_axis]], "the lengths")
    lengths = checked_lengths(lengths, x.shape[time_axis])

    def at(i: Shape) -> Expr:
        length, time = lengths[i[batch_axis]], ir.index(i[time_axis])
        return x[ir.replaced(i, time_axis, ir.where(time < length, length - 1 - time, time))]

    return ir.tabulate(x.shape, at)
