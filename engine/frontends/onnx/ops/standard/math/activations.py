"""Activation functions. Narrow floats are computed in float32 and rounded once."""

from collections.abc import Callable
from typing import Any

from engine import ir, nn
from engine.frontends.onnx.ops.standard.math.arithmetic import in_floats
from engine.frontends.onnx.registry import operator
from engine.ir import Value


@operator("Relu")
def relu(x: Value) -> Value:
    return ir.maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return in_floats(lambda v: ir.where(v < 0, v * alpha, v), x)


@operator("PRelu", since=7)
def prelu(x: Value, slope: Value) -> Value:
    return ir.elementwise(lambda v, alpha: ir.where(v < 0, v * alpha, v), x, slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return in_floats(lambda v: ir.where(v > alpha, v, 0), x)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return in_floats(lambda v: ir.where(v < 0, alpha * ir.expm1(v), v), x)


@operator("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return in_floats(lambda v: gamma * ir.where(v < 0, alpha * ir.expm1(v), v), x)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return in_floats(lambda v: ir.where(v < 0, alpha * ir.expm1(v / alpha), v), x)


@operator("Sigmoid")
def sigmoid(x: Value) -> Value:
    return in_floats(ir.sigmoid, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return in_floats(lambda v: ir.clip(v * alpha + beta, 0, 1), x)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return in_floats(lambda v: v * ir.clip(v * (1 / 6) + 0.5, 0, 1), x)


@operator("Softplus")
def softplus(x: Value) -> Value:
    return in_floats(nn.softplus, x)


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return in_floats(lambda v: alpha * nn.softplus(v * beta), x)


@operator("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return in_floats(lambda v: alpha * ir.tanh(v * beta), x)


@operator("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return in_floats(lambda v: v * alpha + beta, x)


@operator("Softsign")
def softsign(x: Value) -> Value:
    return in_floats(lambda v: v / (1 + abs(v)), x)


@operator("Mish")
def mish(x: Value) -> Value:
    return in_floats(lambda v: v * ir.tanh(nn.softplus(v)), x)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return in_floats(lambda v: ir.where(v < -lambd, v + bias, ir.where(v > lambd, v - bias, 0)), x)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return in_floats(lambda v: nn.silu(v, alpha), x)


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return in_floats(lambda v: nn.gelu(v, approximate), x)


@operator("SwiGLU")
def swiglu(gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    ir.require_shape(x, gate.shape, "the second input")
    return in_floats(lambda a, b: nn.silu(a, alpha) * b, gate, x)


@operator("GeGLU")
def geglu(gate: Value, x: Value, *, approximate: str = "none") -> Value:
    ir.require_shape(x, gate.shape, "the second input")
    return in_floats(lambda a, b: nn.gelu(a, approximate) * b, gate, x)


_FUNCTIONS: list[Callable[..., Value]] = [
    affine, elu, hard_sigmoid, hard_swish, leaky_relu, parametric_softplus, relu, scaled_tanh, selu,
    sigmoid, softplus, softsign, swish, thresholded_relu,
]  # fmt: skip
_BY_NAME: dict[str, Callable[..., Value]] = {"": lambda x: x, "none": lambda x: x, "silu": swish}
_BY_NAME |= {function.__name__.replace("_", ""): function for function in _FUNCTIONS}
_BY_NAME["tanh"] = ir.tanh
_BY_NAME["softmax"] = lambda x, axis=-1: ir.softmax(x, axis)


def named(name: str) -> tuple[Callable[..., Value], dict[str, Any]]:
    """The activation that another operator's attribute names, and its parameters' defaults."""
    if (function := _BY_NAME.get(name.lower())) is None:
        raise ir.unsupported(f"the activation {name!r} is not implemented")
    return function, function.__kwdefaults__ or {}


def activated(x: Value, name: str, *listed: float, **given: float) -> Value:
    if name == "Clip":
        return ir.clip(x, *listed)
    function, defaults = named(name)
    return function(x, **dict(zip(defaults, listed)), **given)
