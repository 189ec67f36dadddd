"""Rotary position embeddings (RoPE)."""

from engine import ir
from engine.ir import Dim, Expr, Shape, Value


def rope(x: Value, cos: Value, sin: Value, interleaved: int = 0) -> Value:
    """Turns the first pairs of `[batch, heads, tokens, size]` by angles `[batch, tokens, pairs]`.

    A pair is two neighbours if `interleaved`, and else one element from each half.
    """
    batch, _, tokens, size = x.shape
    pairs = cos.shape[-1]
    ir.require(2 * pairs <= size, "cannot rotate ", pairs, " pairs of a head of ", size)
    cos = ir.broadcast_to(ir.widened(cos), (batch, tokens, pairs), "the cosines")
    sin = ir.broadcast_to(ir.widened(sin), (batch, tokens, pairs), "the sines")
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
