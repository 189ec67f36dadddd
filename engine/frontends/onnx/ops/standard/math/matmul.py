"""Matrix products, and determinants."""

from devices.kernel.dtypes import F64, is_float
from engine import ir
from engine.frontends.onnx.registry import operator
from engine.ir import Expr, Shape, Value
from engine.ir.loops import Trip, repeat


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
    if (x.rank, weights.rank, groups.rank) != (2, 3, 2):
        raise ir.invalid("its inputs must have 2, 3 and 2 axes")
    rows = ir.widened(x)
    matrices = ir.widened(ir.transpose(weights, [0, 2, 1]) if transB else weights)
    depth = ir.require_same(x.shape[1], matrices.shape[1], "inner sizes")
    count = ir.require_same(x.shape[0], groups.shape[0], "the counts of rows")
    if bias is not None:
        ir.require_same(bias.shape[0], matrices.shape[0], "the counts of groups")
        ir.require_same(bias.shape[-1], matrices.shape[2], "the widths of the bias and the result")

    def at(i: Shape) -> Expr:
        row, choice, column = i
        group = groups[row, choice]
        total = ir.fold("add", [depth], lambda k: rows[row, k[0]] * matrices[group, k[0], column])
        if bias is not None:
            total += bias[group, column].cast(total.dtype)
        return total.cast(x.dtype)

    return ir.tabulate([count, groups.shape[1], matrices.shape[2]], at)


@operator("Det", since=11)
def determinant(x: Value) -> Value:
    """Gaussian elimination with partial pivoting, a column of every matrix at a time."""
    if x.rank < 2:
        raise ir.invalid("the input must have at least 2 axes")
    n = ir.require_same(x.shape[-2], x.shape[-1], "the sides of a matrix")
    count = ir.product(x.shape[:-2])
    matrices = ir.reshape(x.cast(F64), [count, n, n])
    ones = ir.full([count], 1, F64)
    _, result = repeat(_eliminate, [matrices, ones], ir.from_dims([n], shape=()))
    return ir.reshape(result, x.shape[:-2]).cast(x.dtype)


def _eliminate(k: Value, carried: list[Value]) -> Trip:
    a, product = carried
    count, n, _ = a.shape
    rows, column = ir.arange(n), ir.take(a, k, 2)
    sizes = ir.where(rows >= k, abs(column), -1)
    is_best = ir.equal(sizes, ir.reduce("max", sizes, [1], keepdims=True)) | ir.is_nan(sizes)
    chosen = ir.reduce("min", ir.where(is_best, rows, n - 1), [1])
    pivots = ir.tabulate([count], lambda i: column[i[0], chosen[i]])

    def reduced(i: Shape) -> Expr:
        """Row k takes the place of the chosen row. No row up to k is read again."""
        row = ir.where(ir.equal(chosen[i[0]], i[1]), k[()], i[1])
        factor = ir.where(ir.equal(pivots[i[0]], 0), 0, column[i[0], row] / pivots[i[0]])
        return a[i[0], row, i[2]] - factor * a[i[0], chosen[i[0]], i[2]]

    signed = ir.where(ir.equal(chosen, k), pivots, -pivots)
    return Trip([ir.tabulate(a.shape, reduced), product * signed])
