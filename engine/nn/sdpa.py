"""Scaled dot-product attention. Tensors are `[batch, heads, tokens, size]`.

Only maps and reshapes lie between its two matrix products, so it fuses into one kernel.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from devices.kernel.dtypes import BOOL
from engine import ir
from engine.ir import Dim, Expr, Shape, Value

#: A mask, a bias or any other change to `[batch, heads, queries, keys]`, as in FlexAttention.
ScoreMod = Callable[[Value], Value]


class Attended(NamedTuple):
    """What is not used is not computed."""

    output: Value
    #: The scaled products, and then the scores after each mod.
    scores: list[Value]
    weights: Value


def attention(
    q: Value,
    k: Value,
    v: Value,
    score_mods: Sequence[ScoreMod] = (),
    *,
    scale: float | None = None,
    may_be_empty: bool = False,
    sinks: Value | None = None,
    prob_mod: ScoreMod = lambda weights: weights,
) -> Attended:
    """Scores are float32 at least. `k` and `v` may have fewer heads than `q`.

    With `may_be_empty`, a query whose keys are all masked gives zeros and not NaN. `sinks` has one
    more score for each head's softmax, whose weight is dropped.
    """
    products = _grouped_matmul(ir.widened(q), ir.move_axis(ir.widened(k), -1, -2))
    batch, heads, queries, keys = products.shape
    if scale is None and isinstance(size := q.shape[3], int):
        scale = 1 / math.sqrt(max(size, 1))
    if scale is None:
        scores = [ir.elementwise(lambda x: x / ir.sqrt(ir.lift(size, x.dtype)), products)]
    else:
        scores = [products * scale]
    for mod in score_mods:
        scores.append(mod(scores[-1]))
    if sinks is None:
        weights = ir.softmax(scores[-1], -1)
        weights = ir.where(ir.is_nan(weights), 0, weights) if may_be_empty else weights
    else:
        column = ir.expand(ir.reshape(sinks, [heads, 1, 1]), (batch, heads, queries, 1))
        joined = ir.concat([scores[-1], column.cast(scores[-1].dtype)], 3)
        weights = ir.narrow(ir.softmax(joined, -1), 3, 0, keys)
    weights, v = prob_mod(weights), ir.widened(v)
    return Attended(_grouped_matmul(weights.cast(v.dtype), v).cast(q.dtype), scores, weights)


def softcap(cap: float) -> ScoreMod:
    """A cap of 0 changes nothing."""
    return lambda scores: ir.tanh(scores / cap) * cap if cap > 0 else scores


def keep(allowed: Callable[[Shape], Expr | Dim]) -> ScoreMod:
    """Masks the scores at whose index `allowed` is false."""
    return lambda scores: ir.tabulate(
        scores.shape, lambda i: ir.where(ir.lift(allowed(i), BOOL), scores[i], -math.inf)
    )


def window(offsets: Value | Dim, left: int = -1, right: int = 0) -> ScoreMod:
    """Masks the keys further than `left` and `right` from each query; a negative one is no bound.

    The first query is at `offsets` among the keys, for all samples or for each. The default is the
    causal mask.
    """

    def ahead(i: Shape) -> Expr | Dim:
        if isinstance(offsets, Value):
            return ir.index(i[3] - i[2]) - offsets[i[0]]
        return i[3] - i[2] - offsets

    def masked(scores: Value) -> Value:
        scores = keep(lambda i: ahead(i) <= right)(scores) if right >= 0 else scores
        return keep(lambda i: ahead(i) >= -left)(scores) if left >= 0 else scores

    return masked


def split_heads(x: Value, heads: Dim) -> Value:
    """From `[batch, tokens, heads * size]`."""
    if x.rank != 3:
        raise ir.invalid(f"expected [batch, tokens, hidden], got {x.type}")
    batch, tokens, hidden = x.shape
    ir.require(heads > 0, "the count of heads must be given, and positive")
    ir.require(ir.same(hidden % heads, 0), hidden, " does not divide into ", heads, " heads")
    return ir.transpose(ir.reshape(x, [batch, tokens, heads, hidden // heads]), [0, 2, 1, 3])


def join_heads(x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return ir.reshape(ir.transpose(x, [0, 2, 1, 3]), [batch, tokens, heads * size])


def _grouped_matmul(a: Value, b: Value) -> Value:
    """Each head of `b` serves a run of the heads of `a`, whose rows are stacked to read it once."""
    if (a.rank, b.rank) != (4, 4):
        raise ir.invalid(f"expected [batch, heads, tokens, size], got {a.type} and {b.type}")
    batch = ir.require_same(a.shape[0], b.shape[0], "batch sizes")
    (_, heads, rows, inner), shared = a.shape, b.shape[1]
    if not ir.assume(ir.same(heads, shared)):
        ir.require(ir.same(heads % shared, 0), heads, " query heads cannot share ", shared)
        a = ir.reshape(a, [batch, shared, heads // shared * rows, inner])
    return ir.reshape(ir.matmul(a, b), [batch, heads, rows, b.shape[3]])
