"""Normalisations. Statistics are taken in float32 or better, and the variance in a second pass."""

from collections.abc import Sequence

from engine import ir
from engine.ir import Value


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, `x` less the mean, and the variance."""
    mean = ir.mean(x := ir.widened(x), axes, keepdims=True)
    centred = x - mean
    return mean, centred, ir.mean(centred * centred, axes, keepdims=True)


def affine(x: Value, weight: Value | None, bias: Value | None = None) -> Value:
    """`x * weight + bias`, in the dtype of `x`."""
    x = x if weight is None else x * weight.cast(x.dtype)
    return x if bias is None else x + bias.cast(x.dtype)


def standardised(
    x: Value, axes: Sequence[int], epsilon: float, centred: bool = True
) -> tuple[Value, Value, Value]:
    """`(x - mean) * inverse`, the mean, and the inverse of the deviation. None is narrowed again.

    Unless it is `centred` the mean is taken to be zero, which gives RMSNorm.
    """
    if centred:
        mean, x, variance = moments(x, axes)
    else:
        x = ir.widened(x)
        variance = ir.mean(x * x, axes, keepdims=True)
        mean = ir.full(variance.shape, 0, x.dtype)
    inverse = 1 / ir.sqrt(variance + epsilon)
    return x * inverse, mean, inverse


def layer_norm(x: Value, weight: Value | None, bias: Value | None, epsilon: float) -> Value:
    """Along the last axis."""
    return affine(standardised(x, [-1], epsilon)[0], weight, bias).cast(x.dtype)


def rms_norm(x: Value, weight: Value | None, epsilon: float) -> Value:
    """Along the last axis."""
    return affine(standardised(x, [-1], epsilon, centred=False)[0], weight).cast(x.dtype)


def lp_normalised(x: Value, axis: int, p: int) -> Value:
    """`x` over its L1 or L2 norm. Where that is zero, so is the result."""
    wide = ir.widened(x)
    total = ir.reduce("add", abs(wide) if p == 1 else wide * wide, [axis], keepdims=True)
    norm = total if p == 1 else ir.sqrt(total)
    return ir.elementwise(lambda v, n: ir.where(ir.equal(n, 0), 0, v / n).cast(x.dtype), wide, norm)
