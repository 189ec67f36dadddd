"""The operators of com.microsoft that ONNX Runtime's quantiser writes."""

from collections.abc import Callable, Sequence
from operator import add, mul
from typing import Any

from devices.kernel.dtypes import F32
from engine import ir
from engine.frontends.onnx.ops.contrib.attention.multi_head import attend_to_self
from engine.frontends.onnx.ops.contrib.fused import DOMAIN, embed_layer_normalization
from engine.frontends.onnx.ops.standard.math import activations
from engine.frontends.onnx.ops.standard.math.reductions import flattened_along
from engine.frontends.onnx.ops.standard.nn import pooling
from engine.frontends.onnx.ops.standard.nn.quantisation import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    qlinear_conv,
    quantize_linear,
)
from engine.frontends.onnx.ops.standard.nn.recurrent import lstm
from engine.frontends.onnx.registry import operator
from engine.ir import Value

operator("QuantizeLinear", domain=DOMAIN)(quantize_linear)
operator("DequantizeLinear", domain=DOMAIN)(dequantize_linear)


def _requantised(y: Value, like: Value, scale: Value, zero: Value | None = None) -> Value:
    return quantize_linear(y, scale, ir.constant(0, like.dtype) if zero is None else zero)


def _register(name: str, function: Callable[..., Value], count: int = 1) -> None:
    """Each of `count` inputs has its scale and its zero point, and then come the result's."""

    @operator(f"QLinear{name}", domain=DOMAIN)
    def in_floats(*operands: Value, channels_last: int = 0, **attributes: Any) -> Value:
        reals, (y_scale, *y_zero) = _dequantised(operands[: 3 * count]), operands[3 * count :]
        y = function(*(ir.move_axis(x, -1, 1) if channels_last else x for x in reals), **attributes)
        y = ir.move_axis(y, 1, -1) if channels_last else y
        return _requantised(y, operands[0], y_scale, *y_zero)


def _softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    """Here `opset` is an attribute: the version of Softmax that the node replaced."""
    return ir.softmax(x, axis) if opset >= 13 else flattened_along(ir.softmax, x, axis=axis)


def _mean(x: Value, *, axes: Sequence[int], keepdims: int) -> Value:
    return ir.mean(x, axes or range(x.rank), bool(keepdims))


_register("ReduceMean", _mean)
_register("Sigmoid", activations.sigmoid)
_register("LeakyRelu", activations.leaky_relu)
_register("Softmax", _softmax)
_register("AveragePool", pooling.average_pool)
_register("GlobalAveragePool", pooling.global_average_pool)
_register("Add", add, 2)
_register("Mul", mul, 2)


def _dequantised(triples: tuple[Value, ...]) -> list[Value]:
    """Each tensor is followed by its scale and its zero point."""
    return [dequantize_linear(*triples[n : n + 3]) for n in range(0, len(triples), 3)]


@operator("QLinearConcat", domain=DOMAIN)
def qlinear_concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    return quantize_linear(ir.concat(_dequantised(triples), axis), y_scale, y_zero)


@operator("QLinearWhere", domain=DOMAIN)
def qlinear_where(condition: Value, *operands: Value) -> Value:
    return quantize_linear(ir.where(condition, *_dequantised(operands[:6])), *operands[6:])


@operator("QLinearConv", domain=DOMAIN)
def qlinear_conv_in_any_order(
    x: Value, *operands: Value, channels_last: int = 0, **attributes: Any
) -> Value:
    y = qlinear_conv(ir.move_axis(x, -1, 1) if channels_last else x, *operands, **attributes)
    return ir.move_axis(y, 1, -1) if channels_last else y


@operator("QGemm", domain=DOMAIN)
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    left, right = (ir.transpose(x, [1, 0]) if flip else x for x, flip in ((a, transA), (b, transB)))
    total = matmul_integer(left, right, a_zero, b_zero)
    y = (total if bias is None else total + bias).cast(F32) * (a_scale * b_scale * alpha)
    return y if y_scale is None else _requantised(y, a, y_scale, y_zero)


@operator("MatMulIntegerToFloat", domain=DOMAIN)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = matmul_integer(a, b, a_zero, b_zero).cast(F32) * (a_scale.cast(F32) * b_scale.cast(F32))
    return (y if bias is None else y + bias.cast(F32)).cast(a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    steps, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(steps, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("DynamicQuantizeLSTM", domain=DOMAIN)
def dynamic_quantize_lstm(
    x: Value, w: Value, r: Value, *operands: Any, **attributes: Any
) -> list[Value]:
    """The input is quantised as a whole, and the hidden state anew at each step."""
    *others, w_scale, w_zero, r_scale, r_zero = operands
    if len(others) != 5 or (w.rank, r.rank) != (3, 3):
        raise ir.invalid("it needs 12 inputs, of which W and R have 3 axes")
    factors = {"W": (w_scale, w_zero), "R": (r_scale, r_zero)}
    for name, pair in factors.items():
        for factor in pair:
            sizes = [w.shape[0], w.shape[2]][: max(factor.rank, 1)]
            ir.require_shape(factor, sizes, f"the scale or zero point of {name}")

    def multiply(rows: Value, matrix: Value, direction: int, name: str) -> Value:
        scale, zero = (ir.take(factor, ir.constant(direction), 0) for factor in factors[name])
        return dynamic_quantize_matmul(rows, matrix, scale, zero)

    w, r = ir.move_axis(w, 1, 2), ir.move_axis(r, 1, 2)
    return lstm(x, w, r, *others, multiply=multiply, **attributes)


@operator("QAttention", domain=DOMAIN)
def quantised_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    outputs: int,
    **attributes: Any,
) -> list[Value]:
    x_scale = ir.reshape(x_scale, [])
    joined = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    parts = ir.split(joined, -1, [joined.shape[-1] // 3] * 3)
    return attend_to_self(parts, mask, past, outputs=outputs, **attributes)


@operator("QEmbedLayerNormalization", domain=DOMAIN)
def quantised_embed_layer_normalization(
    ids: Value, segment_ids: Value | None, *operands: Any, epsilon: float = 1e-12
) -> list[Value]:
    """Three tables, gamma and beta are followed by the mask, their scales and their zero points."""
    triples = zip(operands[:5], operands[6:11], operands[11:], strict=True)
    real: list[Any] = [None if each[0] is None else dequantize_linear(*each) for each in triples]
    words, places, segments, gamma, beta = real
    return embed_layer_normalization(
        ids, segment_ids, words, places, segments, gamma, beta, operands[5], epsilon=epsilon
    )
