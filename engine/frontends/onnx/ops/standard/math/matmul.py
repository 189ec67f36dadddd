"""Matrix products, and determinants."""

from devices.kernel.dtypes import F64, is_float
from engine import ir
from engine.frontends.common.linalg import determinant
from engine.frontends.onnx.registry import operator
from engine.ir import Expr, Shape, Value


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return ir.matmul(a, b).cast(a.dtype)


@operator("Gemm", since=7)
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> Value:
    if b.rank != 2 or (a.rank != 2 and opset < 29):
        raise ir.invalid(f"{'A and B' if opset < 29 else 'B'} must have two axes")
    left = ir.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    right = ir.transpose(b, [1, 0]) if transB else b
    product = ir.matmul(ir.widened(left), ir.widened(right))
    exact = is_float(a.dtype) or (alpha % 1 == 0 and beta % 1 == 0)
    working = product.dtype if exact else F64

    def scaled(x: Expr, factor: float) -> Expr:
        return x.cast(working) if factor == 1 else x.cast(working) * factor

    if c is None or beta == 0:
        return ir.elementwise(lambda p: scaled(p, alpha).cast(a.dtype), product)
    require_broadcasts_to(c, product.shape)
    return ir.elementwise(
        lambda p, q: (scaled(p, alpha) + scaled(q, beta)).cast(a.dtype), product, c
    )


def require_broadcasts_to(x: Value, shape: Shape) -> None:
    """For operands that may be stretched, but must not stretch the result."""
    if x.rank > len(shape):
        raise ir.invalid(f"{x.type} has more than {len(shape)} axes")
    for size, wanted in zip(x.shape[::-1], shape[::-1]):
        if size != 1 and not ir.assume(ir.same(size, wanted)):
            fits = ir.same((size - 1) * (size - wanted), 0)
            ir.require(fits, "the size ", size, " does not broadcast to ", wanted)


@operator("GroupedMatMul")
def grouped_matmul(
    x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    ir.require_shape(x, [None, None], "the input")
    ir.require_shape(groups, [x.shape[0], None], "the groups")
    rows = ir.widened(x)
    matrices = ir.widened(ir.transpose(weights, [0, 2, 1]) if transB else weights)
    ir.require_shape(matrices, [None, x.shape[1], None], "the weights")
    count, depth = x.shape
    if bias is not None:
        ir.require_shape(bias, matrices.shape[::2], "the bias")

    def at(i: Shape) -> Expr:
        row, choice, column = i
        group = groups[row, choice]
        total = ir.fold("add", [depth], lambda k: rows[row, k[0]] * matrices[group, k[0], column])
        if bias is not None:
            total += bias[group, column].cast(total.dtype)
        return total.cast(x.dtype)

    return ir.tabulate([count, groups.shape[1], matrices.shape[2]], at)


operator("Det", since=11)(determinant)
