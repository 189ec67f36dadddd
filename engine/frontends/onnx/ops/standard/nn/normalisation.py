"""Normalisations. Statistics are taken in float32 or better, and the variance in a second pass."""

from collections.abc import Sequence

from devices.kernel.dtypes import F32, F64
from engine import ir
from engine.frontends.onnx.ops.standard.math.arithmetic import constant_power
from engine.frontends.onnx.ops.standard.math.matmul import require_broadcasts_to
from engine.frontends.onnx.protos import dtype_of
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, `x` less the mean, and the variance."""
    mean = ir.mean(x, axes, keepdims=True)
    centred = x - mean
    return mean, centred, ir.mean(centred * centred, axes, keepdims=True)


def _inverse_root(variance: Value, epsilon: float) -> Value:
    return ir.elementwise(lambda v: 1 / ir.sqrt(v + epsilon), variance)


def _scaled(x: Value, scale: Value, bias: Value | None, like: Value) -> Value:
    """`x * scale + bias` in the dtype of `x`, rounded to that of `like`."""

    def affine(v: Expr, factor: Expr, shift: Expr | None) -> Expr:
        v = v * factor.cast(v.dtype)
        return (v if shift is None else v + shift.cast(v.dtype)).cast(like.dtype)

    return ir.elementwise(affine, x, scale, bias)


def _per_channel(parameter: Value, sizes: Sequence[Dim], rank: int) -> Value:
    """Shapes a parameter with these sizes to broadcast from axis 1 on."""
    if parameter.rank != len(sizes):
        raise ir.invalid(f"expected a parameter of rank {len(sizes)}, got {parameter.type}")
    for size, wanted in zip(parameter.shape, sizes):
        ir.require_same(size, wanted, "the sizes of a parameter and the channels")
    return ir.unsqueeze(parameter, range(len(sizes), rank - 1))


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
    opset: int,
) -> list[Value]:
    data = ir.widened(ir.unsqueeze(x, [1]) if x.rank == 1 else x)
    sizes = data.shape[1:2] if spatial else data.shape[1:]
    factor, shift, centre, spread = (
        _per_channel(parameter, sizes, data.rank).cast(data.dtype)
        for parameter in (scale, bias, mean, variance)
    )
    if not (training_mode if opset >= 14 else outputs > 1):
        factor = factor * _inverse_root(spread, epsilon)
        return [ir.reshape(_scaled(data, factor, shift - centre * factor, x), x.shape)]
    centre, centred, spread = _moments(data, [0, *range(1 + len(sizes), data.rank)])
    y = _scaled(centred, factor * _inverse_root(spread, epsilon), shift, x)
    current = [ir.reshape(statistic, sizes) for statistic in (centre, spread)]
    running = [
        (old.cast(new.dtype) * momentum + new * (1 - momentum)).cast(old.dtype)
        for old, new in zip((mean, variance), current)
    ]
    return [ir.reshape(y, x.shape), *running, *(new.cast(x.dtype) for new in current)]


@operator("InstanceNormalization", since=6)
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    _, centred, variance = _moments(ir.widened(x), range(2, x.rank))
    factor, shift = (_per_channel(parameter, [x.shape[1]], x.rank) for parameter in (scale, bias))
    return _scaled(centred * _inverse_root(variance, epsilon), factor, shift, x)


@operator("GroupNormalization", since=18)
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Value:
    images, channels, *sizes = x.shape
    if num_groups < 1:
        raise ir.invalid(f"num_groups must be positive, not {num_groups}")
    ir.require(
        ir.same(channels % num_groups, 0), channels, f" channels make no {num_groups} groups"
    )
    grouped = ir.reshape(
        _stashed(x, stash_type), [images, num_groups, channels // num_groups, *sizes]
    )
    _, centred, variance = _moments(grouped, range(2, grouped.rank))
    # Before opset 21 the parameters are for each group, not for each channel.
    layout = grouped.shape[1 : 3 if opset >= 21 else 2]
    factor, shift = (
        _per_channel(ir.reshape(parameter, layout), layout, grouped.rank)
        for parameter in (scale, bias)
    )
    return ir.reshape(
        _scaled(centred * _inverse_root(variance, epsilon), factor, shift, x), x.shape
    )


def _stashed(x: Value, stash_type: int) -> Value:
    """`x` with at least the precision that the node asks for."""
    return x.cast(F64 if F64 in (x.dtype, dtype_of(stash_type)) else F32)


def _trailing_axes(x: Value, axis: int, *parameters: Value | None) -> range:
    for parameter in parameters:
        if parameter is not None:
            require_broadcasts_to(parameter, x.shape)
    return range(ir.axis_of(axis, x.rank), x.rank)


@operator("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes = _trailing_axes(x, axis, scale, bias)
    mean, centred, variance = _moments(_stashed(x, stash_type), axes)
    inverse, stash = _inverse_root(variance, epsilon), dtype_of(stash_type)
    return [_scaled(centred * inverse, scale, bias, x), mean.cast(stash), inverse.cast(stash)]


@operator("RMSNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    axes, wide = _trailing_axes(x, axis, scale), _stashed(x, stash_type)
    inverse = _inverse_root(ir.mean(wide * wide, axes, keepdims=True), epsilon)
    return _scaled(wide * inverse, scale, None, scale)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    _, centred, variance = _moments(ir.widened(x), axes or range(x.rank))
    return (centred / (ir.sqrt(variance) + epsilon)).cast(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise ir.invalid(f"p must be 1 or 2, not {p}")
    wide = ir.widened(x)
    total = ir.reduce("add", abs(wide) if p == 1 else wide * wide, [axis], keepdims=True)
    norm = total if p == 1 else ir.sqrt(total)
    return ir.elementwise(lambda v, n: ir.where(ir.equal(n, 0), 0, v / n).cast(x.dtype), wide, norm)


@operator("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if size < 1 or x.rank < 2:
        raise ir.invalid("it needs a positive size, and an input with channels")
    wide = ir.widened(x)

    def at(i: Shape) -> Expr:
        def square(r: Shape) -> Expr:
            neighbour = ir.padded(wide, ir.replaced(i, 1, i[1] + r[0] - (size - 1) // 2), 0)
            return neighbour * neighbour

        energy = bias + alpha / size * ir.fold("add", [size], square)
        if beta == 0.75:  # nearly every model's; two roots cost far less than a power
            return wide[i] / ir.sqrt(energy * ir.sqrt(energy))
        return wide[i] / constant_power(energy, beta)

    return ir.tabulate(x.shape, at).cast(x.dtype)
