"""The attention of decoders, whose samples each have their own count of tokens in a cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from devices.kernel.dtypes import I64
from engine import ir, nn
from engine.frontends.common.indexing import checked_lengths
from engine.frontends.onnx.ops.contrib.attention.kv_cache import storage_of
from engine.frontends.onnx.ops.contrib.fused import DOMAIN
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value
from engine.ir.movement import append_at


def in_heads(
    parts: Sequence[Any], heads: int, shared: int, norms: Sequence[tuple[Value | None, float]]
) -> list[Value]:
    """Q, K and V, which may all be packed into the first. `norms` are for Q and K."""
    if parts[1] is None or parts[2] is None:
        qkv = ir.split(nn.split_heads(parts[0], heads + 2 * shared), 1, [heads, shared, shared])
    else:
        qkv = list(map(nn.split_heads, parts, (heads, shared, shared)))
    for n, (weight, epsilon) in enumerate(norms):
        qkv[n] = qkv[n] if weight is None else nn.rms_norm(qkv[n], weight, epsilon)
    return qkv


def refuse_unknown(attributes: dict[str, object]) -> None:
    """The inputs show the cache's layout and its kinds of quantisation."""
    for name in sorted(attributes.keys() - {"k_quant_type", "v_quant_type", "kv_cache_layout"}):
        raise ir.unsupported(f"the attribute {name} is not implemented")


def angles_at(positions: Value, cos: Value | None, sin: Value | None) -> tuple[Value, Value]:
    if cos is None or sin is None:
        raise ir.invalid("do_rotary needs cos_cache and sin_cache")
    return ir.rows_at(cos, positions), ir.rows_at(sin, positions)


class _Growing:
    """A cache that keeps every token. A sample will have `lengths`, of which `counts` are new."""

    def __init__(self, lengths: Value, counts: Value | Dim, tokens: Dim, total: Dim, held: Dim):
        ir.require(
            total >= tokens, "total_sequence_length is less than the ", tokens, " new tokens"
        )
        self.keys, self._room = total, ir.larger(total, held)

        def start(i: Shape) -> Expr:
            cached, fits = _past_length(lengths, counts, total, i)
            is_held = cached <= held
            if isinstance(counts, Value):  # The padding is written too.
                is_held &= cached + tokens <= self._room
            return _checked(cached, fits, is_held)

        #: For each sample, the row of the first new token, and the position of row 0.
        self.starts = ir.tabulate(lengths.shape, start)
        self.origins: Value | None = None

    def extended(self, past: Value | None, new: Value) -> tuple[Value, Value]:
        """The next cache, and the rows to attend to."""
        if past is None:
            present = ir.pad(new, [0] * 4, [0, 0, self._room - new.shape[2], 0])
        else:
            present = append_at(past, new, self.starts, 2, self._room)
        return present, ir.narrow(present, 2, 0, self.keys)


class _Sliding:
    """A cache of the latest tokens. When it is full, all that lie before the window leave it."""

    def __init__(
        self, lengths: Value, counts: Value | Dim, tokens: Dim, total: Dim, held: Dim, window: int
    ):
        if window < 1:
            raise ir.invalid("sliding_window_cache needs a local_window_size")
        room = self._room = ir.larger(held, window)
        self.keys, gap = room + tokens, room - window + 1

        def evicted(length: Expr) -> Expr:
            return ir.maximum(length - window, 0) / gap * gap

        def start(i: Shape) -> Expr:
            cached, fits = _past_length(lengths, counts, total, i)
            rows = cached - evicted(cached)
            return _checked(rows, fits, rows <= held)

        self.starts = ir.tabulate(lengths.shape, start)
        origins = ir.tabulate(
            lengths.shape, lambda i: evicted(_past_length(lengths, counts, total, i)[0])
        )
        self.origins: Value | None = origins
        self._dropped = ir.elementwise(evicted, lengths) - origins
        self._ends = lengths - origins

    def extended(self, past: Value | None, new: Value) -> tuple[Value, Value]:
        def row(i: Shape) -> Expr:
            step = ir.index(i[2]) - self.starts[i[0]]
            fresh = new[ir.replaced(i, 2, ir.in_range(step, new.shape[2]))]
            old = 0 if past is None else ir.padded(past, i, 0)
            return ir.when(step < 0, old, ir.when(step < new.shape[2], fresh, 0))

        rows = ir.tabulate(ir.replaced(new.shape, 2, self.keys), row)

        def kept(i: Shape) -> Expr:
            source = self._dropped[i[0]] + i[2]
            return ir.when(source < self._ends[i[0]], rows[(*i[:2], source, i[3])], 0)

        return ir.tabulate(ir.replaced(new.shape, 2, self._room), kept), rows


def _past_length(lengths: Value, counts: Value | Dim, total: Dim, i: Shape) -> tuple[Expr, Expr]:
    """A sample's tokens before this step, and whether its lengths are possible."""
    fits = (lengths[i] > 0) & (lengths[i] <= total)
    if not isinstance(counts, Value):
        # A first prompt starts at 0 in every sample, and shorter ones are padded on the right.
        return ir.maximum(lengths[i] - counts, 0), fits
    return lengths[i] - counts[i], fits & (counts[i] <= lengths[i])


def _checked(start: Expr, fits: Expr, is_held: Expr) -> Expr:
    short = ir.fault(I64, "seqlens_k asks for more tokens than the past has")
    outside = ir.fault(I64, "seqlens_k is outside total_sequence_length")
    return ir.when(fits, ir.when(is_held, start, short - 1), outside - 1)


def _given_positions(positions: Value, batch: Dim, tokens: Dim, is_first: Dim) -> Value:
    """Of a first prompt's, only the first counts: every sample's positions run on from it."""
    flat = ir.reshape(positions, [positions.size]).cast(I64)

    def at(i: Shape) -> Expr:
        place = ir.index((1 - is_first) * (i[0] * tokens + i[1]))
        return flat[place] + is_first * i[1]

    return ir.tabulate([batch, tokens], at)


def _biased(bias: Value, origins: Value | None, total: Dim, scores: Value) -> Value:
    """A key's column in `bias` is its position."""
    ir.require(bias.shape[-1] >= total, "attention_bias has fewer keys than ", total)
    bias = ir.narrow(bias, -1, 0, total).cast(scores.dtype)
    bias = ir.broadcast_to(bias, (*scores.shape[:3], total), "attention_bias")
    if origins is None:
        return scores + bias
    return scores + ir.tabulate(
        scores.shape, lambda i: bias[(*i[:3], ir.minimum(origins[i[0]] + i[3], total - 1))]
    )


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
    query_lengths: Value | None = None,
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
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    allowed: Callable[[Shape, Expr], Expr] | None = None,
    **attributes: object,
) -> list[Value]:
    """`allowed` is no attribute. It masks each score further, given the position of its query."""
    refuse_unknown(attributes)
    epsilons = q_norm_epsilon or qk_norm_epsilon, k_norm_epsilon or qk_norm_epsilon
    norms = list(zip((q_norm_weight, k_norm_weight), epsilons))
    q, k, v = in_heads((q, k, v), num_heads, kv_num_heads, norms)
    batch, _heads, tokens, _size = q.shape
    # A layer that reads another's cache has no keys of its own.
    adds = bool(ir.assume(ir.same(k.shape[2], tokens)) or ir.static_size(k.shape[2] > 0))
    for new in (k, v):
        ir.require_shape(new, [batch, kv_num_heads, tokens * adds, new.shape[3]], "a key or value")
    (total,) = ir.dims(total_length)
    lengths = ir.reshape(last_positions, [batch]).cast(I64) + 1
    counts: Value | Dim = tokens
    if query_lengths is not None:
        error = "query_seqlens is outside the count of new tokens"
        counts = checked_lengths(ir.reshape(query_lengths, [batch]), tokens, error)
    pasts = [past for past in (past_key, past_value) if past is not None]
    if len(pasts) == 1:
        raise ir.invalid("past_key and past_value must be given together")
    for past in pasts:
        ir.require_shape(
            past, [batch, kv_num_heads, *pasts[0].shape[2:3], past.shape[-1]], "the past"
        )
    sizes = lengths, counts if adds else 0, tokens * adds, total, pasts[0].shape[2] if pasts else 0
    cache = _Sliding(*sizes, local_window_size) if sliding_window_cache else _Growing(*sizes)
    offsets = cache.starts if adds else ir.maximum(cache.starts - tokens, 0)

    if do_rotary:
        if positions is not None:
            is_first = ir.same(total, tokens) if query_lengths is None else 0
            positions = _given_positions(positions, batch, tokens, is_first)
        else:
            firsts = offsets if cache.origins is None else offsets + cache.origins
            positions = ir.unsqueeze(ir.maximum(firsts, 0), [1]) + ir.arange(tokens)
            if query_lengths is not None:  # The padding may lie beyond the tables.
                positions = ir.minimum(positions, ir.unsqueeze(lengths - 1, [1]))
        cos, sin = angles_at(positions, cos, sin)
        q = nn.rope(q, cos, sin, rotary_interleaved)
        k = nn.rope(k, cos, sin, rotary_interleaved) if adds else k

    def through_cache(past: Value | None, new: Value, factor: Value | None) -> tuple[Value, Value]:
        storage = storage_of(past, factor, kv_cache_bit_width)
        held = storage.encoded(new)
        if past is not None:
            ir.require_same(past.shape[3], held.shape[3], "the sizes of a head and of the past's")
        present, rows = cache.extended(past, held)
        return present, storage.decoded(rows, new.shape[3])

    present_key, keys = through_cache(past_key, k, k_scale)
    present_value, values = through_cache(past_value, v, v_scale)
    mods = [nn.softcap(softcap)]
    if attention_bias is not None:
        mods.append(lambda scores: _biased(attention_bias, cache.origins, total, scores))
    ends = lengths if cache.origins is None else lengths - cache.origins
    mods.append(nn.keep(lambda i: ends[i[0]] > i[3]))
    mods.append(nn.window(offsets, local_window_size - 1, 0 if causal else -1))
    if allowed is not None:
        mods.append(nn.keep(lambda i: allowed(i, offsets[i[0]] + i[2])))
    if head_sink is None and smooth_softmax == 1:
        head_sink = ir.full([num_heads], 0, q.dtype)
    y, (*_earlier, scores), weights = nn.attention(
        q, keys, values, mods, scale=scale or None, may_be_empty=True, sinks=head_sink
    )
    shown = weights if qk_output == 2 else ir.where(scores > -math.inf, scores, 0)
    return [nn.join_heads(y), present_key, present_value, shown.cast(q.dtype)]


@operator("SparseAttention", domain=DOMAIN)
def sparse_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value,
    past_value: Value,
    row_starts: Value,
    columns: Value,
    total_length: Value,
    lengths: Value,
    *tables: Value | None,
    sparse_block_size: int,
    **attributes: Any,
) -> list[Value]:
    """The heads take the layouts in turn. Each lists the blocks of keys for a block of queries."""
    if (row_starts.rank, columns.rank) != (2, 2) or sparse_block_size < 1:
        raise ir.invalid("the layouts must have 2 axes, and sparse_block_size be positive")
    layouts = ir.require_same(row_starts.shape[0], columns.shape[0], "the counts of layouts")
    blocks, (total,) = row_starts.shape[1] - 1, ir.dims(total_length)
    ir.require((layouts > 0) * (blocks * sparse_block_size >= total), "no layout covers ", total)

    def is_listed(i: Shape) -> Expr:
        first, end = (row_starts[i[0], i[1] + n].cast(I64) for n in range(2))

        def matches(r: Shape) -> Expr:
            column = ir.when(first + r[0] < end, columns[i[0], first + r[0]].cast(I64), -1)
            return ir.equal(column, i[2])

        return ir.fold("max", [blocks], matches)

    table = ir.tabulate([layouts, blocks, blocks], is_listed)

    def allowed(i: Shape, position: Expr) -> Expr:
        row = ir.in_range(ir.clip(position / sparse_block_size, 0, blocks - 1), blocks)
        return table[i[1] % layouts, row, i[3] // sparse_block_size]

    pasts, sizes = (past_key, past_value), (lengths - 1, total_length)
    return group_query_attention(q, k, v, *pasts, *sizes, *tables, allowed=allowed, **attributes)
