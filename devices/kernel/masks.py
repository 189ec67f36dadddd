"""Finds the masks of an attention's score that only bound the keys: causal, window and length."""

import math
from typing import NamedTuple

from devices.kernel.dtypes import I64
from devices.kernel.expr import Expr, Rewriter, walk
from devices.kernel.symbolic import Sym, stride_of, terms


class Bounds(NamedTuple):
    """The score is `rest` for the keys from every start and before every stop, and else -inf.

    Starts and stops are int64, and do not depend on the key.
    """

    rest: Expr
    starts: list[Expr]
    stops: list[Expr]


def bounds_of(score: Expr, key: Sym) -> Bounds:
    starts: list[Expr] = []
    stops: list[Expr] = []

    def unmasked(expr: Expr) -> Expr:
        if expr.op == "add":
            return Expr("add", expr.dtype, tuple(map(unmasked, expr.args)))
        if expr.op != "where":
            return expr
        condition, *sides = expr.args
        for holds, (kept, other) in ((True, sides), (False, sides[::-1])):
            if other.op == "const" and other.attr == -math.inf:
                if (margins := _margins(condition, holds)) is None:
                    break
                slopes = [_slope(margin, key) for margin in margins]
                if not set(slopes) <= {1, -1}:
                    break
                for margin, slope in zip(margins, slopes):
                    at_first = Rewriter({key: 0}).expr(margin)
                    starts.append(-at_first) if slope == 1 else stops.append(at_first + 1)
                return unmasked(kept)
        return expr

    return Bounds(unmasked(score), starts, stops)


def _margins(condition: Expr, holds: bool) -> list[Expr] | None:
    """Integers none of which is negative, just when the condition is as `holds` says."""
    if any(part.op == "result" for part in walk(condition)):
        return None
    if condition.op == "not":
        return _margins(condition.args[0], not holds)
    if condition.op == ("and" if holds else "or"):
        first, second = (_margins(arg, holds) for arg in condition.args)
        return first + second if first and second else None
    if condition.op in ("lt", "le") and condition.args[0].dtype == I64:
        less, more = condition.args
        margins = [more - less - int(condition.op == "lt")]
    elif condition.op == "cast" and condition.args[0].op == "index":
        (factors, scale), *others = terms(condition.args[0].dims[0]).items()
        if others or scale != 1 or any(factor.op != "ge" for factor in factors):
            return None
        margins = [Expr("index", I64, dims=factor.args) for factor in factors]
    else:
        return None
    return margins if holds else [-1 - margins[0]] if len(margins) == 1 else None


def _slope(expr: Expr, key: Sym) -> int | None:
    """What it gains from one key to the next, if that is a fixed number."""
    if key not in expr.vars:
        return 0
    if expr.op == "index":
        stride = stride_of(expr.dims[0], key)
        return stride if isinstance(stride, int) else None
    if expr.op not in ("add", "sub"):
        return None
    first, second = (_slope(arg, key) for arg in expr.args)
    if first is None or second is None:
        return None
    return first + second if expr.op == "add" else first - second
