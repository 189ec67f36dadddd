"""Normalisations."""

from collections.abc import Sequence

from devices.kernel.dtypes import F32, F64
from engine import ir, nn
from engine.frontends.common.arithmetic import constant_power
from engine.frontends.onnx.ops.standard.math.matmul import require_broadcasts_to
from engine.frontends.onnx.protos import dtype_of
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value


def _per_channel(parameter: Value, sizes: Sequence[Dim], rank: int) -> Value:
    """Shapes a parameter with these sizes to broadcast from axis 1 on."""
    ir.require_shape(parameter, sizes, "a parameter of the channels")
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
        factor = factor * (1 / ir.sqrt(spread + epsilon))
        return [ir.reshape(nn.affine(data, factor, shift - centre * factor).cast(x.dtype), x.shape)]
    centre, centred, spread = nn.moments(data, [0, *range(1 + len(sizes), data.rank)])
    y = nn.affine(centred, factor * (1 / ir.sqrt(spread + epsilon)), shift).cast(x.dtype)
    current = [ir.reshape(statistic, sizes) for statistic in (centre, spread)]
    running = [
        (old.cast(new.dtype) * momentum + new * (1 - momentum)).cast(old.dtype)
        for old, new in zip((mean, variance), current)
    ]
    return [ir.reshape(y, x.shape), *running, *(new.cast(x.dtype) for new in current)]


@operator("InstanceNormalization", since=6)
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    factor, shift = (_per_channel(parameter, [x.shape[1]], x.rank) for parameter in (scale, bias))
    return nn.affine(nn.standardised(x, range(2, x.rank), epsilon)[0], factor, shift).cast(x.dtype)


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
    y, _, _ = nn.standardised(grouped, range(2, grouped.rank), epsilon)
    # Before opset 21 the parameters are for each group, not for each channel.
    layout = grouped.shape[1 : 3 if opset >= 21 else 2]
    factor, shift = (
        _per_channel(ir.reshape(parameter, layout), layout, grouped.rank)
        for parameter in (scale, bias)
    )
    return ir.reshape(nn.affine(y, factor, shift).cast(x.dtype), x.shape)


def _stashed(x: Value, stash_type: int) -> Value:
    """`x` with at least the precision that the node asks for."""
    return x.cast(F64 if F64 in (x.dtype, dtype_of(stash_type)) else F32)


def normalised(
    x: Value, scale: Value, bias: Value | None, axis: int, epsilon: float, centred: bool
) -> tuple[Value, Value, Value]:
    """As `nn.standardised` over the axes from `axis` on, and then scaled and shifted."""
    for parameter in (scale, bias):
        if parameter is not None:
            require_broadcasts_to(parameter, x.shape)
    axes = range(ir.axis_of(axis, x.rank), x.rank)
    y, mean, inverse = nn.standardised(x, axes, epsilon, centred)
    return nn.affine(y, scale, bias), mean, inverse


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
    y, *statistics = normalised(_stashed(x, stash_type), scale, bias, axis, epsilon, centred=True)
    return [y.cast(x.dtype), *(each.cast(dtype_of(stash_type)) for each in statistics)]


@operator("RMSNormalization")
@operator("SimplifiedLayerNormalization")  # ONNX Runtime's name, which has the second output
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    y, _, inverse = normalised(_stashed(x, stash_type), scale, None, axis, epsilon, centred=False)
    return [y.cast(scale.dtype), inverse]


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    _, centred, variance = nn.moments(x, axes or range(x.rank))
    return (centred / (ir.sqrt(variance) + epsilon)).cast(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise ir.invalid(f"p must be 1 or 2, not {p}")
    return nn.lp_normalised(x, axis, p)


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
