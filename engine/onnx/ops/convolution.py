"""Convolutions."""

from collections.abc import Sequence
from typing import Any

from engine import ir
from engine.ir import Value
from engine.onnx.registry import operator
from engine.onnx.windows import window_of


@operator("Conv")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Value:
    window = window_of(x.shape[2:], _kernel(w, kernel_shape), **geometry)
    y = ir.conv(
        ir.widened(x),
        ir.widened(w),
        strides=window.strides,
        dilations=window.dilations,
        before=window.before,
        after=window.after,
        groups=group,
    )
    return _biased(y, bias).cast(x.dtype)


def _kernel(w: Value, kernel_shape: Sequence[int]) -> ir.Shape:
    for stated, actual in zip(kernel_shape, w.shape[2:]):
        ir.require_same(stated, actual, "kernel_shape and the size of the weights")
    return w.shape[2:]


def _biased(y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    return y + ir.reshape(ir.widened(bias), [y.shape[1], *[1] * (y.rank - 2)])
