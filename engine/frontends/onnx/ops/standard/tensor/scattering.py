"""Operators that write elements at positions that another tensor gives."""

from collections.abc import Sequence

from devices.kernel.dtypes import BOOL, F64, I64, U64, is_float, is_integer
from devices.kernel.symbolic import flatten, strides_for
from engine import ir
from engine.frontends.onnx.ops.standard.tensor.gathering import require_within
from engine.frontends.onnx.ops.standard.windows import window_of
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value
from engine.ir.content import per_axis


def _checked(index: Expr, size: Dim) -> Expr:
    inside = (index >= 0) & (index < size)
    return ir.when(inside, index, ir.fault(I64, "an index is out of range"))


def _position(index: Expr, size: Dim) -> Expr:
    """An index from the model, which may count from the end."""
    if not is_integer(index.dtype):
        raise ir.invalid(f"an index must be an integer, not {index.dtype}")
    return _checked(ir.wrap(index, size).cast(I64), size)


def _scattered(x: Value, leading: int, rows: Value, updates: Value, reduction: str) -> Value:
    """`rows` are flat positions in the `leading` axes of `x`."""
    width = ir.product(x.shape[leading:])
    base = ir.reshape(x, [ir.product(x.shape[:leading]), width])
    rows = ir.reshape(rows, [rows.size])
    updates = ir.reshape(updates, [rows.size, width])
    if reduction == "none":
        result = ir.scatter(base, rows, updates)
    elif reduction == "mean":
        result = _scattered_mean(base, rows, updates)
    elif reduction in ("add", "mul", "min", "max"):
        logical = {"add": "max", "mul": "min"} if x.dtype == BOOL else {}
        kind = logical.get(reduction, reduction)
        result = ir.scatter(ir.widened(base), rows, ir.widened(updates), kind)
    else:
        raise ir.invalid(f"there is no reduction {reduction!r}")
    return ir.reshape(result.cast(x.dtype), x.shape)


def _scattered_mean(base: Value, rows: Value, updates: Value) -> Value:
    """Each term is divided before it is added, so that no sum overflows."""
    if not (is_float(base.dtype) or is_integer(base.dtype)):
        raise ir.invalid("a mean needs numbers")
    ones = [ir.full([x.shape[0], 1], 1, I64) for x in (base, updates)]
    wide = F64 if is_float(base.dtype) else U64 if base.dtype == U64 else I64
    counts = ir.scatter(ones[0], rows, ones[1], "add").cast(wide)
    terms = [(base.cast(wide), counts), (updates.cast(wide), ir.take(counts, rows, 0))]
    own, others = (term / count for term, count in terms)
    quotient = ir.scatter(own, rows, others, "add")
    if wide == F64:
        return quotient
    own, others = (term - term / count * count for term, count in terms)
    rest = ir.scatter(own, rows, others, "add")
    return quotient + rest / counts - (rest / counts * counts > rest).cast(wide)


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

    return _scattered(x, depth, ir.tabulate(indices.shape[:-1], row), updates, reduction)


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

    return _scattered(x, x.rank, ir.tabulate(indices.shape, row), updates, reduction)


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
        return _checked(place, length) + flatten(i[:axis], cache.shape[:axis]) * length

    return _scattered(cache, axis + 1, ir.tabulate(update.shape[: axis + 1], row), update, "none")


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
    rows = ir.elementwise(lambda place: _checked(place, zeros.size), indices)
    return _scattered(zeros, zeros.rank, rows, x, "none")
