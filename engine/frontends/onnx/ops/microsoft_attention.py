"""The attention operators of com.microsoft, which ONNX Runtime's optimiser puts into models."""

import math

from devices.kernel.dtypes import I64
from engine import ir
from engine.frontends.onnx.ops.attention import (
    after_past,
    broadcast_to,
    capped,
    grouped_matmul,
    join_heads,
    keep_where,
    masked_softmax,
    require_shape,
    rotate,
    rows_at,
    scores_of,
    split_heads,
    within_window,
)
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value
from engine.ir.movement import append_at

DOMAIN = "com.microsoft"


def _refuse(**features: object) -> None:
    """Takes inputs and attributes that have no implementation, and which must be absent or 0."""
    for name, value in features.items():
        if isinstance(value, Value) or value:
            raise ir.unsupported(f"{name} is not implemented")


def _part(x: Value, axis: int, position: int) -> Value:
    return ir.squeeze(ir.narrow(x, axis, position, 1), [axis])


def _visible_keys(mask: Value, batch: Dim, keys: Dim) -> Value:
    """`[batch, 1, queries or 1, keys]` bools, from flags or from the ends and starts of runs."""
    if mask.rank in (2, 3):
        return ir.unsqueeze(mask > 0, [1, 2] if mask.rank == 2 else [1])
    if mask.rank != 1:
        raise ir.unsupported(f"a mask of {mask.rank} axes is not implemented")
    bounds = mask.cast(I64)
    if ir.assume(ir.same(mask.shape[0], batch)) or ir.static_size(mask.shape[0] - batch) == 0:
        return ir.tabulate([batch, 1, 1, keys], lambda i: bounds[i[0]] > i[3])
    ir.require_same(mask.shape[0], 2 * batch, "the length of the mask and twice the batch size")
    return ir.tabulate(
        [batch, 1, 1, keys], lambda i: (bounds[i[0]] > i[3]) & (bounds[batch + i[0]] <= i[3])
    )


def _attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    causal_offset: Dim | None,
    scale: float,
    penalty: float,
) -> tuple[Value, Value]:
    """The joined heads and the scores. Masked keys are not removed: `penalty` is added to them."""
    scores = scores_of(q, k, scale or None)
    if bias is not None:
        scores += broadcast_to(bias.cast(scores.dtype), scores.shape, "attention_bias")
    if mask is not None:
        visible = _visible_keys(mask, q.shape[0], k.shape[2])
        scores = ir.where(broadcast_to(visible, scores.shape, "the mask"), scores, scores + penalty)
    if causal_offset is not None:
        scores = within_window(scores, causal_offset, -1, 0)
    y = grouped_matmul(ir.softmax(scores, -1), ir.widened(v))
    return join_heads(y.cast(q.dtype)), scores.cast(q.dtype)


@operator("Attention", domain=DOMAIN)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
) -> list[Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    sizes = qkv_hidden_sizes or (weights.shape[-1] // 3,) * 3
    # Three products, each with its bias as an epilogue, write each of the parts densely.
    parts = [ir.matmul(x, part) for part in ir.split(weights, -1, sizes)]
    if bias is not None:
        parts = [part + shift for part, shift in zip(parts, ir.split(bias, 0, sizes))]
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        ir.require_same(past.shape[0], 2, "the first size of past and 2")
        k, v = after_past(_part(past, 0, 0), k), after_past(_part(past, 0, 1), v)
    offset = k.shape[2] - q.shape[2] if unidirectional else None
    y, _ = _attend(
        q, k, v, mask, attention_bias, causal_offset=offset, scale=scale, penalty=mask_filter_value
    )
    return [y, ir.stack([k, v])] if outputs > 1 else [y]


def _unpacked(packed: Value, count: int) -> list[Value]:
    """`[batch, tokens, heads, count, size]` as `count` of `[batch, tokens, heads * size]`."""
    batch, tokens, heads, _, size = packed.shape
    require_shape(packed, [batch, tokens, heads, count, size], "the packed input")
    return [ir.reshape(_part(packed, 3, n), [batch, tokens, heads * size]) for n in range(count)]


@operator("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> list[Value]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if k is None:
        q, k, v = _unpacked(q, 3)
    elif v is None:
        k, v = _unpacked(k, 2)
    if bias is not None:
        width = q.shape[2]
        q_bias, k_bias, v_bias = ir.split(bias, 0, [width, width, bias.shape[0] - 2 * width])
        q += q_bias
        if k.rank == 3:  # keys that come in heads are a cache, which has its bias already
            k, v = k + k_bias, v + v_bias
    q = split_heads(q, num_heads)
    if k.rank == 3:
        k, v = split_heads(k, num_heads), split_heads(v, num_heads)
    k, v = after_past(past_key, k), after_past(past_value, v)
    offset = (0 if past_key is None else past_key.shape[2]) if unidirectional else None
    y, scores = _attend(
        q, k, v, mask, attention_bias, causal_offset=offset, scale=scale, penalty=mask_filter_value
    )
    return [y, k, v, scores]


def _appended(past: Value | None, new: Value, starts: Value, length: Dim) -> Value:
    """A cache of `length` tokens: for each sample `starts` from `past`, then `new`, then zeros."""
    batch, heads, tokens, size = new.shape
    if past is None:
        return ir.pad(new, [0] * 4, [0, 0, length - tokens, 0])
    require_shape(past, [batch, heads, past.shape[2], size], "the past")
    return append_at(past, new, starts, 2, length)


def _softmax_with_sink(scores: Value, sinks: Value) -> Value:
    """A softmax in which each head has one more score, whose weight is dropped."""
    batch, heads, queries, keys = scores.shape
    column = broadcast_to(ir.reshape(sinks, [heads, 1, 1]), (batch, heads, queries, 1), "head_sink")
    return ir.narrow(ir.softmax(ir.concat([scores, column.cast(scores.dtype)], 3), -1), 3, 0, keys)


@operator("GroupQueryAttention", domain=DOMAIN)
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    **_: object,  # attributes of the inputs that are refused
) -> list[Value]:
    _refuse(k_scale=k_scale, v_scale=v_scale, sliding_window_cache=sliding_window_cache)
    _refuse(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight, query_seqlens=query_seqlens)
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = ir.split(split_heads(q, sum(counts)), 1, counts)
    else:
        q = split_heads(q, num_heads)
        k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    batch, _heads, tokens, _size = q.shape
    (total,) = ir.dims(total_length)
    ir.require(total >= tokens, "total_sequence_length is less than the ", tokens, " new tokens")
    lengths = ir.reshape(last_positions, [batch]).cast(I64) + 1

    pasts = [past for past in (past_key, past_value) if past is not None]
    for past in pasts:
        require_shape(past, [batch, kv_num_heads, *pasts[0].shape[2:3], past.shape[-1]], "the past")
    held = pasts[0].shape[2] if len(pasts) == 2 else 0

    def start(i: Shape) -> Expr:
        # A first prompt starts at 0 in every sample, and shorter ones are padded on the right.
        fits = (lengths[i] > 0) & (lengths[i] <= total)
        cached = ir.maximum(lengths[i] - tokens, 0)
        short = ir.fault(I64, "seqlens_k asks for more tokens than the past has")
        outside = ir.fault(I64, "seqlens_k is outside total_sequence_length")
        return ir.when(fits, ir.when(cached <= held, cached, short - 1), outside - 1)

    starts = ir.tabulate([batch], start)
    if do_rotary:
        if cos is None or sin is None:
            raise ir.invalid("do_rotary needs cos_cache and sin_cache")
        if positions is None:
            positions = ir.unsqueeze(ir.maximum(starts, 0), [1]) + ir.arange(tokens)
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
        q, k = rotate(q, cos, sin, rotary_interleaved), rotate(k, cos, sin, rotary_interleaved)
    capacity = total if past_key is None else ir.larger(total, past_key.shape[2])
    k, v = _appended(past_key, k, starts, capacity), _appended(past_value, v, starts, capacity)

    raw = scores_of(q, ir.narrow(k, 2, 0, total), scale or None)
    scores = capped(raw, softcap)
    if attention_bias is not None:
        ir.require(attention_bias.shape[-1] >= total, "attention_bias has fewer keys than ", total)
        bias = ir.narrow(attention_bias, -1, 0, total).cast(scores.dtype)
        scores += broadcast_to(bias, scores.shape, "attention_bias")
    scores = keep_where(scores, lambda sample, _, key: lengths[sample] > key)
    left = local_window_size - 1 if local_window_size > 0 else -1
    scores = within_window(scores, starts, left, 0 if causal else -1)
    if head_sink is None and smooth_softmax == 1:
        head_sink = ir.full([num_heads], 0, scores.dtype)
    weights = masked_softmax(scores) if head_sink is None else _softmax_with_sink(scores, head_sink)
    y = grouped_matmul(weights, ir.widened(ir.narrow(v, 2, 0, total)))
    shown = weights if qk_output == 2 else ir.where(scores > -math.inf, scores, 0)
    return [join_heads(y.cast(q.dtype)), k, v, shown.cast(q.dtype)]


@operator("RotaryEmbedding", domain=DOMAIN)
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,  # it only matters to whoever fills the caches
) -> Value:
    _refuse(is_packed_batching=is_packed_batching)
    if rotary_embedding_dim:
        pairs = rotary_embedding_dim // 2
        ir.require(cos.shape[-1] >= pairs, "the caches are narrower than ", pairs)
        ir.require(sin.shape[-1] >= pairs, "the caches are narrower than ", pairs)
        cos, sin = ir.narrow(cos, -1, 0, pairs), ir.narrow(sin, -1, 0, pairs)
    heads = x if x.rank == 4 else split_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    if positions.rank < 2:
        positions = ir.reshape(positions, [1, 1]).cast(I64) + ir.arange(heads.shape[2])
    y = rotate(heads, rows_at(cos, positions), rows_at(sin, positions), interleaved)
    return y if x.rank == 4 else join_heads(y)
