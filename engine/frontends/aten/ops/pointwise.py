"""Elementwise operators. Operands are promoted as in PyTorch, and halves to float32."""

import math
import operator
from collections.abc import Callable
from typing import Any

from devices.kernel.dtypes import BOOL, F32, F64, I64, NATIVE, DType, is_float
from engine import ir, nn
from engine.frontends.aten.registry import F, aten
from engine.frontends.common.arithmetic import constant_power, floored_remainder, integer_power
from engine.ir import Expr, TensorType, Value


def working_dtype(dtype: DType) -> DType:
    return dtype if dtype in NATIVE else F32


def scalar(x: Any, dtype: DType) -> Expr:
    """An element, a size, a number or a tensor with no axes, as an expression of `dtype`."""
    return ir.lift(x[()] if isinstance(x, Value) else x, dtype).cast(dtype)


def pointwise(names: str, dtype: DType | None = None) -> Callable[[F], F]:
    """Registers a formula. It gets expressions of one dtype: this one, or else the result's."""

    def register(formula: F) -> F:
        @aten(names)
        def lowered(out: TensorType, *args: Any, **kwargs: Any) -> Value:
            working = dtype or working_dtype(out.dtype)

            def at(*items: Any) -> Expr:
                given = (x if isinstance(x, str | None) else scalar(x, working) for x in items)
                result: Expr = formula(*given)
                return result.cast(out.dtype)

            return ir.elementwise(at, *args, *kwargs.values())

        return formula

    return register


def _comparison(name: str, compare: Callable[[Expr, Expr], Expr]) -> None:
    @aten(name)
    def lowered(out: TensorType, a: Any, b: Any) -> Value:
        working = I64 if out.dtype == BOOL else working_dtype(out.dtype)
        return ir.elementwise(
            lambda *xs: compare(*(scalar(x, out.dtype).cast(working) for x in xs)), a, b
        )


def _on_floats(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: function(x) if is_float(x.dtype) else x


def _is(x: Expr, number: float) -> bool:
    return bool(x.op == "const" and x.attr == number)


def trunc(x: Expr) -> Expr:
    return ir.where(x < 0, ir.ceil(x), ir.floor(x))


def signbit(x: Expr) -> Expr:
    if not is_float(x.dtype):
        return x.cast(I64) < 0
    return x.cast(F64).bitcast(I64) < 0


def copysign(x: Expr, sign: Expr) -> Expr:
    return ir.where(signbit(sign), -abs(x), abs(x))


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "sqrt": ir.sqrt, "exp": ir.exp, "expm1": ir.expm1, "log": ir.log, "log1p": ir.log1p,
    "sin": ir.sin, "cos": ir.cos, "tan": ir.tan, "asin": ir.asin, "acos": ir.acos, "atan": ir.atan,
    "sinh": ir.sinh, "cosh": ir.cosh, "tanh": ir.tanh, "erf": ir.erf, "sigmoid": ir.sigmoid,
    "asinh": ir.asinh, "acosh": ir.acosh, "atanh": ir.atanh, "neg": operator.neg,
    "abs": abs, "bitwise_not": operator.invert, "bitwise_and": operator.and_,
    "bitwise_or": operator.or_, "bitwise_xor": operator.xor, "fmod": ir.remainder,
    "maximum": ir.maximum, "minimum": ir.minimum, "clamp_min": ir.maximum, "clamp_max": ir.minimum,
    "floor": _on_floats(ir.floor), "ceil": _on_floats(ir.ceil), "trunc": _on_floats(trunc),
    "round.default": _on_floats(ir.round_even), "copysign": copysign, "hardtanh": ir.clip,
    "silu": nn.silu, "gelu": nn.gelu, "remainder": floored_remainder,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ir.sqrt(x),
    "exp2": lambda x: ir.power(ir.const(2, x.dtype), x),
    "log2": lambda x: (ir.log(x.cast(F64)) / math.log(2)),
    "log10": lambda x: (ir.log(x.cast(F64)) / math.log(10)),
    "_neg_view": operator.neg,
    "clamp": ir.clip,
    "bitwise_left_shift __lshift__": operator.lshift,
    "bitwise_right_shift __rshift__": operator.rshift,
    "angle": lambda x: ir.where(ir.is_nan(x), x, (x < 0).cast(x.dtype) * math.pi),
    "relu": lambda x: ir.maximum(x, 0),
    "leaky_relu": lambda x, slope: ir.where(x > 0, x, x * slope),
    "elu": lambda x, alpha, scale, inner: ir.where(x > 0, x, alpha * ir.expm1(x * inner)) * scale,
    "hardsigmoid": lambda x: ir.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * ir.clip(x + 3, 0, 6) / 6,
    "fmax": lambda a, b: ir.where(ir.is_nan(a), b, ir.where(ir.is_nan(b), a, ir.maximum(a, b))),
    "fmin": lambda a, b: ir.where(ir.is_nan(a), b, ir.where(ir.is_nan(b), a, ir.minimum(a, b))),
}  # fmt: skip
_LOGIC: dict[str, Callable[..., Expr]] = {
    "logical_not": operator.invert, "logical_and": operator.and_, "logical_or": operator.or_,
    "logical_xor": operator.xor,
}  # fmt: skip
_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "eq": ir.equal, "ne": ir.not_equal, "lt": operator.lt, "le": operator.le, "gt": operator.gt,
    "ge": operator.ge,
}  # fmt: skip

for _name, _formula in _FORMULAS.items():
    pointwise(_name)(_formula)
for _name, _formula in _LOGIC.items():
    pointwise(_name, BOOL)(_formula)
for _name, _compare in _COMPARISONS.items():
    _comparison(_name, _compare)


@pointwise("mul")
def mul(a: Expr, b: Expr) -> Expr:
    return a if _is(b, 1) else a & b if a.dtype == BOOL else a * b


@pointwise("add")
def add(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return a | mul(b, alpha) if a.dtype == BOOL else a + mul(b, alpha)


@pointwise("sub")
def sub(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return a - mul(b, alpha)


@pointwise("div")
def div(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return trunc(a / b) if rounding_mode and is_float(a.dtype) else ir.divide(a, b)


@pointwise("floor_divide")
def floor_divide(a: Expr, b: Expr) -> Expr:
    """As Python's `//`, which is not `floor(a / b)` where that quotient rounds to a whole."""
    rest = ir.remainder(a, b)
    borrow = (ir.not_equal(rest, 0) & ir.not_equal(rest < 0, b < 0)).cast(a.dtype)
    if not is_float(a.dtype):
        return a / b - borrow
    whole = ir.round_even((a - rest) / b - borrow)
    return ir.where(
        ir.equal(b, 0), a / b, ir.where(ir.equal(whole, 0), copysign(whole, a / b), whole)
    )


@pointwise("pow")
def power(x: Expr, y: Expr) -> Expr:
    if not is_float(x.dtype):
        return x | ~y if x.dtype == BOOL else x * x if _is(y, 2) else integer_power(x, y)
    if _is(y, -0.5):
        return 1 / ir.sqrt(x)
    return constant_power(x, y.attr) if y.op == "const" else ir.power(x, y)


@pointwise("sign sgn")
def sign(x: Expr) -> Expr:
    return x if x.dtype == BOOL else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


@pointwise("round.decimals")
def round_to_decimals(x: Expr, decimals: Expr) -> Expr:
    scale: float = 10.0 ** abs(decimals.attr)
    if decimals.attr < 0:
        return ir.round_even(x / scale) * scale
    return ir.round_even(x * scale) / scale


@pointwise("atan2")
def atan2(y: Expr, x: Expr) -> Expr:
    across, along = abs(y), abs(x)
    slope = ir.where(ir.equal(across, along), (across > 0).cast(y.dtype), across / along)
    return copysign(ir.where(signbit(x), math.pi - ir.atan(slope), ir.atan(slope)), y)


@pointwise("hypot")
def hypot(a: Expr, b: Expr) -> Expr:
    large, small = ir.maximum(abs(a), abs(b)), ir.minimum(abs(a), abs(b))
    ratio = ir.where(ir.equal(large, 0), 0, small / large)
    is_infinite = ir.equal(abs(a), math.inf) | ir.equal(abs(b), math.inf)
    return ir.where(is_infinite, math.inf, large * ir.sqrt(1 + ratio * ratio))


@aten("where")
def where(out: TensorType, condition: Value, a: Any, b: Any) -> Value:
    def at(test: Expr, *sides: Any) -> Expr:
        return ir.where(test.cast(BOOL), *(scalar(side, out.dtype) for side in sides))

    return ir.elementwise(at, condition, a, b)


@aten("masked_fill")
def masked_fill(out: TensorType, x: Value, mask: Value, value: Any) -> Value:
    return where(out, mask, value, x)


@aten("isnan")
def is_nan(out: TensorType, x: Value) -> Value:
    return ir.is_nan(ir.widened(x))


@aten("isinf")
def is_inf(out: TensorType, x: Value) -> Value:
    return ir.equal(abs(x.cast(F64 if x.dtype == F64 else F32)), math.inf)


@aten("signbit")
def sign_bit(out: TensorType, x: Value) -> Value:
    return ir.elementwise(signbit, x)
