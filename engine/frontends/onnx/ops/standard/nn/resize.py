"""Resize and Upsample, as one pass along each axis that changes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from devices.kernel.dtypes import BOOL, F32, F64, I64, STRING, DType, is_integer, limits
from engine import ir
from engine.frontends.common import interpolation
from engine.frontends.common.indexing import along
from engine.frontends.onnx.ops.standard.older_opsets import with_attributes
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value
from engine.ir.shape_tensors import per_axis

_HALF_PIXEL = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_CROP = "tf_crop_and_resize"
_TRANSFORMS = (*_HALF_PIXEL, _CROP, "align_corners", "asymmetric", "tf_half_pixel_for_nn")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
#: Before opset 11, nearest rounds down when it enlarges and up when it shrinks.
_EARLY_ROUNDING = "by_direction"


@dataclass(frozen=True)
class _Axis:
    """An axis of `size` elements that becomes `count`. The tensors are scalars."""

    number: int
    size: Dim
    count: Dim
    scale: Value
    #: The scale, if it is known to be a whole number.
    factor: int | None = None


@dataclass(frozen=True)
class _Method:
    """Resize's attributes, and the region of interest as a start and an end for each axis."""

    region: dict[int, tuple[Value, Value]]
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0
    extrapolation_value: float = 0.0

    def coordinate(self, axis: _Axis, place: Dim, dtype: DType) -> Expr:
        """Where an element of the result lies in the input."""
        x, scale = ir.lift(place, dtype), axis.scale[()].cast(dtype)
        gaps = ir.larger(axis.count - 1, 1)
        match self.coordinate_transformation_mode:
            case "asymmetric":
                return x / scale
            case "align_corners":
                return x * (axis.size - 1) / gaps
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / scale
            case "pytorch_half_pixel":
                return ir.when(axis.count > 1, (x + 0.5) / scale - 0.5, 0)
            case "half_pixel_symmetric":
                return (x + 0.5 - ir.lift(axis.count, dtype) / 2) / scale + (
                    ir.lift(axis.size - 1, dtype) / 2
                )
            case "half_pixel":
                return (x + 0.5) / scale - 0.5
        start, end = (bound[()].cast(dtype) for bound in self.region[axis.number])
        spread = start * (axis.size - 1) + x * (end - start) * (axis.size - 1) / gaps
        return ir.when(axis.count > 1, spread, (start + end) / 2 * (axis.size - 1))

    def keeps(self, axis: _Axis) -> bool:
        """Whether the pass along an axis would change nothing."""
        shifts = self.coordinate_transformation_mode in (_CROP, "tf_half_pixel_for_nn")
        return axis.factor == 1 and not shifts


@with_attributes("Upsample", since=7, scales=F32)
@operator("Upsample", since=9)
@operator("Resize", since=10)
def upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    method = _Method({}, "linear" if mode == "bilinear" else mode, "asymmetric", _EARLY_ROUNDING)
    return _resized(x, _axes_from_scales(x, range(x.rank), scales), method)


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Value:
    numbers = range(x.rank) if axes is None else ir.axes_of(axes, x.rank)
    method = _Method({}, **attributes)
    transform, rounding = method.coordinate_transformation_mode, method.nearest_mode
    if transform not in _TRANSFORMS or rounding not in _ROUNDINGS:
        raise ir.invalid(f"there is no mode {transform!r} with {rounding!r}")
    if transform == _CROP:
        if roi is None:
            raise ir.invalid(f"{_CROP} needs a region of interest")
        bounds = _scalars(roi, 2 * len(numbers), "bounds")
        method.region.update(zip(numbers, zip(bounds, bounds[len(numbers) :])))
    scales, sizes = (None if v is None or v.size == 0 else v for v in (scales, sizes))
    if sizes is not None and (scales is None or not ir.assume(scales.size > 0)):
        if scales is not None:
            ir.require(ir.same(scales.size, 0), "it has both scales and sizes")
        return _resized(x, _axes_from_sizes(x, numbers, sizes, keep_aspect_ratio_policy), method)
    if scales is None:
        raise ir.invalid("it has neither scales nor sizes")
    if sizes is not None:
        ir.require(ir.same(sizes.size, 0), "it has both scales and sizes")
    return _resized(x, _axes_from_scales(x, numbers, scales), method)


def _scalars(vector: Value, count: int, what: str) -> list[Value]:
    ir.require(ir.same(vector.size, count), f"it needs {count} {what}, and has ", vector.size)
    return [ir.reshape(part, []) for part in ir.split(ir.reshape(vector, [count]), 0, [1] * count)]


def _usually_kept(x: Value, number: int) -> bool:
    """Whether this is the batch or the channel axis of an image."""
    return x.rank > 2 and number < 2


def _axes_from_scales(x: Value, numbers: Sequence[int], scales: Value) -> list[_Axis]:
    parts, sizes = _scalars(scales, len(numbers), "scales"), [x.shape[n] for n in numbers]
    if scales.known:
        ratios = [_simplest_fraction(float(scale)) for scale in scales.array().flat]
        counts = [size * r.numerator // r.denominator for size, r in zip(sizes, ratios)]
        factors = [r.numerator if r.denominator == 1 else None for r in ratios]
    else:
        scales = ir.reshape(scales, [len(numbers)])
        lengths = ir.from_dims(sizes, scales.dtype) * scales
        lengths = ir.where((scales > 0) & (lengths < 2.0**62), lengths, -1)
        read = ir.dims(ir.concat([lengths, ir.equal(scales, 1).cast(scales.dtype)], 0).cast(I64))
        counts, factors = [], []
        for number, size, count, is_one in zip(numbers, sizes, read, read[len(numbers) :]):
            ir.require(count >= 0, "a scale must be positive and finite")
            kept = _usually_kept(x, number) and ir.assume(is_one > 0)
            counts.append(size if kept else count)
            factors.append(1 if kept else None)
    return list(map(_Axis, numbers, sizes, counts, parts, factors))


def _simplest_fraction(scale: float) -> Fraction:
    """The ratio that a float32 stands for, so that 10 elements at a scale of 0.7 become 7."""
    if not 0 < scale < math.inf:
        raise ir.invalid(f"a scale must be positive and finite, and one is {scale}")
    for bits in range(25):
        fraction = Fraction(scale).limit_denominator(1 << bits)
        if np.float32(float(fraction)) == np.float32(scale):
            break
    return fraction


def _axes_from_sizes(x: Value, numbers: Sequence[int], wanted: Value, policy: str) -> list[_Axis]:
    sizes, counts = [x.shape[n] for n in numbers], per_axis(wanted)
    if len(counts) != len(sizes):
        raise ir.invalid(f"it needs {len(sizes)} sizes, and has {len(counts)}")
    ratios = list(zip(counts, sizes))
    if policy in ("not_larger", "not_smaller"):
        top, bottom = ratios[0]
        for count, size in ratios[1:]:
            below = count * bottom < top * size
            wins = below if policy == "not_larger" else 1 - below
            top = ir.larger(ir.choose(wins, count, top), 0)
            bottom = ir.larger(ir.choose(wins, size, bottom), 0)
        ratios = [(top, bottom)] * len(sizes)
        counts = [(2 * size * top + bottom) // (2 * bottom) if bottom != 0 else 0 for size in sizes]
    elif policy != "stretch":
        raise ir.invalid(f"there is no aspect ratio policy {policy!r}")
    axes = []
    for number, size, count, (top, bottom) in zip(numbers, sizes, counts, ratios):
        if _usually_kept(x, number) and ir.assume(ir.same(top, bottom)):
            count, top = size, bottom
        scale = ir.from_dims([top], F64, ()) / ir.from_dims([bottom], F64, ())
        factor = 1 if top == bottom else top // bottom if bottom != 0 else 0
        whole = isinstance(factor, int) and factor > 0 and top == factor * bottom
        axes.append(_Axis(number, size, count, scale, ir.static_size(factor) if whole else None))
    return axes


def _resized(x: Value, axes: list[_Axis], method: _Method) -> Value:
    if method.mode not in ("nearest", "linear", "cubic"):
        raise ir.invalid(f"there is no mode {method.mode!r}")
    if x.dtype in (STRING, BOOL) and method.mode != "nearest":
        raise ir.invalid("only numbers can be interpolated")
    axes = [axis for axis in axes if not method.keeps(axis)]
    if not axes:
        return x
    dtype = interpolation.working_dtype(x)
    y = x if method.mode == "nearest" else x.cast(dtype)
    # The last axis needs a gather for each element, so it goes first, while rows are fewest.
    for axis in sorted(axes, key=lambda axis: -axis.number):
        ir.require(axis.size >= (axis.count > 0), f"axis {axis.number} is empty, and cannot grow")
        y = _nearest(y, axis, method) if method.mode == "nearest" else _filtered(y, axis, method)
    for axis in axes if method.region else ():
        y = _extrapolated(y, axis, method)
    if y.dtype != x.dtype and is_integer(x.dtype):
        least, greatest = limits(x.dtype)
        whole = ir.maximum(ir.round_even(y), least)
        return ir.where(whole < greatest, whole.cast(x.dtype), greatest)
    return y.cast(x.dtype)


def _extrapolated(y: Value, axis: _Axis, method: _Method) -> Value:
    def at(i: Shape) -> Expr:
        source = method.coordinate(axis, i[axis.number], interpolation.working_dtype(y))
        return ir.where((source < 0) | (source > axis.size - 1), method.extrapolation_value, y[i])

    return ir.tabulate(y.shape, at)


def _nearest(x: Value, axis: _Axis, method: _Method) -> Value:
    number, rounding = axis.number, method.nearest_mode
    if axis.factor and method.coordinate_transformation_mode not in (_CROP, "align_corners"):
        factor, offset = axis.factor, _whole_factor_offset(axis.factor, method)

        def repeated(n: Dim, size: Dim) -> Dim:
            source = ir.larger(n + offset, 0) // factor
            return ir.smaller(source, size - 1) if offset else source

        return along(x, number, axis.count, repeated)

    def source_of(i: Shape) -> Expr:
        at = method.coordinate(axis, i[0], F32)
        if rounding == _EARLY_ROUNDING:
            at = ir.where(axis.scale[()] < 1, ir.ceil(at), ir.floor(at))
        elif rounding.startswith("round"):
            at = ir.ceil(at - 0.5) if rounding == "round_prefer_floor" else ir.floor(at + 0.5)
        else:
            at = ir.ceil(at) if rounding == "ceil" else ir.floor(at)
        return ir.clip(interpolation.to_index(at), 0, axis.size - 1)

    sources = ir.tabulate([axis.count], source_of)
    return along(x, number, axis.count, lambda n, _: sources[n])


def _whole_factor_offset(factor: int, method: _Method) -> int:
    """The offset with which element n comes from `(n + offset) // factor`."""
    # Both terms are in units of 1 / (2 * factor) of an input element.
    transform = method.coordinate_transformation_mode
    shift = 1 - factor if transform in _HALF_PIXEL else int(transform == "tf_half_pixel_for_nn")
    rounding = {
        "ceil": 2 * factor - 1,
        "round_prefer_floor": factor - 1,
        "round_prefer_ceil": factor,
    }
    return (shift + rounding.get(method.nearest_mode, 0)) // 2


def _filtered(x: Value, axis: _Axis, method: _Method) -> Value:
    """Linear or cubic interpolation, by a table of sources and one of weights."""
    number, radius = axis.number, 1 if method.mode == "linear" else 2
    stretched = bool(method.antialias) and not axis.factor
    if stretched:
        # Rounding the count loses at most half an element, which bounds the scale from below.
        widest = ir.ceil_div(2 * radius * axis.size, ir.larger(2 * axis.count - 1, 1))
        reach = ir.larger(widest, radius)
    else:
        reach = radius

    def tap(i: Shape) -> interpolation.Tap:
        (low, _), (_, fraction) = interpolation.linear_taps(method.coordinate(axis, i[0], x.dtype))
        step = i[1] + 1 - reach
        distance = abs(fraction - step)
        if stretched:
            distance *= ir.minimum(axis.scale[()].cast(x.dtype), 1)
        if method.mode == "linear":
            weight = ir.maximum(1 - distance, 0)
        else:
            weight = interpolation.cubic_weight(distance, method.cubic_coeff_a)
        source = low + step
        if method.exclude_outside:
            weight = ir.where((source >= 0) & (source < axis.size), weight, 0)
        return ir.clip(source, 0, axis.size - 1), weight

    sources = ir.tabulate([axis.count, 2 * reach], lambda i: tap(i)[0])
    weights = ir.tabulate([axis.count, 2 * reach], lambda i: tap(i)[1])
    if stretched or method.exclude_outside:
        weights = weights / ir.reduce("add", weights, [1], keepdims=True)

    def at(i: Shape) -> Expr:
        def term(n: Shape) -> Expr:
            weight = weights[i[number], n[0]]
            product = weight * x[ir.replaced(i, number, sources[i[number], n[0]])]
            return ir.where(ir.equal(weight, 0), 0, product) if stretched else product

        if stretched:
            return ir.fold("add", [2 * reach], term)
        return reduce(lambda a, b: a + b, [term((n,)) for n in range(2 * radius)])

    return ir.tabulate(ir.replaced(x.shape, number, axis.count), at)
