"""Pools over sliding windows, and over whole images."""

from collections.abc import Callable
from typing import Any

from devices.kernel.dtypes import I64, limits
from devices.kernel.expr import neutral
from devices.kernel.symbolic import flatten
from engine import ir
from engine.frontends.onnx.ops.standard.windows import Window, window_of
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value


class _Pool:
    """The windows over one input."""

    def __init__(self, x: Value, ceil_mode: int = 0, **geometry: Any) -> None:
        self.sizes = x.shape[2:]
        self.window: Window = window_of(self.sizes, **geometry)
        self.shape = (*x.shape[:2], *self.window.counts(self.sizes, bool(ceil_mode)))
        pads = zip(self.window.before, self.window.after)
        self._overhangs = [bool(ceil_mode) or pair != (0, 0) for pair in pads]

    def fold(self, kind: str, i: Shape, item: Callable[[Shape], Expr]) -> Expr:
        """Combines `item(position)` over the positions of the input that output `i` covers."""

        def tap(r: Shape) -> Expr:
            pixel = self.window.position(i[2:], r)
            axes = zip(pixel, self.sizes, self._overhangs)
            inside = ir.product((p >= 0) * (p < size) for p, size, may in axes if may)
            value = item((*i[:2], *pixel))
            return ir.when(inside, value, neutral(kind, value.dtype))

        return ir.fold(kind, self.window.taps, tap)

    def count(self, i: Shape, with_pads: bool) -> Dim:
        """How many taps of output `i` lie in the input, or in the input and its pads."""
        window, count = self.window, []
        for axis, start in enumerate(window.position(i[2:], [0] * len(self.sizes))):
            taps, step = window.taps[axis], window.dilations[axis]
            end = self.sizes[axis] + (window.after[axis] if with_pads else 0)
            first = 0 if with_pads else ir.ceil_div(ir.larger(-start, 0), step)
            last = ir.smaller(ir.ceil_div(ir.larger(end - start, 0), step), taps)
            count.append(ir.larger(last - first, 1) if self._overhangs[axis] else taps)
        return ir.product(count)


@operator("MaxPool")
def max_pool(x: Value, *, storage_order: int = 0, outputs: int, **geometry: Any) -> list[Value]:
    pool, wide = _Pool(x, **geometry), ir.widened(x)
    greatest = ir.tabulate(pool.shape, lambda i: pool.fold("max", i, wide.__getitem__))
    if outputs < 2:
        return [greatest.cast(x.dtype)]
    nowhere = limits(I64)[1]

    def first_place(i: Shape) -> Expr:
        def place(p: Shape) -> Expr:
            wins = ir.equal(wide[p], greatest[i]) | ir.is_nan(wide[p])
            return ir.where(wins, ir.index(flatten(p, x.shape)), nowhere)

        return pool.fold("min", i, place)

    places = ir.tabulate(pool.shape, first_place)
    found = (
        ir.elementwise(lambda p: _column_major(p, pool.sizes), places) if storage_order else places
    )
    return [greatest.cast(x.dtype), ir.where(places < nowhere, found, -1)]


def _column_major(place: Expr, sizes: Shape) -> Expr:
    """A flat position, with the spatial axes in the opposite order."""
    within = ir.const(0, I64)
    for size in reversed(sizes):
        outer = place / size
        within, place = within * size + (place - outer * size), outer
    return place * ir.product(sizes) + within


@operator("AveragePool")
def average_pool(x: Value, *, count_include_pad: int = 0, **geometry: Any) -> Value:
    pool, wide = _Pool(x, **geometry), ir.widened(x)
    return ir.tabulate(
        pool.shape,
        lambda i: pool.fold("add", i, wide.__getitem__) / pool.count(i, bool(count_include_pad)),
    ).cast(x.dtype)


@operator("LpPool")
def lp_pool(x: Value, *, p: float = 2, **geometry: Any) -> Value:
    pool, powers = _Pool(x, **geometry), _power(abs(ir.widened(x)), p)
    sums = ir.tabulate(pool.shape, lambda i: pool.fold("add", i, powers.__getitem__))
    return _power(sums, 1 / p).cast(x.dtype)


def _power(x: Value, p: float) -> Value:
    return x if p == 1 else x * x if p == 2 else ir.sqrt(x) if p == 0.5 else ir.power(x, p)


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ir.reduce("max", ir.widened(x), range(2, x.rank), keepdims=True).cast(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ir.mean(x, range(2, x.rank), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    sums = ir.reduce("add", _power(abs(ir.widened(x)), p), range(2, x.rank), keepdims=True)
    return _power(sums, 1 / p).cast(x.dtype)
