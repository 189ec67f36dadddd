"""The operators of com.microsoft that ONNX Runtime's quantiser writes."""

from collections.abc import Callable
from operator import add, mul
from typing import Any

from devices.kernel.dtypes import F32
from engine import ir
from engine.frontends.onnx.ops import activations, pooling
from engine.frontends.onnx.ops.microsoft import DOMAIN
from engine.frontends.onnx.ops.quantisation import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    quantize_linear,
)
from engine.frontends.onnx.ops.shaping import flatten
from engine.frontends.onnx.registry import operator
from engine.ir import Value

operator("QuantizeLinear", domain=DOMAIN)(quantize_linear)
operator("DequantizeLinear", domain=DOMAIN)(dequantize_linear)


def _requantised(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return quantize_linear(y, scale, ir.constant(0, like.dtype) if zero is None else zero)


def _register_unary(name: str, function: Callable[..., Value]) -> None:
    @operator(f"QLinear{name}", domain=DOMAIN)
    def in_floats(
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Value:
        real = dequantize_linear(x, x_scale, x_zero)
        y = function(ir.move_axis(real, -1, 1) if channels_last else real, **attributes)
        return _requantised(ir.move_axis(y, 1, -1) if channels_last else y, y_scale, y_zero, x)


def _register_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @operator(f"QLinear{name}", domain=DOMAIN)
    def in_floats(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        y = function(dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero))
        return _requantised(y, y_scale, y_zero, a)


def _softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    """Here `opset` is an attribute: the version of Softmax that the node replaced."""
    if opset >= 13:
        return ir.softmax(x, axis)
    return ir.reshape(ir.softmax(flatten(x, axis=axis), 1), x.shape)


_register_unary("Sigmoid", activations.sigmoid)
_register_unary("LeakyRelu", activations.leaky_relu)
_register_unary("Softmax", _softmax)
_register_unary("AveragePool", pooling.average_pool)
_register_unary("GlobalAveragePool", pooling.global_average_pool)
_register_binary("Add", add)
_register_binary("Mul", mul)


def _dequantised(triples: tuple[Value, ...]) -> list[Value]:
    """Each tensor is followed by its scale and its zero point."""
    return [dequantize_linear(*triples[n : n + 3]) for n in range(0, len(triples), 3)]


@operator("QLinearConcat", domain=DOMAIN)
def qlinear_concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    return quantize_linear(ir.concat(_dequantised(triples), axis), y_scale, y_zero)


@operator("QLinearWhere", domain=DOMAIN)
def qlinear_where(condition: Value, *operands: Value) -> Value:
    return quantize_linear(ir.where(condition, *_dequantised(operands[:6])), *operands[6:])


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
    return y if y_scale is None else _requantised(y, y_scale, y_zero, a)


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
