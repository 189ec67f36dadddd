"""Interpolation between the elements of a tensor, inside `tabulate`."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from devices.kernel.dtypes import BOOL, F32, F64, I64, STRING, DType
from engine import ir
from engine.ir import Dim, Expr, Shape, Value

#: A position along one axis, and its weight.
Tap: TypeAlias = tuple[Expr, Expr]

#: Beyond any tensor, and exact both as a float32 and as an int64.
_FARTHEST = float(1 << 40)
_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_CUBIC_COEFFICIENT = -0.75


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


def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    mode, sizes = _MODES.get(mode, mode), x.shape[2:]
    if mode not in ("nearest", "linear", "cubic"):
        raise ir.invalid(f"there is no mode {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ir.invalid(f"there is no padding mode {padding_mode!r}")
    if grid.rank != x.rank or not sizes:
        raise ir.invalid("the input and the grid must have one rank, of at least 3")
    if x.dtype in (STRING, BOOL) and mode != "nearest":
        raise ir.invalid("only numbers can be interpolated")
    ir.require_same(grid.shape[0], x.shape[0], "the batch sizes")
    ir.require_same(grid.shape[-1], len(sizes), "the counts of coordinates and of spatial axes")
    source = x if mode == "nearest" else x.cast(working_dtype(x))
    points = ir.widened(grid) if mode == "nearest" else grid.cast(source.dtype)

    def at(i: Shape) -> Expr:
        def element(pixel: list[Expr]) -> Expr:
            if padding_mode == "zeros":
                return pixel_or_zero(source, i[:2], pixel)
            if padding_mode == "reflection":
                pixel = [_reflected(p, size, align_corners) for p, size in zip(pixel, sizes)]
            return source[(*i[:2], *(ir.clip(p, 0, size - 1) for p, size in zip(pixel, sizes)))]

        # The grid lists the last axis first.
        units = [points[(i[0], *i[2:], n)] for n in reversed(range(len(sizes)))]
        coordinates = [
            (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
            for unit, size in zip(units, sizes)
        ]
        if mode == "nearest":
            return element([to_index(ir.round_even(c)) for c in coordinates])
        if mode == "linear":
            return interpolate([linear_taps(c) for c in coordinates], element)
        taps = [cubic_taps(c, _CUBIC_COEFFICIENT) for c in coordinates]
        return interpolate(taps, element)

    return ir.tabulate([*x.shape[:2], *grid.shape[1:-1]], at).cast(x.dtype)


def _reflected(position: Expr, size: Dim, align_corners: int) -> Expr:
    """The mirrors are at the centres of the outermost pixels, or else at their edges."""
    twice_edge = 0 if align_corners else 1
    period = ir.larger(2 * (size - 1 + twice_edge), 1)
    within = Expr.apply("rem", ir.maximum(position, -twice_edge - position), period)
    return ir.minimum(within, ir.index(period - twice_edge) - within)
