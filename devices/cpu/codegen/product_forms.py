"""A matrix product and a convolution in one form: rows, each a sum over taps and k."""

import math
from dataclasses import dataclass

from devices.kernel.dtypes import I16, I32, U16, DType
from devices.kernel.expr import Expr, Rewriter, index, load
from devices.kernel.kernels import Access, Conv, Counters, MatMul, Store, rewrite
from devices.kernel.symbolic import Dim, Sym, nonnegative, product, substitute, unflatten, var


@dataclass(frozen=True)
class Product:
    """`a` is where k is zero, and is zeros unless `inside`. `group` numbers a packed B."""

    batch: Counters
    row: Sym
    tap: Sym
    k: Sym
    n: Sym
    a: Access
    inside: Dim
    b: Access
    group: Dim | None
    stores: tuple[Store, ...]

    def word(self, dtype: DType) -> tuple[Sym, Expr]:
        """A counter of B's words along k, and the word."""
        if dtype != I16:
            return self.k, load(self.b.slot, dtype, self.b.offset)
        pair = var("pair", (self.k.extent + 1) // 2)
        low, high = (
            load(self.b.slot, I16, substitute(self.b.offset, {self.k: 2 * pair + half}))
            for half in (0, 1)
        )
        high = Expr.apply("when", index(2 * pair + 1) < self.k.extent, high.cast(I32) << 16, 0)
        return pair, low.cast(U16).cast(I32) | high


def product_of(body: MatMul | Conv) -> Product:
    return _of_matmul(body) if isinstance(body, MatMul) else _of_conv(body)


def _of_matmul(body: MatMul) -> Product:
    a = Access(body.a.slot, substitute(body.a.offset, {body.k: 0}))
    matrix = substitute(body.b.offset, {body.k: 0, body.n: 0})
    group = matrix // (body.k.extent * body.n.extent) if body.packed else None
    return Product(
        body.batch, body.m, var("tap", 1), body.k, body.n, a, 1, body.b, group, body.stores
    )


def _of_conv(body: Conv) -> Product:
    a, inside, b = body.operands()
    pixels, taps, k = (body.image, *body.pixel), body.taps, body.k
    values: dict[Sym, Dim] = {}
    if _window_rows_are_runs(body):
        k = var("run", k.extent * body.window[-1])
        values, taps = {taps[-1]: 0}, taps[:-1]
    row = var("row", product(counter.extent for counter in pixels))
    tap = var("tap", math.prod(body.window[: len(taps)]))
    for flat, counters in ((row, pixels), (tap, taps)):
        values.update(zip(counters, unflatten(flat, [counter.extent for counter in counters])))
    start = Rewriter({**values, body.k: 0})
    return Product(
        (body.group,), row, tap, k, body.n,
        a=rewrite(a, start),
        inside=start.dim(inside),
        b=rewrite(b, Rewriter({**values, body.k: k})),
        group=body.group if body.packed else None,
        stores=rewrite(body.stores, start),
    )  # fmt: skip


def _window_rows_are_runs(body: Conv) -> bool:
    """Whether each row of the window is consecutive memory that is never padding."""
    reach = (body.pixel[-1].extent - 1) * body.strides[-1] + body.window[-1]
    plain = (body.group.extent, body.dilations[-1], body.pads[-1]) == (1, 1, 0)
    return plain and nonnegative(body.sizes[-1] - reach)
