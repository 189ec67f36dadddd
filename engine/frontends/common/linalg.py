"""Linear algebra beyond products."""

from devices.kernel.dtypes import F64
from engine import ir
from engine.ir import Expr, Shape, Value
from engine.ir.control_flow.loops import Trip, repeat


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


def squared_distances(a: Value, b: Value) -> Value:
    """Between each row of `a` and each of `b`. A product would be quicker, but cancels badly."""
    ir.require_shape(a, [None, None], "the first matrix")
    ir.require_shape(b, [None, a.shape[1]], "the second matrix")

    def at(i: Shape) -> Expr:
        def square(r: Shape) -> Expr:
            gap = a[i[0], r[0]] - b[i[1], r[0]]
            return gap * gap

        return ir.fold("add", [a.shape[1]], square)

    return ir.tabulate([a.shape[0], b.shape[0]], at)
