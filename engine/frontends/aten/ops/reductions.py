"""Reductions, running folds, sorts and the softmax family."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from devices.kernel.dtypes import BOOL, I64, U8
from engine import ir
from engine.frontends.aten.ops.indexing import gather, with_an_axis
from engine.frontends.aten.ops.pointwise import power, scalar, working_dtype
from engine.frontends.aten.registry import F, aten
from engine.frontends.common.reductions import log_cum_sum_exp, log_softmax, position_of
from engine.ir import Dim, Expr, Shape, TensorType, Value
from engine.nn import moments

Axes = Sequence[int] | int | None


def _axes(x: Value, dim: Axes) -> list[int]:
    """None, or an empty list, stands for all of them."""
    chosen = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [axis % x.rank for axis in chosen] if x.rank else []


def _shaped(kept: Value, axes: Sequence[int], out: TensorType) -> Value:
    return kept if kept.rank == len(out.shape) else ir.squeeze(kept, axes)


def _reduction(names: str) -> Callable[[F], F]:
    """Registers a function that keeps its axes. It gets its operand in the result's dtype."""

    def register(function: F) -> F:
        @aten(names)
        def lowered(out: TensorType, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
            axes = _axes(x, dim)
            return _shaped(function(ir.widened(x.cast(out.dtype)), axes), axes, out)

        return function

    return register


def _fold(kind: str, x: Value, axes: Sequence[int]) -> Value:
    logical = {"add": "max", "mul": "min"} if x.dtype == BOOL else {}
    return ir.reduce(logical.get(kind, kind), x, axes, keepdims=True)


_reduction("sum")(partial(_fold, "add"))
_reduction("prod")(partial(_fold, "mul"))
_reduction("amax max.default")(partial(_fold, "max"))
_reduction("amin min.default")(partial(_fold, "min"))
_reduction("mean")(partial(ir.mean, keepdims=True))


def _truth(kind: str, out: TensorType, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    axes = [] if dim == [] else _axes(x, dim)
    return _shaped(_fold(kind, x.cast(BOOL), axes), axes, out)


aten("any")(partial(_truth, "max"))
aten("all")(partial(_truth, "min"))


@aten("var_mean")
def var_mean(out: TensorType, x: Value, dim: Axes, correction: Any, keepdim: bool) -> list[Value]:
    axes = _axes(x, dim)
    mean, centred, _ = moments(x, axes)
    count = ir.product(x.shape[axis] for axis in axes)

    def spread(total: Expr) -> Expr:
        lost = scalar(1 if correction is None else correction, total.dtype)
        return total / ir.maximum(scalar(count, total.dtype) - lost, 0)

    variance = ir.elementwise(spread, _fold("add", centred * centred, axes))
    return [_shaped(variance, axes, out), _shaped(mean, axes, out)]


@aten("var")
def var(out: TensorType, *args: Any, **kwargs: Any) -> Value:
    return var_mean(out, *args, **kwargs)[0]


@aten("linalg_vector_norm")
def vector_norm(out: TensorType, x: Value, order: float, dim: Axes, keepdim: bool) -> Value:
    axes, x = _axes(x, dim), x.cast(working_dtype(out.dtype))

    def raised(base: Value, exponent: float) -> Value:
        return ir.elementwise(lambda v: power(v, ir.const(exponent, v.dtype)), base)

    if math.isinf(order):
        norm = _fold("max" if order > 0 else "min", abs(x), axes)
    elif order == 0:
        norm = _fold("add", ir.not_equal(x, 0).cast(x.dtype), axes)
    else:
        norm = raised(_fold("add", raised(abs(x), order), axes), 1 / order)
    return _shaped(norm, axes, out)


def _comparable(x: Value) -> Value:
    return with_an_axis(x.cast(U8) if x.dtype == BOOL else ir.widened(x))


def _position(kind: str, out: TensorType, x: Value, dim: int | None, keepdim: bool) -> Value:
    x = _comparable(ir.reshape(x, [x.size]) if dim is None else x)
    return ir.reshape(position_of(kind, x, axis=dim or 0), out.shape)


def _extreme(kind: str, out: TensorType, x: Value, dim: int, keepdim: bool) -> list[Value]:
    best = ir.reshape(_fold(kind, _comparable(x), [dim]), out.shape)
    return [best, _position(kind, out, x, dim, keepdim)]


def _running(kind: str, out: TensorType, x: Value, dim: int) -> Value:
    return ir.reshape(ir.cumulative(kind, _comparable(x.cast(out.dtype)), dim), x.shape)


def _running_extreme(kind: str, out: TensorType, x: Value, dim: int) -> list[Value]:
    """Of equal elements, the last one counts."""
    items = _comparable(x)
    best = ir.cumulative(kind, items, dim)

    def place(i: Shape) -> Expr:
        return ir.where(ir.equal(items[i], best[i]) | ir.is_nan(items[i]), ir.index(i[dim]), 0)

    places = ir.cumulative("max", ir.tabulate(items.shape, place), dim)
    return [ir.reshape(each, x.shape) for each in (best, places)]


for _kind in ("min", "max"):
    aten(f"arg{_kind}")(partial(_position, _kind))
    aten(f"{_kind}.dim")(partial(_extreme, _kind))
    aten(f"cum{_kind}")(partial(_running_extreme, _kind))
aten("cumsum")(partial(_running, "add"))
aten("cumprod")(partial(_running, "mul"))


@aten("logcumsumexp")
def logcumsumexp(out: TensorType, x: Value, dim: int) -> Value:
    return ir.reshape(log_cum_sum_exp(with_an_axis(x), axis=dim), x.shape)


def _sorted(x: Value, dim: int, descending: bool, count: Dim | None = None) -> list[Value]:
    order = ir.argsort(_comparable(x), dim, descending, count)
    return [gather(order.tensor, x, dim, order), order]


@aten("sort")
def sort(out: TensorType, x: Value, dim: int, descending: bool, stable: Any = None) -> list[Value]:
    return [ir.reshape(each, x.shape) for each in _sorted(x, dim, descending)]


@aten("topk")
def topk(out: TensorType, x: Value, k: Dim, dim: int, largest: bool, sorted: bool) -> list[Value]:
    return [ir.reshape(each, out.shape) for each in _sorted(x, dim, largest, k if x.rank else 1)]


@aten("kthvalue")
def kthvalue(out: TensorType, x: Value, k: Dim, dim: int, keepdim: bool) -> list[Value]:
    ir.require(k >= 1, "k must be positive")
    return [ir.reshape(ir.narrow(v, dim, k - 1, 1), out.shape) for v in _sorted(x, dim, False, k)]


def _median(
    skips_nan: bool, out: TensorType, x: Value, dim: int | None = None, keepdim: bool = False
) -> list[Value]:
    """The lower of the middle two. NaNs sort last, and the first of them wins unless skipped."""
    items = with_an_axis(ir.reshape(x, [x.size]) if dim is None else x)
    axis, ordered = dim or 0, _sorted(items, dim or 0, False)
    numbers = _fold("add", (~ir.is_nan(_comparable(items))).cast(I64), [axis])
    middle = ir.maximum(numbers - 1, 0) / 2
    if not skips_nan:
        middle = ir.where(numbers < items.shape[axis], numbers, middle)
    ir.require(items.shape[axis] > 0, "there is no median of nothing")
    results = [ir.reshape(gather(middle.tensor, v, axis, middle), out.shape) for v in ordered]
    return results[:1] if dim is None else results


aten("median")(partial(_median, False))
aten("nanmedian")(partial(_median, True))


@aten("_softmax")
def softmax(out: TensorType, x: Value, dim: int, half_to_float: bool) -> Value:
    return ir.reshape(ir.softmax(with_an_axis(ir.widened(x)), dim), x.shape)


@aten("_log_softmax")
def log_of_softmax(out: TensorType, x: Value, dim: int, half_to_float: bool) -> Value:
    return ir.reshape(log_softmax(with_an_axis(ir.widened(x)), dim), x.shape)
