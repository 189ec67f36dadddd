"""GridSample, which samples an image at given coordinates, and AffineGrid, which makes them."""

from devices.kernel.dtypes import BOOL, STRING
from engine import ir
from engine.frontends.onnx.ops.standard.nn import interpolation
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value
from engine.ir.content import per_axis

_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_CUBIC_COEFFICIENT = -0.75


@operator("GridSample", since=16)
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
    source = x if mode == "nearest" else x.cast(interpolation.working_dtype(x))
    points = ir.widened(grid) if mode == "nearest" else grid.cast(source.dtype)

    def at(i: Shape) -> Expr:
        def element(pixel: list[Expr]) -> Expr:
            if padding_mode == "zeros":
                return interpolation.pixel_or_zero(source, i[:2], pixel)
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
            return element([interpolation.to_index(ir.round_even(c)) for c in coordinates])
        if mode == "linear":
            return interpolation.interpolate(
                [interpolation.linear_taps(c) for c in coordinates], element
            )
        taps = [interpolation.cubic_taps(c, _CUBIC_COEFFICIENT) for c in coordinates]
        return interpolation.interpolate(taps, element)

    return ir.tabulate([*x.shape[:2], *grid.shape[1:-1]], at).cast(x.dtype)


def _reflected(position: Expr, size: Dim, align_corners: int) -> Expr:
    """The mirrors are at the centres of the outermost pixels, or else at their edges."""
    twice_edge = 0 if align_corners else 1
    period = ir.larger(2 * (size - 1 + twice_edge), 1)
    within = Expr.apply("rem", ir.maximum(position, -twice_edge - position), period)
    return ir.minimum(within, ir.index(period - twice_edge) - within)


@operator("AffineGrid", since=20)
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    images, _, *sizes = per_axis(size)
    if theta.rank != 3:
        raise ir.invalid("theta must have 3 axes")
    for actual, wanted in zip(theta.shape, (images, len(sizes), len(sizes) + 1)):
        ir.require_same(actual, wanted, "the size of theta and the size that the grid needs")
    matrix = ir.widened(theta)

    def at(i: Shape) -> Expr:
        total = matrix[i[0], i[-1], len(sizes)]
        for column, (place, count) in enumerate(zip(i[-2:0:-1], reversed(sizes))):
            if align_corners:
                unit = ir.lift(2 * place, matrix.dtype) / ir.larger(count - 1, 1) - 1
            else:
                unit = ir.lift(2 * place + 1, matrix.dtype) / count - 1
            total += matrix[i[0], i[-1], column] * unit
        return total

    return ir.tabulate([images, *sizes, len(sizes)], at).cast(theta.dtype)
