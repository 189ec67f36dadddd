"""The typed graph, and the functions that operators are written with."""

from devices.kernel.expr import Expr, const, index, lift
from devices.kernel.symbolic import Dim, Shape, ceil_div, choose, larger, product, same, smaller
from engine.graph.types import ObjectType, OptionalType, SequenceType, TensorType
from engine.graph.value import Value
from engine.host_functions import host_function
from engine.ir.functions import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    ceil,
    clip,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    not_equal,
    power,
    remainder,
    round_even,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    where,
)
from engine.ir.host import call_host
from engine.ir.linear import conv, matmul
from engine.ir.maps import (
    broadcast_index,
    broadcast_shapes,
    elementwise,
    fault,
    fold,
    from_dims,
    in_range,
    iterate,
    pick,
    tabulate,
    when,
    wrap,
)
from engine.ir.movement import (
    arange,
    concat,
    expand,
    full,
    move_axis,
    narrow,
    pad,
    padded,
    replaced,
    reshape,
    split,
    squeeze,
    stack,
    take,
    transpose,
    unsqueeze,
)
from engine.ir.reductions import argsort, cumulative, mean, reduce, scatter, softmax, widened
from engine.ir.sizes import (
    assume,
    axes_of,
    axis_of,
    constant,
    dims,
    holds,
    invalid,
    require,
    require_same,
    size,
    static,
    static_ints,
    static_size,
    unsupported,
)

__all__ = [
    "Dim", "Expr", "ObjectType", "OptionalType", "SequenceType", "Shape", "TensorType", "Value",
    "acos", "acosh", "arange", "argsort", "asin", "asinh", "assume", "atan", "atanh", "axes_of",
    "axis_of", "broadcast_index", "broadcast_shapes", "call_host", "ceil", "ceil_div", "choose",
    "clip", "concat", "const", "constant", "conv", "cos", "cosh", "cumulative", "dims", "divide",
    "elementwise", "equal", "erf", "exp", "expand", "expm1", "fault", "floor", "fold", "from_dims",
    "full", "holds", "host_function", "in_range", "index", "invalid", "is_nan", "iterate", "larger",
    "lift", "log", "log1p", "matmul", "maximum", "mean", "minimum", "move_axis", "narrow",
    "not_equal", "pad", "padded", "pick", "power", "product", "reduce", "remainder", "replaced",
    "require", "require_same", "reshape", "round_even", "same", "scatter", "sigmoid", "sin", "sinh",
    "size", "smaller", "softmax", "split", "sqrt", "squeeze", "stack", "static", "static_ints",
    "static_size", "tabulate", "take", "tan", "tanh", "transpose", "unsqueeze", "unsupported",
    "when", "where", "widened", "wrap",
]  # fmt: skip
