"""Loop splitting and coalescing, so that offsets are linear and the inner loop is long."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from devices.kernel.expr import Expr, Rewriter
from devices.kernel.kernels import Counters, Loops, atoms_in, exprs_in, parts, rewrite
from devices.kernel.symbolic import Dim, Sym, product, stride_of, var, vars_of

T = TypeVar("T")
_MOST_SPLITS = 4


def canonicalise_loops(body: Loops) -> Loops:
    body = _with(body, tuple(c for c in body.counters if c.extent != 1), {})
    body = Loops(*_split(body.counters, body.stores))
    counters, values = merge_counters(body.counters, body.stores)
    body = _with(body, counters, values)
    return replace(body, stores=rewrite(body.stores, Rewriter(change=_canonicalise_reduction)))


def merge_counters(counters: Counters, record: Any) -> tuple[Counters, dict[Sym, Dim]]:
    """Joins neighbours that every index in `record` steps through as one.

    Returns the new counters and what to substitute for the old.
    """
    exprs = exprs_in(record)
    indexes = {part for part in parts(record) if isinstance(part, Sym)}
    indexes |= {d for e in exprs if e.op in ("load", "index") for d in e.dims if isinstance(d, Sym)}
    groups: list[list[Sym]] = []
    for counter in counters:
        if groups and all(_continues(index, groups[-1][-1], counter) for index in indexes):
            groups[-1].append(counter)
        else:
            groups.append([counter])
    merged: list[Sym] = []
    values: dict[Sym, Dim] = {}
    for *outer, inner in groups:
        merged.append(var(inner.name, product(counter.extent for counter in (inner, *outer))))
        if outer:
            values |= {**dict.fromkeys(outer, 0), inner: merged[-1]}
    return tuple(merged), values


def _continues(index: Sym, outer: Sym, inner: Sym) -> bool:
    # Elements that an index loads have indexes of their own, which are checked in their turn.
    far, near = stride_of(index, outer), stride_of(index, inner)
    if far is None or near is None or vars_of(far, near):
        return False
    return far == near * inner.extent


def _with(body: Loops, counters: Counters, values: Mapping[Sym, Dim]) -> Loops:
    gone = {counter: 0 for counter in body.counters if counter not in counters}
    if not gone:
        return body
    return Loops(counters, rewrite(body.stores, Rewriter({**gone, **values})))


def _split(counters: Counters, record: T) -> tuple[Counters, T]:
    """Splits counters that are divided by a factor of their extent, as after a reshape."""
    for _ in range(_MOST_SPLITS):
        divisions = (atom.args for atom in atoms_in(record) if atom.op == "div")
        for counter, factor in divisions:
            if counter in counters and not vars_of(factor) and counter.extent % factor == 0:
                outer = var(f"{counter.name}a", counter.extent // factor)
                inner = var(f"{counter.name}b", factor)
                place = counters.index(counter)
                counters = (*counters[:place], outer, inner, *counters[place + 1 :])
                record = rewrite(record, Rewriter({counter: outer * factor + inner}))
                break
        else:
            break
    return counters, record


def _canonicalise_reduction(expr: Expr) -> Expr:
    if expr.op != "fold":
        return expr
    counters, args = _split(expr.counters, expr.args)
    counters, values = merge_counters(counters, args)
    if counters == expr.dims:
        return expr
    return Expr("fold", expr.dtype, rewrite(args, Rewriter(values)), counters, expr.attr)
