"""Attention over sequences that lie end to end, and the operators that pack and unpack them."""

from collections.abc import Sequence
from typing import Any

from devices.kernel.dtypes import I32, I64
from engine import ir, nn
from engine.frontends.common.indexing import greatest
from engine.frontends.onnx.ops.contrib.attention.group_query import (
    angles_at,
    in_heads,
    refuse_unknown,
)
from engine.frontends.onnx.ops.contrib.attention.kv_cache import storage_of
from engine.frontends.onnx.ops.contrib.attention.multi_head import multi_head_attention, projections
from engine.frontends.onnx.ops.contrib.attention.ragged import Ragged
from engine.frontends.onnx.ops.contrib.fused import DOMAIN
from engine.frontends.onnx.registry import operator
from engine.ir import Expr, Shape, Value


@operator("RemovePadding", domain=DOMAIN)
def remove_padding(x: Value, counts: Value) -> list[Value]:
    batch, longest, width = x.shape
    ir.require_shape(counts, [batch], "sequence_token_count")
    lengths = ir.elementwise(lambda count: ir.clip(count.cast(I64), 0, longest), counts)
    is_padding = ir.tabulate([batch, longest], lambda i: (lengths[i[0]] <= i[1]).cast(I32))
    order = ir.argsort(ir.reshape(is_padding, [batch * longest]), 0)
    (total,) = ir.dims(ir.reduce("add", lengths, [0]))
    ir.require(total <= batch * longest, "there are more tokens than places")
    tokens = ir.rows_at(ir.reshape(x, [batch * longest, width]), ir.narrow(order, 0, 0, total))
    offsets = ir.pad(ir.cumulative("add", lengths, 0), [1], [0])
    most = ir.reduce("max", lengths, [0], keepdims=True)
    return [tokens, *(v.cast(I32) for v in (ir.reshape(order, [batch, longest]), offsets, most))]


@operator("RestorePadding", domain=DOMAIN)
def restore_padding(x: Value, order: Value) -> Value:
    (count, width), (batch, longest) = x.shape, order.shape
    ir.require(count <= order.size, "there are more tokens than places")
    places = ir.narrow(ir.reshape(order, [order.size]), 0, 0, count)
    rows = ir.scatter(ir.full([order.size, width], 0, x.dtype), places, x)
    return ir.reshape(rows, [batch, longest, width])


@operator("PackedAttention", domain=DOMAIN)
def packed_attention(
    x: Value,
    weights: Value,
    bias: Value,
    *operands: Any,
    qkv_hidden_sizes: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    q, k, v = projections(x, weights, bias, qkv_hidden_sizes)
    return packed_multi_head_attention(q, k, v, None, *operands, **attributes)


@operator("PackedMultiHeadAttention", domain=DOMAIN)
def packed_multi_head_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    bias: Value | None,
    order: Value,
    offsets: Value,
    attention_bias: Value | None = None,
    **attributes: Any,
) -> Value:
    ragged, longest = Ragged(offsets, q.shape[0]), order.shape[1]
    k, v = (None if x is None else ragged.padded(x, longest) for x in (k, v))
    q = ragged.padded(q, longest)
    y, *_ = multi_head_attention(q, k, v, bias, ragged.lengths, attention_bias, **attributes)
    return ragged.packed(y)


class _Pages:
    """A cache `[pages, tokens, heads, size]`, of which `table` lists each sequence's pages."""

    def __init__(self, table: Value, page: ir.Dim, lengths: Value) -> None:
        ir.require(page > 0, "a page of the cache is empty")
        self._table, self._page, self._lengths = table, page, lengths
        self._longest = greatest(lengths)
        ir.require(self._longest <= table.shape[1] * page, "block_table has too few pages")

    def slot(self, sample: Expr | ir.Dim, position: Expr) -> Expr:
        """It is negative in a page that is not mapped."""
        number = position / self._page
        return (self._table[sample, number].cast(I64) - number) * self._page + position

    def written(self, cache: Value, slots: Value, new: Value) -> Value:
        """`new` is `[1, heads, tokens, size]`."""
        _, heads, tokens, size = new.shape
        ir.require_shape(cache, [cache.shape[0], self._page, heads, size], "the cache")
        rows = ir.reshape(cache, [cache.shape[0] * self._page, heads * size])
        updates = ir.reshape(ir.move_axis(new, 2, 1), [tokens, heads * size])
        return ir.reshape(ir.scatter(rows, slots, updates), cache.shape)

    def read(self, cache: Value) -> Value:
        """`[batch, heads, tokens, size]`."""
        pages, _, heads, size = cache.shape
        rows, slots = ir.reshape(cache, [pages * self._page, heads, size]), self.slots()

        def at(i: Shape) -> Expr:
            slot = slots[i[0], i[2]]
            return ir.when(slot >= 0, rows[slot, i[1], i[3]], 0)

        return ir.tabulate([slots.shape[0], heads, self._longest, size], at)

    def slots(self) -> Value:
        def at(i: Shape) -> Expr:
            return ir.when(self._lengths[i[0]] > i[1], self.slot(i[0], ir.index(i[1])), -1)

        return ir.tabulate([self._lengths.size, self._longest], at)


@operator("PagedAttention", domain=DOMAIN)
def paged_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    key_cache: Value,
    value_cache: Value | None,
    offsets: Value,
    past_lengths: Value,
    table: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    slots: Value | None = None,
    head_sink: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    bounds: Value | None = None,  # hints, which change no result
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    is_causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    rotary_offset: int = 0,
    qk_norm_epsilon: float = 1e-6,
    v_head_size: int = 0,
    k_cache_dtype: str = "",
    v_cache_dtype: str = "",
    **attributes: object,
) -> list[Value]:
    """With no cache of values, they are the first `v_head_size` elements of the keys."""
    refuse_unknown(attributes)
    if "float4e2m1" in (k_cache_dtype, v_cache_dtype):
        raise ir.unsupported("a cache of float4e2m1 is not implemented")
    ragged = Ragged(offsets, q.shape[0])
    ir.require_shape(past_lengths, [ragged.batch], "past_seqlens")
    ir.require_shape(table, [ragged.batch, table.shape[-1]], "block_table")
    negative = ir.fault(I64, "past_seqlens is negative")
    starts = ir.elementwise(lambda n: ir.when(n >= 0, n.cast(I64), negative), past_lengths)
    positions = ir.take(starts, ragged.samples, 0) + ragged.places
    v = k if value_cache is None else v
    k, v = (None if x is None else ir.unsqueeze(x, [0]) for x in (k, v))
    norms = [(weight, qk_norm_epsilon) for weight in (q_norm_weight, k_norm_weight)]
    q, k, v = in_heads((ir.unsqueeze(q, [0]), k, v), num_heads, kv_num_heads, norms)
    if do_rotary:
        angles = angles_at(positions, cos, sin)
        halves = (ir.split(x, 3, [rotary_offset, x.shape[3] - rotary_offset]) for x in (q, k))
        q, k = (ir.concat([a, nn.rope(b, *angles, rotary_interleaved)], 3) for a, b in halves)
    pages = _Pages(table, key_cache.shape[1], starts + ragged.lengths)
    if slots is None:
        slots = ir.tabulate(positions.shape, lambda i: pages.slot(ragged.samples[i], positions[i]))

    def through_cache(cache: Value, new: Value, factor: Value | None) -> tuple[Value, Value]:
        storage = storage_of(cache, factor)
        cache = pages.written(cache, slots, storage.encoded(new))
        return cache, storage.decoded(pages.read(cache), new.shape[3])

    key_cache, keys = through_cache(key_cache, k, k_scale)
    if value_cache is None:
        ir.require(keys.shape[3] >= v_head_size, "v_head_size is more than the size of a key")
        caches, values = [key_cache], ir.narrow(keys, 3, 0, v_head_size or keys.shape[3])
    else:
        value_cache, values = through_cache(value_cache, v, v_scale)
        caches = [key_cache, value_cache]
    queries = ir.move_axis(ragged.padded(ir.move_axis(ir.squeeze(q, [0]), 1, 0)), 2, 1)
    mapped = pages.slots()
    mods = [nn.softcap(softcap), nn.keep(lambda i: mapped[i[0], i[3]] >= 0)]
    mods.append(nn.window(starts, local_window_size - 1, 0 if is_causal else -1))
    y = nn.attention(
        queries, keys, values, mods, scale=scale or None, may_be_empty=True, sinks=head_sink
    ).output
    return [ragged.packed(nn.join_heads(y)), *caches]
