"""A product as sums over one counter of terms, and how to split those sums among blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from devices.cuda.codegen.elementwise.loops import loops
from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.module import Module, count, position_of
from devices.kernel.dtypes import BOOL, F32, I32, DType
from devices.kernel.expr import Expr, Rewriter, const, index, load, result
from devices.kernel.kernels import Counters, Loops, Store, rewrite
from devices.kernel.symbolic import Dim, Sym, ceil_div, unflatten, var


@dataclass(frozen=True)
class Operand:
    """Its value is `element` where `inside` holds, and elsewhere `fill`, or zero."""

    element: Expr
    inside: Dim = 1
    fill: Expr | None = None
    #: Whether it is a packed constant, whose memory is aligned and has a row for each column.
    packed: bool = False

    @property
    def value(self) -> Expr:
        fill = const(0, self.element.dtype) if self.fill is None else self.fill
        return Expr.apply("when", index(self.inside).cast(BOOL), self.element, fill)


@dataclass(frozen=True)
class Sums:
    """For each batch, row and column, `result` is the sum of `a * b` over `depth`."""

    batch: Counters
    rows: Counters
    column: Sym
    depth: Counters
    a: Operand
    b: Operand
    stores: tuple[Store, ...]

    @property
    def counters(self) -> Counters:
        return (*self.batch, *self.rows, self.column)

    @property
    def dtype(self) -> DType:
        return F32 if self.a.element.dtype == F32 else I32

    def stores_of(self, value: Expr) -> tuple[Store, ...]:
        """The stores, with `value` for `result`."""
        return rewrite(self.stores, Rewriter(change=lambda e: value if e.op == "result" else e))

    @cached_property
    def flat(self) -> "Sums":
        """The same with one counter of rows and one of terms. Dense offsets need no division."""
        row, term = var("row", count(self.rows)), var("term", count(self.depth))
        values: dict[Sym, Dim] = {}
        for joint, counters in ((row, self.rows), (term, self.depth)):
            values |= zip(counters, unflatten(joint, [counter.extent for counter in counters]))
        a, b, stores = rewrite((self.a, self.b, self.stores), Rewriter(values))
        return Sums(self.batch, (row,), self.column, (term,), a, b, stores)


def span_of(function: CudaFunction, piece: Sym, steps: Dim) -> str:
    """The first of the steps that a piece takes, and the one after its last."""
    number, each = function.dim(piece), function.dim(ceil_div(steps, piece.extent))
    return f"{number} * {each}, least<idx>(({number} + 1) * {each}, {function.dim(steps)})"


def in_pieces(
    module: Module, product: Sums, pieces: Dim, multiply: Callable[[Sums, Sym], None]
) -> None:
    """`multiply` sums each piece of the terms. A last launch adds the pieces, always in order."""
    piece = var("piece", pieces)
    if pieces == 1:
        multiply(product, piece)
        return
    counters = (piece, *product.counters)
    slot, at = module.temporary(product.dtype, count(counters)), position_of(counters)
    multiply(replace(product, stores=(Store(slot, at, result(product.dtype)),)), piece)
    so_far = Expr("state", product.dtype, dims=(piece,))
    steps = const(0, product.dtype), so_far + load(slot, product.dtype, at)
    total = Expr("iterate", product.dtype, steps, (piece,))
    loops(module, Loops(product.counters, product.stores_of(total)))
