"""The QOrdered operators of com.microsoft: signed bytes with no zero point, in a stated order."""

from collections.abc import Sequence

from devices.kernel.dtypes import F32, I8
from engine import ir, nn
from engine.frontends.onnx.ops.contrib.attention.multi_head import masks
from engine.frontends.onnx.ops.contrib.fused import DOMAIN, gelu
from engine.frontends.onnx.ops.contrib.qlinear import matmul_integer_to_float
from engine.frontends.onnx.ops.standard.nn.normalisation import layer_normalization
from engine.frontends.onnx.ops.standard.nn.quantisation import dequantize_linear, quantize_linear
from engine.frontends.onnx.protos import dtype_of
from engine.frontends.onnx.registry import operator
from engine.ir import Value

_BY_COLUMNS, _BY_ROWS = 0, 1


def _require_rows(*orders: int) -> None:
    if any(order != _BY_ROWS for order in orders):
        raise ir.unsupported("only weights may be in another order than by rows")


def _matrix(x: Value, order: int) -> Value:
    """The order changes how the elements lie, and not the declared shape."""
    if order not in (_BY_COLUMNS, _BY_ROWS):
        raise ir.unsupported(f"the tiled order {order} is not implemented")
    *batch, rows, columns = x.shape
    return x if order else ir.move_axis(ir.reshape(x, [*batch, columns, rows]), -1, -2)


def _steps(x: Value, scale: Value) -> Value:
    return quantize_linear(x, scale, ir.constant(0, I8))


def _rounded(x: Value, scale: Value | None) -> Value:
    return x if scale is None else dequantize_linear(_steps(x, scale), scale)


@operator("QuantizeWithOrder", domain=DOMAIN)
def quantize_with_order(x: Value, scale: Value, *, order_input: int, order_output: int) -> Value:
    _require_rows(order_input, order_output)
    return _steps(x, scale)


@operator("DequantizeWithOrder", domain=DOMAIN)
def dequantize_with_order(
    x: Value, scale: Value, *, order_input: int, order_output: int, to: int
) -> Value:
    _require_rows(order_input, order_output)
    return dequantize_linear(x, scale).cast(dtype_of(to))


@operator("QOrderedGelu", domain=DOMAIN)
def ordered_gelu(
    x: Value, x_scale: Value, y_scale: Value, *, order_X: int = 1, order_Y: int = 1
) -> Value:
    if order_X != order_Y:
        raise ir.invalid("order_X and order_Y differ")
    return _steps(gelu(dequantize_linear(x, x_scale)), y_scale)


@operator("QOrderedLayerNormalization", domain=DOMAIN)
def ordered_layer_normalization(
    x: Value,
    x_scale: Value,
    gamma: Value,
    beta: Value | None,
    y_scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    order_X: int = 1,
    order_Y: int = 1,
) -> Value:
    _require_rows(order_X, order_Y)
    real, beta = dequantize_linear(x, x_scale), None if beta is None else beta.cast(F32)
    y, *_ = layer_normalization(real, gamma.cast(F32), beta, axis=axis, epsilon=epsilon)
    return _steps(y, y_scale)


@operator("QOrderedMatMul", domain=DOMAIN)
def ordered_matmul(
    a: Value,
    a_scale: Value,
    b: Value,
    b_scale: Value,
    y_scale: Value,
    bias: Value | None = None,
    c: Value | None = None,
    c_scale: Value | None = None,
    *,
    order_A: int,
    order_B: int,
    order_Y: int,
) -> Value:
    _require_rows(order_A, order_Y)
    y = matmul_integer_to_float(a, _matrix(b, order_B), a_scale, b_scale, bias=bias)
    if c is not None:
        if c_scale is None:
            raise ir.invalid("C needs scale_C")
        y += dequantize_linear(c, c_scale)
    return _steps(y, y_scale)


@operator("QOrderedAttention", domain=DOMAIN)
def ordered_attention(
    x: Value,
    x_scale: Value,
    *operands: Value,
    num_heads: int,
    order_input: int,
    order_weight: int,
    order_output: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),  # the weights show them
) -> Value:
    """The operands come in threes, for Q, K and V: the scales of the results, the weights, their
    scales and the biases. Then come the scales of the scores, the softmax and the output."""
    _require_rows(order_input, order_output)

    def projected(scale: Value, weights: Value, weight_scale: Value, bias: Value) -> Value:
        matrix = _matrix(weights, order_weight)
        y = matmul_integer_to_float(x, matrix, x_scale, weight_scale, bias=bias)
        return nn.split_heads(_rounded(y, scale), num_heads)

    q, k, v = (projected(*operands[n:12:3]) for n in range(3))
    score_scale, weight_scale, y_scale = operands[12:15]
    mask, past, bias = (*operands[15:], None, None, None)[:3]
    if past is not None:
        raise ir.unsupported("past is not implemented")
    mods = [
        lambda scores: _rounded(scores, score_scale) * ir.static_size(q.shape[3]) ** -0.5,
        masks(mask, bias, 0 if unidirectional else None),
    ]
    y = nn.attention(q, k, v, mods, scale=1.0, prob_mod=lambda p: _rounded(p, weight_scale)).output
    return _steps(nn.join_heads(y), y_scale)
