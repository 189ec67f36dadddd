"""Scaled dot-product attention and rotary embeddings.

Tensors here are `[batch, heads, tokens, size]`. Scores and weights are made by maps and reshapes
between two matrix products, which is the form that fuses into one kernel.
"""

import math
from collections.abc import Callable

from devices.kernel.dtypes import BOOL, F64, I64, is_float
from engine import ir
from engine.frontends.onnx.protos import dtype_of
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value


def require_shape(x: Value, shape: list[Dim], what: str) -> None:
    if x.rank != len(shape):
        raise ir.invalid(f"{what} must have {len(shape)} axes, and is {x.type}")
    for axis, size in enumerate(shape):
        ir.require_same(x.shape[axis], size, f"axis {axis} of {what} and the size it must have")


def broadcast_to(x: Value, shape: Shape, what: str) -> Value:
    expanded = ir.expand(x, shape)
    require_shape(expanded, list(shape), what)
    return expanded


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


def grouped_matmul(a: Value, b: Value) -> Value:
    """Each head of `b` serves a run of the heads of `a`, whose rows are stacked to read it once."""
    if (a.rank, b.rank) != (4, 4):
        raise ir.invalid(f"expected [batch, heads, tokens, size], got {a.type} and {b.type}")
    batch = ir.require_same(a.shape[0], b.shape[0], "batch sizes")
    (_, heads, rows, inner), shared = a.shape, b.shape[1]
    if not ir.assume(ir.same(heads, shared)):
        ir.require(ir.same(heads % shared, 0), heads, " query heads cannot share ", shared)
        a = ir.reshape(a, [batch, shared, heads // shared * rows, inner])
    return ir.reshape(ir.matmul(a, b), [batch, heads, rows, b.shape[3]])


def scores_of(q: Value, k: Value, scale: float | None) -> Value:
    """In float32 at least. The scale defaults to one over the root of the size of a head."""
    products = grouped_matmul(ir.widened(q), ir.move_axis(ir.widened(k), -1, -2))
    size = q.shape[3]
    if scale is None and not isinstance(size, int):
        return ir.elementwise(lambda x: x / ir.sqrt(ir.lift(size, x.dtype)), products)
    return products * (1 / math.sqrt(max(ir.static_size(size), 1)) if scale is None else scale)


def capped(scores: Value, softcap: float) -> Value:
    return ir.tanh(scores / softcap) * softcap if softcap > 0 else scores


def keep_where(
    scores: Value, allowed: Callable[[Dim, Dim, Dim], Expr | Dim], fill: float = -math.inf
) -> Value:
    """Fills the scores for which `allowed(sample, query, key)` is false."""
    return ir.tabulate(
        scores.shape,
        lambda i: ir.where(ir.lift(allowed(i[0], i[2], i[3]), BOOL), scores[i], fill),
    )


def within_window(scores: Value, offsets: Value | Dim, left: int, right: int) -> Value:
    """Masks the keys further than `left` and `right` from each query; -1 sets no bound.

    The first query is at `offsets` among the keys, which may differ for each sample.
    """

    def ahead(sample: Dim, query: Dim, key: Dim) -> Expr | Dim:
        if isinstance(offsets, Value):
            return ir.index(key - query) - offsets[sample]
        return key - query - offsets

    if right >= 0:
        scores = keep_where(scores, lambda *i: ahead(*i) <= right)
    return keep_where(scores, lambda *i: ahead(*i) >= -left) if left >= 0 else scores


def masked_softmax(scores: Value) -> Value:
    """A row with no key left gives zeros."""
    weights = ir.softmax(scores, -1)
    return ir.where(ir.is_nan(weights), 0, weights)


def after_past(past: Value | None, new: Value) -> Value:
    return new if past is None else ir.concat([past, new], 2)


def _with_mask(scores: Value, mask: Value) -> Value:
    keys = scores.shape[3]
    if mask.dtype != BOOL:
        mask = mask.cast(scores.dtype)
    if mask.rank and not ir.assume(ir.same(mask.shape[-1], keys)):
        ir.require(mask.shape[-1] <= keys, "the mask is longer than the ", keys, " keys")
        after = [0] * (mask.rank - 1) + [keys - mask.shape[-1]]
        mask = ir.pad(mask, [0] * mask.rank, after, False if mask.dtype == BOOL else -math.inf)
    mask = broadcast_to(mask, scores.shape, "the mask")
    return ir.where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask


@operator("Attention", since=23)
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    opset: int,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    if (past_key is None) != (past_value is None):
        raise ir.invalid("past_key and past_value must be given together")
    if past_key is not None and lengths is not None:
        raise ir.invalid("nonpad_kv_seqlen cannot be used with past_key")
    if qk_matmul_output_mode not in range(4) or min(left_window_size, right_window_size) < -1:
        raise ir.invalid("qk_matmul_output_mode must be 0 to 3, and window sizes -1 or more")
    packed = q.rank == 3
    if packed:
        q = split_heads(q, q_num_heads)
        k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = after_past(past_key, k), after_past(past_value, v)

    raw = scores_of(q, k, scale)
    scores = bounded = capped(raw, softcap)
    if mask is not None:
        if opset < 24:  # later opsets pad a short mask
            mask = broadcast_to(mask, scores.shape, "the mask")
        scores = _with_mask(scores, mask)
    offsets: Value | Dim = 0 if past_key is None else past_key.shape[2]
    if lengths is not None:
        require_shape(lengths, [q.shape[0]], "nonpad_kv_seqlen")
        offsets = lengths - q.shape[2]
        scores = keep_where(scores, lambda sample, _, key: lengths[sample] > key)
    scores = within_window(scores, offsets, left_window_size, 0 if is_causal else right_window_size)

    precise = (
        scores.cast(F64) if softmax_precision and dtype_of(softmax_precision) == F64 else scores
    )
    may_be_empty = mask is not None or lengths is not None or left_window_size >= 0
    weights = masked_softmax(precise) if may_be_empty else ir.softmax(precise, -1)
    wide = ir.widened(v)
    y = grouped_matmul(weights.cast(wide.dtype), wide).cast(q.dtype)
    shown = (raw, bounded, scores, weights)[qk_matmul_output_mode]
    return [join_heads(y) if packed else y, k, v, shown.cast(q.dtype)]


@operator("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None = None,
    softmax_precision: int = 0,
    score_mod: Callable[[Value], list[Value]] | None = None,
    prob_mod: Callable[[Value], list[Value]] | None = None,
) -> Value:
    def modified(x: Value, graph: Callable[[Value], list[Value]] | None, name: str) -> Value:
        if graph is None:
            return x
        (result,) = graph(x)
        require_shape(result, list(x.shape), f"the result of {name}")
        return result

    if not is_float(q.dtype):
        raise ir.invalid(f"the query must be of a float type, not {q.dtype}")
    scores = scores_of(q, k, scale)
    if softmax_precision:
        scores = scores.cast(dtype_of(softmax_precision))
    weights = ir.softmax(modified(scores, score_mod, "score_mod"), -1)
    weights, wide = modified(weights, prob_mod, "prob_mod"), ir.widened(v)
    return grouped_matmul(weights.cast(wide.dtype), wide).cast(q.dtype)


def rotate(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Turns the first pairs of each head by the angles `[batch, tokens, pairs]`."""
    batch, _, tokens, size = x.shape
    pairs = cos.shape[-1]
    ir.require(2 * pairs <= size, "cannot rotate ", pairs, " pairs of a head of ", size)
    cos = broadcast_to(ir.widened(cos), (batch, tokens, pairs), "the cosines")
    sin = broadcast_to(ir.widened(sin), (batch, tokens, pairs), "the sines")
    wide = ir.widened(x)

    def turned(i: Shape, pair: Dim, partner: Dim, sign: Dim) -> Expr:
        angle = (i[0], i[2], pair)
        other = wide[(*i[:3], partner)] * ir.lift(sign, wide.dtype)
        return wide[i] * cos[angle] + other * sin[angle]

    def at(i: Shape) -> Expr:
        n = i[3]
        if interleaved:
            sign = n % 2 * 2 - 1
            cases, bounds = [turned(i, n // 2, n - sign, sign)], [2 * pairs]
        else:
            cases = [turned(i, n, n + pairs, -1), turned(i, n - pairs, n - pairs, 1)]
            bounds = [pairs, 2 * pairs]
        return ir.pick(n, bounds, [*cases, wide[i]].__getitem__)

    return ir.tabulate(x.shape, at).cast(x.dtype)


def rows_at(table: Value, positions: Value) -> Value:
    """The rows of a matrix. Unlike with `ir.take`, a negative position is an error."""
    if table.rank != 2:
        raise ir.invalid(f"expected a table with two axes, got {table.type}")
    return ir.tabulate(
        [*positions.shape, table.shape[1]], lambda i: table[positions[i[:-1]].cast(I64), i[-1]]
    )


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    if positions is not None:
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
    rotated = rotary_embedding_dim or heads.shape[3]
    ir.require_same(2 * cos.shape[-1], rotated, "twice the width of the cache and the rotated size")
    y = rotate(heads, cos, sin, interleaved)
    return y if x.rank == 4 else join_heads(y)
