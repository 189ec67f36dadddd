"""Operators that write elements at positions that another tensor gives."""

from collections.abc import Sequence

from devices.kernel.dtypes import I64, is_integer
from devices.kernel.symbolic import flatten, strides_for
from engine import ir
from engine.frontends.common.indexing import checked_index, require_within, scattered
from engine.frontends.onnx.ops.standard.windows import window_of
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value
from engine.ir.shape_tensors import per_axis


def _position(index: Expr, size: Dim) -> Expr:
    """An index from the model, which may count from the end."""
    if not is_integer(index.dtype):
        raise ir.invalid(f"an index must be an integer, not {index.dtype}")
    return checked_index(ir.wrap(index, size).cast(I64), size)


@operator("ScatterND", since=11)
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    depth = ir.static_size(indices.shape[-1])
    if depth > x.rank:
        raise ir.invalid(f"an index has {depth} parts, which is more than the data has axes")
    ir.require_shape(updates, [*indices.shape[:-1], *x.shape[depth:]], "the updates")

    def row(i: Shape) -> Expr:
        flat = ir.index(0)
        for axis, size in enumerate(x.shape[:depth]):
            flat = flat * size + _position(indices[(*i, axis)], size)
        return flat

    return scattered(x, depth, ir.tabulate(indices.shape[:-1], row), updates, reduction)


@operator("Scatter", since=9)
@operator("ScatterElements", since=11)
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = ir.axis_of(axis, x.rank)
    require_within(indices, x, axis)
    ir.require_shape(updates, indices.shape, "the updates")

    def row(i: Shape) -> Expr:
        along = _position(indices[i], x.shape[axis]) * strides_for(x.shape)[axis]
        return along + flatten(ir.replaced(i, axis, 0), x.shape)

    return scattered(x, x.rank, ir.tabulate(indices.shape, row), updates, reduction)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = ir.axis_of(axis, cache.rank)
    if axis == 0 or mode not in ("linear", "circular"):
        raise ir.invalid("the axis must not be the batch, and the mode must be linear or circular")
    ir.require_shape(update, ir.replaced(cache.shape, axis, update.shape[axis]), "the update")
    length = cache.shape[axis]
    ir.require(update.shape[axis] <= length, "the update is longer than the cache")
    if starts is not None:
        ir.require_shape(starts, cache.shape[:1], "the write indices")

    def row(i: Shape) -> Expr:
        place = ir.index(i[axis]) if starts is None else starts[i[0]].cast(I64) + i[axis]
        if mode == "circular":
            place = ir.wrap(ir.remainder(place, length), length)
        return checked_index(place, length) + flatten(i[:axis], cache.shape[:axis]) * length

    return scattered(cache, axis + 1, ir.tabulate(update.shape[: axis + 1], row), update, "none")


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Value:
    ir.require_shape(indices, x.shape, "the indices")
    window = window_of(x.shape[2:], kernel_shape, strides, pads=pads)
    axes = zip(x.shape[2:], window.strides, window.taps, window.before, window.after)
    sizes = [(size - 1) * stride + taps - low - high for size, stride, taps, low, high in axes]
    shape = [*x.shape[:2], *sizes] if output_shape is None else per_axis(output_shape)
    zeros = ir.full(shape, 0, x.dtype)
    rows = ir.elementwise(lambda place: checked_index(place, zeros.size), indices)
    return scattered(zeros, zeros.rank, rows, x, "none")
