"""The operators of com.microsoft for images whose channels are their last axis."""

from typing import Any

from engine import ir
from engine.frontends.onnx.ops.contrib.fused import DOMAIN, biased, fused_conv
from engine.frontends.onnx.ops.standard.math.activations import swish
from engine.frontends.onnx.ops.standard.nn.convolution import conv
from engine.frontends.onnx.ops.standard.nn.normalisation import group_normalization
from engine.frontends.onnx.ops.standard.nn.pooling import max_pool
from engine.frontends.onnx.registry import operator
from engine.ir import Value


def _first(x: Value) -> Value:
    return ir.move_axis(x, -1, 1)


def _last(x: Value) -> Value:
    return ir.move_axis(x, 1, -1)


@operator("NhwcConv", domain=DOMAIN)
def nhwc_conv(x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    """Only here do the weights have their channels last too."""
    return _last(conv(_first(x), _first(w), bias, **attributes))


@operator("NhwcFusedConv", domain=DOMAIN)
def nhwc_fused_conv(
    x: Value, w: Value, bias: Value | None = None, residual: Value | None = None, **attributes: Any
) -> Value:
    residual = None if residual is None else _first(residual)
    return _last(fused_conv(_first(x), w, bias, residual, **attributes))


@operator("NhwcMaxPool", domain=DOMAIN)
def nhwc_max_pool(x: Value, **attributes: Any) -> Value:
    return _last(max_pool(_first(x), outputs=1, **attributes)[0])


@operator("GroupNorm", domain=DOMAIN)
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    image = ir.widened(_first(x) if channels_last else x)
    y = group_normalization(image, gamma, beta, num_groups=groups, epsilon=epsilon, opset=21)
    y = (swish(y) if activation else y).cast(x.dtype)
    return _last(y) if channels_last else y


@operator("SkipGroupNorm", domain=DOMAIN)
def skip_group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 1,
    **attributes: Any,
) -> list[Value]:
    image = x if channels_last else _last(x)
    if skip.rank == 2:
        skip = ir.unsqueeze(skip, range(1, x.rank - 1))
    elif not channels_last:
        skip = _last(skip)
    total = biased(image, bias) + ir.broadcast_to(ir.widened(skip), image.shape, "skip")
    results = group_norm(total, gamma, beta, **attributes), total
    return [(y if channels_last else _first(y)).cast(x.dtype) for y in results]
