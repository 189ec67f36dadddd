"""Attention and RoPE."""

import math
from collections.abc import Callable
from functools import partial

from devices.kernel.dtypes import BOOL, F64, is_float
from engine import ir, nn
from engine.frontends.onnx.protos import dtype_of
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Value


def _with_mask(scores: Value, mask: Value, may_be_short: bool) -> Value:
    keys = scores.shape[3]
    if mask.dtype != BOOL:
        mask = mask.cast(scores.dtype)
    if may_be_short and mask.rank and not ir.assume(ir.same(mask.shape[-1], keys)):
        ir.require(mask.shape[-1] <= keys, "the mask is longer than the ", keys, " keys")
        after = [0] * (mask.rank - 1) + [keys - mask.shape[-1]]
        mask = ir.pad(mask, [0] * mask.rank, after, False if mask.dtype == BOOL else -math.inf)
    mask = ir.broadcast_to(mask, scores.shape, "the mask")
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
        q = nn.split_heads(q, q_num_heads)
        k, v = nn.split_heads(k, kv_num_heads), nn.split_heads(v, kv_num_heads)
    offsets: Value | Dim = 0
    if past_key is not None and past_value is not None:
        k, v = ir.concat([past_key, k], 2), ir.concat([past_value, v], 2)
        offsets = past_key.shape[2]
    mods = [nn.softcap(softcap)]
    if mask is not None:
        mods.append(lambda scores: _with_mask(scores, mask, may_be_short=opset >= 24))
    if lengths is not None:
        ir.require_shape(lengths, [q.shape[0]], "nonpad_kv_seqlen")
        offsets = lengths - q.shape[2]
        mods.append(nn.keep(lambda i: lengths[i[0]] > i[3]))
    mods.append(nn.window(offsets, left_window_size, 0 if is_causal else right_window_size))
    if softmax_precision and dtype_of(softmax_precision) == F64:
        mods.append(lambda scores: scores.cast(F64))
    may_be_empty = mask is not None or lengths is not None or left_window_size >= 0
    y, scores, weights = nn.attention(q, k, v, mods, scale=scale, may_be_empty=may_be_empty)
    shown = (scores[0], scores[1], scores[-1], weights)[qk_matmul_output_mode]
    return [nn.join_heads(y) if packed else y, k, v, shown.cast(q.dtype)]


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
    def modified(graph: Callable[[Value], list[Value]] | None, name: str, x: Value) -> Value:
        (result,) = graph(x) if graph else [x]
        ir.require_shape(result, x.shape, f"the result of {name}")
        return result

    def of_scores(x: Value) -> Value:
        x = x.cast(dtype_of(softmax_precision)) if softmax_precision else x
        return modified(score_mod, "score_mod", x)

    if not is_float(q.dtype):
        raise ir.invalid(f"the query must be of a float type, not {q.dtype}")
    of_weights = partial(modified, prob_mod, "prob_mod")
    return nn.attention(q, k, v, [of_scores], scale=scale, prob_mod=of_weights).output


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
    heads = x if x.rank == 4 else nn.split_heads(x, num_heads)
    if positions is not None:
        cos, sin = ir.rows_at(cos, positions), ir.rows_at(sin, positions)
    rotated = rotary_embedding_dim or heads.shape[3]
    ir.require_same(2 * cos.shape[-1], rotated, "twice the width of the cache and the rotated size")
    y = nn.rope(heads, cos, sin, interleaved)
    return y if x.rank == 4 else nn.join_heads(y)
