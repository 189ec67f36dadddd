"""The rotary embeddings and the biases by distance of com.microsoft."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from devices.kernel.dtypes import F64, I64
from engine import ir, nn
from engine.frontends.onnx.ops.contrib.attention.packed_and_paged import restore_padding
from engine.frontends.onnx.ops.contrib.fused import DOMAIN, biased
from engine.frontends.onnx.registry import operator
from engine.ir import Expr, Shape, Value


def _rotated(
    x: Value,
    tables: Sequence[Value],
    select: Callable[[Value, Shape], Value],
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,  # it only allows more tokens than the caches have rows
) -> Value:
    """`select` takes the rows of the cosines or the sines, for heads of a shape."""
    if pairs := rotary_embedding_dim // 2:
        for table in tables:
            ir.require(table.shape[-1] >= pairs, "the caches are narrower than ", pairs)
        tables = [ir.narrow(table, -1, 0, pairs) for table in tables]
    count = num_heads or x.shape[-1] // (2 * tables[0].shape[-1])
    heads = x if x.rank == 4 else nn.split_heads(x, count)
    cos, sin = (select(table, heads.shape) for table in tables)
    y = nn.rope(heads, cos, sin, interleaved)
    return y if x.rank == 4 else nn.join_heads(y)


@operator("RotaryEmbedding", domain=DOMAIN)
def rotary_embedding(
    x: Value, positions: Value, *tables: Value, scale: float = 1.0, **attributes: int
) -> Value:
    """`scale` only matters to whoever fills the caches."""

    def select(table: Value, heads: Shape) -> Value:
        if positions.rank >= 2:
            return ir.rows_at(table, positions)
        return ir.rows_at(table, ir.reshape(positions, [1, 1]).cast(I64) + ir.arange(heads[2]))

    return _rotated(x, tables, select, **attributes)


@operator("MRotaryEmbedding", domain=DOMAIN)
def multimodal_rotary_embedding(
    x: Value,
    positions: Value,
    *tables: Value,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    scale: float = 1.0,
    **attributes: int,
) -> Value:
    """Each pair turns by a token's time, row or column, which lie in runs or take turns."""
    if len(mrope_section) != 3 or min(mrope_section) < 0 or mrope_layout not in (0, 1):
        raise ir.invalid("mrope_section must be 3 counts, and mrope_layout 0 or 1")
    kinds = np.repeat(range(3), mrope_section)
    if mrope_layout:
        turn, kinds = np.divmod(range(len(kinds)), 3)
        kinds *= turn < np.take(mrope_section, kinds)

    def select(table: Value, heads: Shape) -> Value:
        ir.require_shape(positions, [3, heads[0], heads[2]], "position_ids")
        ir.require_shape(table, [None, len(kinds)], "a cache of as many pairs as mrope_section")
        own = ir.move_axis(ir.take(positions, ir.constant(kinds, I64), 0), 0, 2)
        chosen = ir.widened(ir.tabulate(own.shape, lambda i: table[own[i], i[2]]))
        return chosen if scale == 1 else chosen * scale

    return _rotated(x, tables, select, **attributes)


@operator("GemmaRotaryEmbedding", domain=DOMAIN)
def gemma_rotary_embedding(angles: Value, *operands: Value) -> list[Value]:
    """The queries and the keys are each followed by their copy with the halves turned."""
    cos, sin = (ir.unsqueeze(function(angles), [1]) for function in (ir.cos, ir.sin))
    pairs = zip(operands[::2], operands[1::2], strict=True)
    return [(x.cast(cos.dtype) * cos + y.cast(cos.dtype) * sin).cast(x.dtype) for x, y in pairs]


@operator("RelativePositionBias", domain=DOMAIN)
def relative_position_bias(
    table: Value, queries: Value, keys: Value, *, max_distance: int, is_bidirectional: int = 0
) -> Value:
    """That of T5: near keys have a bucket each, and far ones share them by their logarithm."""
    buckets, heads = map(ir.static_size, table.shape)
    table = ir.reshape(table, [heads, buckets])  # It is declared with its sizes swapped.
    side = buckets // 2 if is_bidirectional else buckets
    exact = side // 2
    if not 0 < exact < max_distance:
        raise ir.invalid(f"{buckets} buckets do not suit a max_distance of {max_distance}")

    def bucket(i: Shape) -> Expr:
        ahead = ir.index(i[1] - i[0])
        distance = abs(ahead) if is_bidirectional else ir.maximum(-ahead, 0)
        ratio = ir.maximum(distance, exact).cast(F64) / exact
        # A distance at the very start of a bucket must not round into the one before.
        far = ir.log(ratio) * ((side - exact) / math.log(max_distance / exact)) + 1e-9
        own = ir.where(distance < exact, distance, ir.minimum(far.cast(I64) + exact, side - 1))
        return own + ir.where(ahead > 0, ir.const(side, I64), 0) if is_bidirectional else own

    places = ir.tabulate([*ir.dims(queries), *ir.dims(keys)], bucket)
    return ir.unsqueeze(ir.take(table, places, 1), [0])


@operator("GatedRelativePositionBias", domain=DOMAIN)
def gated_relative_position_bias(
    q: Value,
    q_bias: Value,
    bias: Value,
    weights: Value,
    gate_bias: Value,
    gains: Value,
    order: Value | None = None,
    *,
    num_heads: int,
) -> Value:
    queries = biased(q, q_bias)
    heads = nn.split_heads(queries if order is None else restore_padding(queries, order), num_heads)
    sums = biased(ir.matmul(heads, ir.widened(weights)), gate_bias)
    update, reset = (
        ir.sigmoid(ir.reduce("add", half, [-1], keepdims=True))
        for half in ir.split(sums, -1, [sums.shape[-1] // 2] * 2)
    )
    gate = update * (reset * ir.reshape(ir.widened(gains), [num_heads, 1, 1]) - 1) + 2
    shape = (*heads.shape[:3], heads.shape[2])
    return (gate * ir.broadcast_to(ir.widened(bias), shape, "rel_pos")).cast(q.dtype)
