"""The ways in which a random graph grows: single operators, and the patterns that get fused."""

import numpy as np
from onnx import helper

from tests.engine.random_graphs.graph import fixed, require

#: Each step, with how often it is taken.
STEPS = []
ANY, NUMBERS = "fiub", "fiu"
MATRICES, IMAGES, ARRAYS = range(2, 5), range(3, 5), range(1, 6)


def step(weight):
    return lambda function: STEPS.append((function, weight))


def axis_of(g, x):
    return g.between(-x.rank, x.rank - 1)


def axes_of(g, x):
    chosen = g.rng.permutation(x.rank)[: g.between(1, x.rank)]
    return [int(axis) - x.rank * g.chance(0.3) for axis in chosen]


def filled(x):
    require(all(array.size for array in x.feeds))
    return x


def partner(g, x, dtype=None, **numbers):
    """A tensor that broadcasts with `x`: an earlier one if any does, or else a new one."""
    dtype = dtype or x.dtype
    fits = [
        y
        for y in g.pool
        if y.dtype == dtype
        and all(b in (a, *fixed(1)) for a, b in zip(x.shape[::-1], y.shape[::-1]))
    ]
    if fits and not numbers and g.chance(0.6):
        return g.choice(*fits)

    def stretched(sizes):
        if g.chance(0.7):
            return g.size() if set(sizes) == {1} and g.chance(0.3) else sizes
        return g.choice(*fixed(1, 1, 1), (sizes[0], 1), (1, sizes[1]))

    shape = [g.size()] * g.chance(0.1) + x.shape
    return g.fresh(
        list(map(stretched, shape[g.between(0, 1) * g.between(0, x.rank) :])), dtype, **numbers
    )


@step(6)
def smooth(g):
    op = g.choice(
        "Exp", "Log", "Sqrt", "Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Reciprocal", "Atan"
    )
    g.node(op, g.pick(), rounds=True)


@step(3)
def activation(g):
    x = g.pick()
    if g.chance():
        g.node(g.choice("Relu", "LeakyRelu", "HardSigmoid"), x)
    else:
        op = g.choice("Elu", "Selu", "Softplus", "Softsign", "HardSwish", "Gelu", "Mish")
        g.node(op, x, rounds=True, finite=True)


@step(4)
def exact_unary(g):
    if g.chance():
        g.node(g.choice("Floor", "Ceil", "Round", "IsNaN", "IsInf"), g.pick())
    else:
        g.node(g.choice("Neg", "Abs", "Sign", "Identity"), g.pick("fi"))


@step(16)
def arithmetic(g):
    x = g.pick(NUMBERS)
    operands = g.choice(lambda y: (x, y), lambda y: (y, x))(partner(g, x))
    op = g.choice("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Div")
    if op == "Div" and x.dtype.kind != "f":
        g.node(g.choice("Div", "Mod"), x, partner(g, x, least=1))
    else:
        g.node(op, *operands, rounds=op == "Div")


@step(2)
def power_or_clip(g):
    x = g.pick()
    if g.chance():
        g.node("Pow", x, g.constant(g.choice(2, 2, 3, -1, 0, 1, 1.5), x.dtype), rounds=True)
    else:
        g.node("Clip", x, g.fresh([], x.dtype, least=0), g.fresh([], x.dtype, least=0))


@step(4)
def select(g):
    x = g.pick(NUMBERS)
    op = g.choice("Less", "LessOrEqual", "Equal", "Greater", "GreaterOrEqual")
    mask = g.node(op, x, partner(g, x))
    if g.chance(0.3):
        mask = g.node(g.choice("And", "Or", "Xor"), g.node("Not", mask), partner(g, mask))
    if g.chance(0.8):
        g.node("Where", mask, x, partner(g, x))


@step(3)
def cast(g):
    x, dtype = g.pick(ANY), np.dtype(g.choice("f4", "f4", "f4", "f8", "f2", "i8", "i4", "?"))
    code = helper.np_dtype_to_tensor_dtype
    g.node("Cast", x, to=code(dtype), finite=dtype.kind == "i")
    if dtype == np.float16:
        g.node("Cast", g.pool.pop(), to=code(np.dtype("f4")))


@step(9)
def reduce(g):
    x = g.pick(NUMBERS, ARRAYS)
    require(x.dtype.itemsize >= 4)
    ops = ["Sum", "Max", "Min"] + ["Mean", "Mean", "L1", "L2", "SumSquare"] * (x.dtype.kind == "f")
    op, keep = g.choice(*ops), g.chance()
    axes = g.choice(None, g.ints([-1]), g.ints(axes_of(g, x)), g.ints(axes_of(g, x)))
    y = g.node(f"Reduce{op}", x, axes, keepdims=keep, rounds=op in ("Mean", "L2"))
    if keep and g.chance():
        g.node(g.choice("Sub", "Mul", "Add"), x, y)


@step(2)
def order(g):
    x = filled(g.pick(NUMBERS, ARRAYS))
    axis = axis_of(g, x)
    if g.chance():
        flags = {"keepdims": g.chance(), "select_last_index": g.chance()}
        g.node(g.choice("ArgMax", "ArgMin"), x, axis=axis, finite=True, **flags)
    else:
        k = g.ints([g.between(1, min(x.shape[axis]))])
        g.node("TopK", x, k, axis=axis, largest=g.chance(), outputs=2, finite=True, peer=True)


@step(2)
def running_sum(g):
    x = g.pick("fi", ARRAYS)
    flags = {"exclusive": g.chance(0.3), "reverse": g.chance(0.3)}
    g.node("CumSum", x, g.ints(axis_of(g, x)), peer=True, **flags)


@step(3)
def softmax(g):
    x = g.pick("f", ARRAYS)
    op = g.choice("Softmax", "Softmax", "LogSoftmax")
    g.node(op, x, axis=g.choice(-1, axis_of(g, x)), rounds=True, finite=op != "Softmax")


@step(3)
def normalise(g):
    x = filled(g.pick("f", ARRAYS))
    axis = g.choice(-1, -1, axis_of(g, x))
    if x.rank > 2 and g.chance(0.3):
        parameters = [g.fresh(x.shape[1:2], x.dtype, least=1) for _ in range(4)]
        op, count = g.choice(("BatchNormalization", 4), ("InstanceNormalization", 2))
        g.node(op, x, *parameters[:count], rounds=True, finite=True)
    else:
        scale, bias = (g.fresh(x.shape[axis:], x.dtype) for _ in range(2))
        g.node("LayerNormalization", x, scale, bias, axis=axis, rounds=True)


@step(7)
def transpose(g):
    x = g.pick(ANY, range(2, 6))
    g.node("Transpose", x, perm=g.rng.permutation(x.rank).tolist())


@step(7)
def reshape(g):
    x = g.pick(ANY, ARRAYS)
    axis = g.between(0, x.rank - 1)
    tail = g.choice([-1], [-1, 1], [g.between(2, 4), -1], [-1, g.between(2, 4)])
    if g.chance(0.2):
        g.node("Flatten", x, axis=g.between(0, x.rank), peer=True)
    elif g.chance():
        g.node("Reshape", x, g.ints([0] * axis + tail), peer=True)
    else:
        first, last = g.node("Shape", x, end=axis), g.node("Shape", x, start=axis + 1)
        parts = [g.constant(tail), last] if g.chance() else [first, g.constant(tail)]
        shape = g.node("Concat", *parts, axis=0)
        del g.pool[-3:]
        g.node("Reshape", x, shape, peer=True)


@step(3)
def change_rank(g):
    x = g.pick(ANY)
    ones = [axis for axis, sizes in enumerate(x.shape) if set(sizes) == {1}]
    if ones and g.chance():
        g.node("Squeeze", x, g.ints([g.choice(*ones)]))
    else:
        g.node("Unsqueeze", x, g.ints([g.between(-x.rank - 1, x.rank)]))


@step(3)
def repeat(g):
    x = g.pick(ANY)
    if x.rank and g.chance(0.4):
        g.node("Tile", x, g.ints([g.choice(1, 1, 1, 2, 3, 0) for _ in x.shape]))
    else:
        shape = g.node("Shape", partner(g, x))
        g.pool.pop()
        g.node("Expand", x, shape, peer=True)


@step(6)
def cut(g):
    x = g.pick(ANY, ARRAYS)
    if g.chance(0.25):
        axis, count = axis_of(g, x), g.between(2, 3)
        g.node("Split", x, axis=axis, num_outputs=count, outputs=count, peer=True)
        return
    axes = axes_of(g, x)[:2]
    steps = [g.choice(1, 1, 1, 2, 3, -1, -2) for _ in axes]
    starts = [g.choice(0, 1, 2, -3, -100) if s > 0 else g.choice(-1, -2, 3, 100) for s in steps]
    ends = [g.choice(2**62, 2**62, -1, 3, 6) if s > 0 else g.choice(-(2**62), 0, -4) for s in steps]
    g.node("Slice", x, *map(g.ints, (starts, ends, axes, steps)), peer=True)


@step(4)
def join(g):
    x = g.pick(ANY, ARRAYS)
    axis = g.between(0, x.rank - 1)
    others = [*x.shape[:axis], *x.shape[axis + 1 :]]
    fits = [
        y
        for y in g.pool
        if (y.dtype, y.rank) == (x.dtype, x.rank) and y.shape[:axis] + y.shape[axis + 1 :] == others
    ]
    fits.append(g.fresh([*others[:axis], g.size(), *others[axis:]], x.dtype))
    g.node("Concat", x, *(g.choice(*fits) for _ in range(g.between(1, 3))), axis=axis)


@step(3)
def pad(g):
    x = g.pick(NUMBERS, ARRAYS)
    mode = g.choice("constant", "constant", "edge", "reflect", "wrap")
    crops = mode == "constant" and all(min(sizes) > 1 for sizes in x.shape) and g.chance(0.3)
    pads = g.ints([g.choice(0, 0, 0, 1, 2, -crops) for _ in range(2 * x.rank)])
    g.node("Pad", x, pads, g.fresh([], x.dtype), mode=mode, peer=crops)


def indices(g, shape, sizes):
    require(min(sizes))
    return g.fresh(shape, g.choice("i8", "i4"), least=-min(sizes), most=min(sizes) - 1)


@step(4)
def gather(g):
    x = g.pick(ANY, ARRAYS)
    axis = g.between(0, x.rank - 1)
    if g.chance(0.7):
        shape = [g.size() for _ in range(g.between(0, 2))]
        g.node("Gather", x, indices(g, shape, x.shape[axis]), axis=axis, peer=True)
    else:
        shape = [*x.shape[:axis], g.size(), *x.shape[axis + 1 :]]
        g.node("GatherElements", x, indices(g, shape, x.shape[axis]), axis=axis, peer=True)


@step(2)
def scatter(g):
    x = g.pick("fi", range(1, 4))
    axis, reduction = g.between(0, x.rank - 1), g.choice("add", "max", "none")
    count = fixed(1)[0] if reduction == "none" else g.size()  # no order of writes is promised
    shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    operands = x, indices(g, shape, x.shape[axis]), g.fresh(shape, x.dtype)
    options = {"axis": axis, "reduction": reduction, "finite": reduction == "max"}
    g.node("ScatterElements", *operands, peer=True, **options)


@step(1)
def by_contents(g):
    x = g.pick(ANY, ARRAYS)
    if g.chance():
        g.node("NonZero", x)
    else:
        axis = axis_of(g, x)
        g.node("Compress", x, g.fresh([x.shape[axis]], "?"), axis=axis)


@step(1)
def triangle(g):
    g.node("Trilu", g.pick("f", MATRICES), g.ints(g.between(-2, 2)), upper=g.chance(), peer=True)


def matmul(g, a, b):
    """With an inner size of 1, NumPy's BLAS takes zero times infinity to be zero."""
    return g.node("MatMul", a, b, peer=1 in a.shape[-1])


@step(9)
def product(g):
    x = g.pick("f", range(1, 5))
    batch = [g.choice(sizes, *fixed(1)) for sizes in x.shape[:-2]] * g.chance(0.3)
    for _ in range(g.choice(1, 1, 1, 3)):
        w = g.fresh([*batch, x.shape[-1], *[g.size()] * g.chance(0.95)][-x.rank - 1 :], x.dtype)
        y = matmul(g, x, w)
    if g.chance():
        g.node(g.choice("Relu", "Neg"), g.node("Add", y, partner(g, y)))


@step(2)
def gemm(g):
    x, size, flip_a, flip_b = g.pick("f", [2]), g.size(), g.chance(0.3), g.chance()
    w = g.fresh([x.shape[1 - flip_a], size][:: -1 if flip_b else 1], x.dtype)
    bias = g.choice(None, g.fresh([size], x.dtype))
    factors = {"alpha": g.choice(1.0, 0.5), "beta": g.choice(1.0, 2.0)}
    g.node(
        "Gemm", x, w, bias, transA=flip_a, transB=flip_b, peer=1 in x.shape[1 - flip_a], **factors
    )


@step(3)
def attention(g):
    q = g.pick("f", MATRICES)
    k = q if g.chance() else g.fresh([*q.shape[:-2], g.size(), q.shape[-1]], q.dtype)
    v = k if g.chance() else g.fresh([*k.shape[:-1], g.size()], q.dtype)
    flipped = g.node("Transpose", k, perm=[*range(q.rank - 2), q.rank - 1, q.rank - 2])
    scores = g.node("Mul", matmul(g, q, flipped), g.constant(0.25, q.dtype))
    if g.chance(0.3):
        scores = g.node("Add", scores, partner(g, scores))
    elif g.chance(0.4):
        scores = g.node("Where", partner(g, scores, "?"), scores, g.constant(-np.inf, q.dtype))
    weights = g.node("Softmax", scores, rounds=True)
    if g.chance(0.3):
        weights = g.node("Where", g.node("IsNaN", weights), g.constant(0, q.dtype), weights)
    matmul(g, weights, v)


def window(g, x):
    """Attributes of a window that fits into `x` in every feed."""
    spatial = filled(x).shape[2:]
    dilations = [g.choice(1, 1, 1, 2) for _ in spatial]
    kernel = [g.between(1, min(3, (min(s) - 1) // d + 1)) for s, d in zip(spatial, dilations)]
    return {
        "kernel_shape": kernel,
        "dilations": dilations,
        "strides": [g.choice(1, 1, 2, 3) for _ in spatial],
        "pads": [g.between(0, taps - 1) for taps in kernel * 2],
    }


def image(g):
    if g.chance(0.6):
        return g.pick("f", IMAGES)
    spatial = [(g.between(3, 12), g.between(3, 12)) for _ in range(g.between(1, 2))]
    return g.fresh([g.size(), *fixed(g.choice(1, 3, 8, 12, 16)), *spatial], "f4", constant=False)


@step(7)
def convolve(g):
    x = image(g)
    geometry, (channels, other) = window(g, x), x.shape[1]
    require(channels == other)
    group = g.choice(1, 1, channels, 2 - channels % 2)
    each, inner = g.choice(1, 2, 5, 16, 20), channels // group
    op, sizes = g.choice(
        *[("Conv", (group * each, inner))] * 3, ("ConvTranspose", (channels, each))
    )
    w = g.fresh(fixed(*sizes, *geometry["kernel_shape"]), x.dtype, constant=g.chance(0.8), least=-2)
    bias = g.choice(None, g.fresh(fixed(group * each), x.dtype))
    y = g.node(op, x, w, bias, group=group, finite=True, peer=True, **geometry)
    if g.chance():
        g.node("Relu", y)


@step(3)
def pool(g):
    x = filled(image(g))
    options = {"finite": True, "peer": True}
    if g.chance(0.2):
        g.node(g.choice("GlobalAveragePool", "GlobalMaxPool"), x, rounds=True, **options)
        return
    options |= window(g, x) | {"ceil_mode": g.chance(0.3)}
    if g.chance():
        g.node("MaxPool", x, **options)
    else:
        g.node("AveragePool", x, count_include_pad=g.chance(), rounds=True, **options)


@step(1)
def resize(g):
    x = filled(g.pick("f", [4]))
    scales = g.constant([1, 1, g.choice(0.5, 2, 3), g.choice(1, 2, 1.5)], np.float32)
    require(min(x.shape[2]) > 1)
    mapping = g.choice("half_pixel", "asymmetric", "pytorch_half_pixel")
    options = {"mode": g.choice("nearest", "linear"), "coordinate_transformation_mode": mapping}
    g.node("Resize", x, None, scales, rounds=True, finite=True, peer=True, **options)
