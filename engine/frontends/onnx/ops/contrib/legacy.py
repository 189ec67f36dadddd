"""Operators that ONNX has dropped, or took over from com.microsoft, and that old models carry."""

from collections.abc import Sequence
from typing import Any

from devices.kernel.dtypes import I16
from engine import ir
from engine.frontends.common import interpolation
from engine.frontends.onnx.ops.contrib.fused import DOMAIN
from engine.frontends.onnx.ops.standard.nn.convolution import conv_transpose
from engine.frontends.onnx.ops.standard.tensor import (
    creation,
    gathering,
    selection,
    shaping,
    slicing,
)
from engine.frontends.onnx.registry import operator
from engine.ir import Value

operator("DynamicSlice")(slicing.slice_by_inputs)
# ONNX Runtime saves these where it changes device. Here, placement finds the copies.
operator("MemcpyFromHost")(shaping.identity)
operator("MemcpyToHost")(shaping.identity)
operator("ExpandDims", domain=DOMAIN)(shaping.unsqueeze)
operator("GatherND", domain=DOMAIN)(gathering.gather_nd)
operator("GridSample", domain=DOMAIN)(interpolation.grid_sample)
operator("Pad", domain=DOMAIN)(slicing.pad)
operator("Trilu", domain=DOMAIN)(slicing.trilu)


@operator("Scale")
def scaled(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@operator("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    ir.require_shape(x, [None] * 4, "the input")
    if not bias:
        return x * scale
    ir.require_same(x.shape[1], len(bias), "the counts of channels and of biases")
    return x * scale + ir.reshape(ir.constant(bias, x.dtype), [len(bias), 1, 1])


@operator("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`border` is left, top, right and bottom. `scale` is the height and the width to keep."""
    if x.rank != 4 or len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ir.invalid("it needs 4 axes, 4 borders and no scale or 2, none of them negative")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        size = x.shape[axis]
        count = scale[axis - 2] if scale else size - before - after
        fits = (size >= before + after) * (size >= before + count)
        ir.require(fits, "the crop does not fit an axis of ", size)
        x = ir.narrow(x, axis, before, count)
    return x


@operator("Range", domain=DOMAIN)
def range_of(start: Value, limit: Value, delta: Value | None = None) -> Value:
    delta = ir.constant(1, start.dtype) if delta is None else delta
    return creation.range_of(*(ir.reshape(x, []) for x in (start, limit, delta)))


@operator("Unique", domain=DOMAIN)
def unique(x: Value) -> list[Value]:
    values, _, inverse, counts = selection.unique(x, sorted=0)
    return [values, inverse, counts]


@operator("MatMulInteger16", domain=DOMAIN)
def matmul_integer16(a: Value, b: Value) -> Value:
    if (a.dtype, b.dtype) != (I16, I16):
        raise ir.unsupported("the operands must be int16")
    return ir.matmul(a, b)


@operator("ConvTransposeWithDynamicPads", domain=DOMAIN)
def conv_transpose_with_pads(
    x: Value, w: Value, pads: Value | None = None, bias: Value | None = None, **attributes: Any
) -> Value:
    return conv_transpose(
        x, w, bias, pads=() if pads is None else ir.static_ints(pads), **attributes
    )
