"""Interpolation between the elements of a tensor, inside `tabulate`."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from devices.kernel.dtypes import F32, F64, I64, DType
from engine import ir
from engine.ir import Dim, Expr, Value

#: A position along one axis, and its weight.
Tap: TypeAlias = tuple[Expr, Expr]

#: Beyond any tensor, and exact both as a float32 and as an int64.
_FARTHEST = float(1 << 40)


def working_dtype(x: Value) -> DType:
    """The floats in which to interpolate `x`."""
    return F64 if x.dtype == F64 else F32


def bounded(coordinate: Expr) -> Expr:
    return ir.clip(coordinate, -_FARTHEST, _FARTHEST)


def to_index(whole: Expr) -> Expr:
    """A float with no fraction as an int64. NaN gives some position or other."""
    return bounded(whole).cast(I64)


def linear_taps(coordinate: Expr) -> list[Tap]:
    coordinate = bounded(coordinate)
    low = ir.floor(coordinate)
    fraction = coordinate - low
    return [(low.cast(I64), 1 - fraction), (low.cast(I64) + 1, fraction)]


def cubic_weight(distance: Expr, a: float) -> Expr:
    """Keys' cubic convolution kernel, for a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return ir.where(distance <= 1, near, ir.where(distance < 2, far, 0))


def cubic_taps(coordinate: Expr, a: float) -> list[Tap]:
    (low, _), (_, fraction) = linear_taps(coordinate)
    return [(low + step, cubic_weight(abs(fraction - step), a)) for step in (-1, 0, 1, 2)]


def interpolate(axes: Sequence[Sequence[Tap]], element: Callable[[list[Expr]], Expr]) -> Expr:
    """The weighted sum of `element(position)` over every choice of one tap from each axis."""

    def over(position: list[Expr]) -> Expr:
        if len(position) == len(axes):
            return element(position)
        terms = [weight * over([*position, at]) for at, weight in axes[len(position)]]
        return reduce(lambda a, b: a + b, terms)

    return over([])


def pixel_or_zero(x: Value, leading: Sequence[Dim | Expr], pixel: Sequence[Expr]) -> Expr:
    sizes = x.shape[len(leading) :]
    inside = [(at >= 0) & (at < size) for at, size in zip(pixel, sizes)]
    return ir.when(reduce(lambda a, b: a & b, inside), x[(*leading, *pixel)], 0)
