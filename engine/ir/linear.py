"""Matrix products and convolutions, each sent to the primitive that suits its kind."""

from collections.abc import Sequence

from devices.kernel.dtypes import F32, I16, I32, DType
from devices.kernel.expr import Expr
from devices.kernel.symbolic import Dim, Shape, product
from engine.graph.primitives import Conv, MatMul
from engine.graph.types import TensorType
from engine.graph.value import Value
from engine.ir.maps import broadcast_shapes, checked_shape, fold, tabulate
from engine.ir.movement import (
    expand,
    move_axis,
    pad,
    padded,
    reshape,
    squeeze,
    transpose,
    unsqueeze,
)
from engine.ir.reductions import widened
from engine.ir.sizes import invalid, require_same, static_size
from engine.ir.tracer import tracer

#: With fewer input channels than this, padding first lets a window's row be one long dot product.
_FEW_CHANNELS = 8


def matmul(a: Value, b: Value) -> Value:
    """As NumPy's, except that int16 operands give int32. Quantised products should use that."""
    if a.dtype != b.dtype or 0 in (a.rank, b.rank):
        raise invalid(f"cannot multiply {a.type} by {b.type}")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1])), [-1])
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b), [-2])
    k = require_same(a.shape[-1], b.shape[-2], "inner sizes")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, n = a.shape[-2], b.shape[-1]
    left, right = widened(a), widened(b)
    if all(size == 1 for size in b.shape[:-2]):
        left, right = reshape(left, [product(a.shape[:-1]), k]), reshape(right, [k, n])
    else:
        left = expand(left, [*batch, m, k])
        right = unsqueeze(right, range(left.rank - right.rank))
        shared = [1 if size == 1 else whole for size, whole in zip(right.shape, batch)]
        right = expand(right, [*shared, k, n])
    return reshape(_product(left, right), [*batch, m, n]).cast(_result_dtype(a.dtype))


def _result_dtype(dtype: DType) -> DType:
    return I32 if dtype == I16 else dtype


def _product(a: Value, b: Value) -> Value:
    dtype = _result_dtype(a.dtype)
    shape = (*a.shape[:-1], b.shape[-1])
    if a.dtype in (F32, I16) and shape[-1] != 1 and 0 not in (*shape, a.shape[-1]):
        return tracer().emit(MatMul(), [a, b], [TensorType(dtype, shape)])[0]

    def at(i: Shape) -> Expr:
        batch = [0 if size == 1 else n for n, size in zip(i[:-2], b.shape)]
        return fold(
            "add",
            [a.shape[-1]],
            lambda k: a[(*i[:-1], *k)].cast(dtype) * b[(*batch, *k, i[-1])].cast(dtype),
        )

    return tabulate(shape, at)


def conv(
    x: Value,
    w: Value,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[Dim],
    after: Sequence[Dim],
    groups: int = 1,
) -> Value:
    """`[image, channels, *sizes]` by `[out, channels / groups, *window]`, padded with zeros.

    Dtypes are as in `matmul`. The work is done channels-last; the transposes here cancel between
    one convolution and the next when layouts are chosen.
    """
    spatial = x.rank - 2
    if x.dtype != w.dtype or w.rank != x.rank or spatial < 1:
        raise invalid(f"cannot convolve {x.type} with {w.type}")
    if any(len(values) != spatial for values in (strides, dilations, before, after)):
        raise invalid(f"strides, dilations and pads must each have {spatial} axes")
    out, k, *window = map(static_size, w.shape)
    if min(*strides, *dilations, *window, groups) < 1 or out % groups:
        raise invalid("strides, dilations, window and groups must be positive, and groups divide")
    require_same(x.shape[1], k * groups, "the channels of the input and the weights")
    pixels = checked_shape(
        [
            (size + low + high - (taps - 1) * dilation - 1) // stride + 1
            for size, low, high, taps, dilation, stride in zip(
                x.shape[2:], before, after, window, dilations, strides
            )
        ]
    )
    data = move_axis(widened(x), 1, -1)
    weights = reshape(widened(w), [groups, out // groups, k, *window])
    weights = transpose(weights, [0, *range(3, weights.rank), 2, 1])
    shape = (x.shape[0], *pixels, out)
    geometry = Conv(tuple(strides), tuple(dilations), tuple(before))
    unpadded = all(amount == 0 for amount in (*before, *after))
    if groups == 1 and unpadded and {*window, *strides} == {1}:
        result = matmul(data, reshape(weights, [k, out]))
    elif data.dtype not in (F32, I16) or (k == 1 and groups > 1) or out == groups or k * out == 0:
        result = _conv_by_folds(data, weights, geometry, shape)
    else:
        if k < _FEW_CHANNELS and groups == 1 and not unpadded:
            data = pad(data, [0, *before, 0], [0, *after, 0])
            geometry = Conv(geometry.strides, geometry.dilations, (0,) * spatial)
        tensor = TensorType(_result_dtype(data.dtype), shape)
        (result,) = tracer().emit(geometry, [data, weights], [tensor])
    return move_axis(result, -1, 1).cast(_result_dtype(x.dtype))


def _conv_by_folds(x: Value, w: Value, geometry: Conv, shape: Shape) -> Value:
    """For depthwise filters, which vectorise across channels, and for unusual dtypes."""
    groups, *window, k, n = w.shape
    dtype = _result_dtype(x.dtype)
    filters = reshape(move_axis(w, 0, -2), [*window, k, groups * n])

    def at(i: Shape) -> Expr:
        def item(r: Shape) -> Expr:
            pixel = [
                p * stride + tap * dilation - low
                for p, tap, stride, dilation, low in zip(
                    i[1:-1], r, geometry.strides, geometry.dilations, geometry.pads
                )
            ]
            sample = padded(x, [i[0], *pixel, i[-1] // n * k + r[-1]], 0)
            return sample.cast(dtype) * filters[(*r, i[-1])].cast(dtype)

        return fold("add", [*window, k], item)

    return tabulate(shape, at)
