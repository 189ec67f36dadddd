"""A product with its counters joined: rows, each a sum over taps and k."""

from dataclasses import dataclass

from devices.kernel.dtypes import I16, I32, U16
from devices.kernel.expr import Expr, Rewriter, index
from devices.kernel.kernels import Counters, Product, Store, rewrite
from devices.kernel.symbolic import Dim, Sym, product, stride_of, unflatten, var, vars_of


@dataclass(frozen=True)
class Form:
    """`a` is the load where k is zero. The rest are as in `Product`."""

    batch: Counters
    row: Sym
    tap: Sym
    k: Sym
    n: Sym
    a: Expr
    inside: Dim
    b: Expr | None
    stores: tuple[Store, ...]

    def word(self) -> tuple[Sym, Expr]:
        """A counter of B's words along k, and the word."""
        b = self.b
        assert b is not None
        if b.dtype != I16:
            return self.k, b
        pair = var("pair", (self.k.extent + 1) // 2)
        low, high = (Rewriter({self.k: 2 * pair + half}).expr(b) for half in (0, 1))
        high = Expr.apply("when", index(2 * pair + 1) < self.k.extent, high.cast(I32) << 16, 0)
        return pair, low.cast(U16).cast(I32) | high


def form_of(body: Product) -> Form:
    taps, k = body.taps, body.k
    values: dict[Sym, Dim] = {}
    along: dict[Sym, Dim] = {}
    # Each row of the window may be consecutive memory that is never padding.
    is_run = taps and stride_of(body.rows.element.dims[0], taps[-1]) == k.extent
    if is_run and taps[-1] not in vars_of(body.rows.inside):
        k = var("run", k.extent * taps[-1].extent)
        along = dict(zip((taps[-1], body.k), unflatten(k, (taps[-1].extent, body.k.extent))))
        taps = taps[:-1]
    row = var("row", product(counter.extent for counter in body.m))
    tap = var("tap", product(counter.extent for counter in taps))
    for flat, counters in ((row, body.m), (tap, taps)):
        values.update(zip(counters, unflatten(flat, [counter.extent for counter in counters])))
    start = Rewriter({**values, **dict.fromkeys(along, 0), body.k: 0})
    return Form(
        body.batch, row, tap, k, body.n,
        a=start.expr(body.rows.element),
        inside=start.dim(body.rows.inside),
        b=rewrite(body.weights.element, Rewriter({**values, **along})),
        stores=rewrite(body.stores, start),
    )  # fmt: skip
