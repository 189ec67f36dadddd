"""The pools of pages that stand for a decoder's caches: their types, writing and reading."""

from collections.abc import Callable

from devices.kernel.dtypes import F32, I8, I64, DType, dtype_named, is_float
from devices.kernel.expr import Expr
from devices.kernel.kernels import PAGE
from devices.kernel.symbolic import Dim, Shape, flatten, product, symbol
from engine import ir
from engine.graph.paging import PAGES, SCALES, Paging
from engine.graph.primitives import Scatter
from engine.graph.types import TensorType
from engine.graph.value import Value
from engine.ir.tracer import tracer

PAGE_COUNT = symbol(PAGES)
_LEAST_SCALE = 1e-30


def pool_dtype(cache: DType, paging: Paging, rounds_rows: bool) -> DType:
    """By default, 16 bits only if the rows of the model's GEMMs are rounded more than that."""
    if not is_float(cache) or cache.itemsize == 1:  # The model quantises it for itself.
        return cache
    if paging.dtype != "auto":
        return dtype_named(paging.dtype)
    half = paging.half or "float16" * rounds_rows
    return dtype_named(half) if half and cache == F32 else cache


class Pool:
    """For a cache of this `shape`, which grows along `axis`.

    The axes before that one count as its heads, and those after it as a head's elements. In int8,
    each head of each token has a scale.
    """

    def __init__(self, cache: Value, shape: Shape, axis: int, dtype: DType) -> None:
        self.axis, self._outer, self._inner = axis, shape[:axis], shape[axis + 1 :]
        self._heads, self._size = product(self._outer), product(self._inner)
        self._cache_dtype = cache.dtype
        pages = PAGE_COUNT, self._heads, PAGE
        self.params = [Value(TensorType(dtype, (*pages, self._size)), cache.name)]
        if dtype == I8 != cache.dtype:
            self.params.append(Value(TensorType(F32, (*pages, 1)), cache.name + SCALES))
        #: What `write` has made of each.
        self.results: list[Value] = []

    def write(self, new: Value, slot: Callable[[Dim], Expr]) -> None:
        """`new` has each token's position of the cache, and `slot` says where a token goes."""
        tokens, heads = new.shape[0], self._heads

        def row(i: Shape) -> Expr:
            at = slot(i[0])
            return ir.where(at < 0, -1, (at / PAGE * (heads - 1) + i[1]) * PAGE + at)

        rows = ir.reshape(ir.tabulate((tokens, heads), row).cast(I64), [tokens * heads])
        parts = [ir.reshape(new, [tokens * heads, self._size])]
        if len(self.params) > 1:
            wide = parts[0].cast(F32)
            scales = ir.reduce("max", abs(wide), [1], keepdims=True) * (1 / 127)
            parts = [ir.round_even(wide / ir.maximum(scales, _LEAST_SCALE)), scales]
        for pool, part in zip(self.params, parts):
            base = ir.reshape(pool, [product(pool.shape[:-1]), pool.shape[-1]])
            operands = [base, rows, part.cast(pool.dtype)]
            (written,) = tracer().emit(Scatter("set", distinct=True), operands, [base.type])
            self.results.append(ir.reshape(written, pool.shape))

    def element(self, at: Shape, page: Dim, load: Callable[[Value, Shape], Expr]) -> Expr:
        """That of the cache at an index, whose position lies in `page`."""
        row = page, flatten(at[: self.axis], self._outer), at[self.axis] % PAGE
        item = load(self.results[0], (*row, flatten(at[self.axis + 1 :], self._inner)))
        if len(self.results) > 1:
            item = item.cast(F32) * load(self.results[1], (*row, 0))
        return item.cast(self._cache_dtype)
