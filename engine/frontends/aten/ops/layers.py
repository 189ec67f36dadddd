"""The operators that are kept whole so that they reach the engine's own kernels: matrix products,
convolutions, norms and attention."""

import math
from collections.abc import Sequence
from typing import Any

from devices.kernel.dtypes import BOOL, F32, I64
from engine import ir, nn
from engine.frontends.aten.ops.indexing import searchsorted
from engine.frontends.aten.ops.pointwise import add, mul, scalar
from engine.frontends.aten.registry import aten
from engine.frontends.common.linalg import determinant
from engine.frontends.common.transposed_convolution import by_phases
from engine.frontends.common.windows import Window
from engine.ir import Dim, Expr, TensorType, Value

#: Fewer rows than this are multiplied with weights that are inputs one dot product at a time.
_FEW_ROWS = 6


@aten("matmul.default mm bmm dot mv vdot _int_mm")
def matmul(out: TensorType, a: Value, b: Value, *_: Any) -> Value:
    return ir.matmul(ir.widened(a.cast(out.dtype)), ir.widened(b.cast(out.dtype)))


@aten("addmm addmv baddbmm")
def addmm(out: TensorType, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    return _added(matmul(out, a, b), bias, beta, alpha)


@aten("addbmm")
def addbmm(out: TensorType, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    return _added(ir.reduce("add", matmul(out, a, b), [0]), bias, beta, alpha)


def _added(product: Value, bias: Value, beta: Any, alpha: Any) -> Value:
    """A bias whose factor is 0 is not read, so its NaNs do not spread."""

    def at(*items: Any) -> Expr:
        total, scale, shift, factor = (scalar(x, product.dtype) for x in items)
        return mul(total, scale) if beta == 0 else add(mul(total, scale), shift, factor)

    return ir.elementwise(at, product, alpha, bias, beta)


@aten("_grouped_mm transformers::grouped_mm_fallback")
def grouped_matmul(out: TensorType, x: Value, experts: Value, ends: Value, *more: Any) -> Value:
    """The rows up to each of the `ends` are multiplied with the next of a stack of matrices."""
    if (x.rank, experts.rank) != (2, 3) or any(isinstance(each, Value) for each in more):
        raise ir.unsupported("only rows by a stack of matrices, with no bias, are implemented")
    rows, count = x.shape[0], experts.shape[0]
    chosen = searchsorted(TensorType(I64, (rows,)), ends, ir.arange(rows), right=True)
    matrices = ir.take(ir.widened(experts), ir.minimum(chosen, count - 1), 0)
    y = ir.squeeze(ir.matmul(ir.unsqueeze(ir.widened(x), [1]), matrices), [1])
    return ir.where(ir.unsqueeze(chosen, [1]) < count, y, 0)


@aten("linear.default")
def linear(out: TensorType, x: Value, weight: Value, bias: Value | None) -> Value:
    x, weight = ir.widened(x), ir.widened(weight)
    if weight.rank == 1:
        return nn.affine(ir.matmul(x, weight), None, bias)
    if weight.known or x.known or x.dtype != F32:
        return nn.affine(ir.matmul(x, ir.transpose(weight, [1, 0])), None, bias)
    # A GEMM packs its second operand. Weights that are read in each call go first instead.
    count, depth = ir.product(x.shape[:-1]), ir.require_same(x.shape[-1], weight.shape[1], "sizes")
    rows = ir.reshape(x, [count, depth])
    if ir.assume(count < _FEW_ROWS):
        y = ir.tabulate(
            [count, weight.shape[0]],
            lambda i: ir.fold("add", [depth], lambda k: rows[i[0], k[0]] * weight[i[1], k[0]]),
        )
    else:
        ir.assume(count >= _FEW_ROWS)
        y = ir.transpose(ir.matmul(weight, ir.transpose(rows, [1, 0])), [1, 0])
    return nn.affine(ir.reshape(y, out.shape), None, bias)


def window_of(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    """One value may stand for all the spatial axes."""

    def per_axis(values: Sequence[Any] | int) -> tuple[Any, ...]:
        given = (values,) if isinstance(values, int) else tuple(values)
        return given * rank if len(given) == 1 else given

    taps, strides, dilations = (
        tuple(map(ir.static_size, per_axis(each))) for each in (kernel, stride or kernel, dilation)
    )
    return Window(taps, strides, dilations, per_axis(padding), per_axis(padding))


@aten("convolution")
def convolution(
    out: TensorType,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    dilation: Sequence[Dim],
    transposed: bool,
    output_padding: Sequence[Dim],
    groups: Dim,
) -> Value:
    x, weight, groups = ir.widened(x), ir.widened(weight), ir.static_size(groups)
    window = window_of(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    if transposed:
        y = by_phases(x, weight, window, groups, window.before, out.shape[2:])
    else:
        y = window.convolve(x, weight, groups)
    return nn.affine(y, None, _per_channel(bias, y))


def _per_channel(parameter: Value | None, x: Value) -> Any:
    return None if parameter is None else ir.reshape(parameter, [x.shape[1], *[1] * (x.rank - 2)])


@aten("_native_batch_norm_legit_no_training")
def batch_norm(
    out: TensorType,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    x = ir.widened(x)
    scale = nn.affine(1 / ir.sqrt(variance.cast(x.dtype) + epsilon), weight)
    shift = nn.affine(-mean.cast(x.dtype) * scale, None, bias)
    nothing = ir.full([0], 0, x.dtype)
    return [nn.affine(x, _per_channel(scale, x), _per_channel(shift, x)), nothing, nothing]


@aten("native_layer_norm")
def layer_norm(
    out: TensorType,
    x: Value,
    shape: Sequence[Dim],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
) -> list[Value]:
    y, mean, inverse = nn.standardised(x, range(-len(shape), 0), epsilon)
    return [nn.affine(y, weight, bias), mean, inverse]


@aten("rms_norm.default")
def rms_norm(
    out: TensorType, x: Value, shape: Sequence[Dim], weight: Value | None, epsilon: float | None
) -> Value:
    x = ir.widened(x)
    epsilon = 2.0 ** (-23 if x.dtype == F32 else -52) if epsilon is None else epsilon
    return nn.affine(nn.standardised(x, range(-len(shape), 0), epsilon, centred=False)[0], weight)


@aten("native_group_norm")
def group_norm(
    out: TensorType,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    images: Dim,
    channels: Dim,
    pixels: Dim,
    groups: int,
    epsilon: float,
) -> list[Value]:
    grouped = ir.reshape(x, [images, groups, channels // groups, *x.shape[2:]])
    y, *statistics = nn.standardised(grouped, range(2, grouped.rank), epsilon)
    y = nn.affine(ir.reshape(y, x.shape), _per_channel(weight, x), _per_channel(bias, x))
    return [y, *(ir.reshape(statistic, [images, groups]) for statistic in statistics)]


@aten("scaled_dot_product_attention.default")
def attention(
    out: TensorType,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    """The recorder has taken attention with dropout apart."""
    *batch, heads, queries, _ = (1, 1, *out.shape)[-max(len(out.shape), 4) :]

    def with_four_axes(x: Value) -> Value:
        x = ir.unsqueeze(x, range(len(batch) + 3 - x.rank))
        if len(batch) > 1 or x.shape[0] != 1 or x is not mask:
            x = ir.expand(x, [*batch, *x.shape[-3:]])
        return ir.reshape(x, [ir.product(x.shape[:-3]), *x.shape[-3:]])

    q, k, v = (with_four_axes(ir.widened(x)) for x in (q, k, v))
    q, mods = ir.expand(q, [1, heads, queries, 1]), [nn.window(0)] if is_causal else []
    if mask is None:
        return ir.reshape(nn.attention(q, k, v, mods, scale=scale).output, out.shape)
    bias = with_four_axes(mask)
    bias = ir.where(bias, ir.constant(0, q.dtype), -math.inf) if mask.dtype == BOOL else bias
    # A query that may see no key gives zeros. Any other NaN stays.
    is_blind = ir.equal(ir.reduce("max", ir.widened(bias), [-1], keepdims=True), -math.inf)
    y = nn.attention(q, k, v, [*mods, lambda x: x + bias.cast(x.dtype)], scale=scale).output
    return ir.reshape(ir.where(is_blind, 0, y), out.shape)


@aten("linalg_det.default")
def det(out: TensorType, x: Value) -> Value:
    return determinant(x)
