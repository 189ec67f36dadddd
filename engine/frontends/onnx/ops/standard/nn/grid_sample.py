"""GridSample, which samples an image at given coordinates, and AffineGrid, which makes them."""

from engine import ir
from engine.frontends.common import interpolation
from engine.frontends.onnx.registry import operator
from engine.ir import Expr, Shape, Value
from engine.ir.shape_tensors import per_axis

operator("GridSample", since=16)(interpolation.grid_sample)


@operator("AffineGrid", since=20)
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    images, _, *sizes = per_axis(size)
    ir.require_shape(theta, [images, len(sizes), len(sizes) + 1], "theta")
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
