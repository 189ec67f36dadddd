"""Elementwise functions. Each works on whole tensors, and on scalar expressions in `tabulate`."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from devices.kernel.dtypes import is_float
from devices.kernel.expr import Expr, Scalar
from engine.graph.value import Value
from engine.ir.maps import elementwise, fault, when

X = TypeVar("X", Value, Expr)


class Unary(Protocol):
    def __call__(self, x: X, /) -> X: ...


class Binary(Protocol):
    def __call__(self, a: X, b: X | Scalar, /) -> X: ...


def _on_elements(function: Callable[..., Expr], *operands: Any) -> Any:
    if any(isinstance(operand, Value) for operand in operands):
        return elementwise(function, *operands)
    return function(*operands)


def _primitive(op: str) -> Any:
    return lambda *operands: _on_elements(lambda *xs: Expr.apply(op, *xs), *operands)


sqrt: Unary = _primitive("sqrt")
floor: Unary = _primitive("floor")
ceil: Unary = _primitive("ceil")
round_even: Unary = _primitive("round")
exp: Unary = _primitive("exp")
log: Unary = _primitive("log")
tanh: Unary = _primitive("tanh")
erf: Unary = _primitive("erf")
expm1: Unary = _primitive("expm1")
log1p: Unary = _primitive("log1p")
sin: Unary = _primitive("sin")
cos: Unary = _primitive("cos")
tan: Unary = _primitive("tan")
sinh: Unary = _primitive("sinh")
cosh: Unary = _primitive("cosh")
asin: Unary = _primitive("asin")
acos: Unary = _primitive("acos")
atan: Unary = _primitive("atan")
asinh: Unary = _primitive("asinh")
acosh: Unary = _primitive("acosh")
atanh: Unary = _primitive("atanh")
minimum: Binary = _primitive("min")
maximum: Binary = _primitive("max")
equal: Binary = _primitive("eq")
not_equal: Binary = _primitive("ne")
#: For floats only.
power: Binary = _primitive("pow")


def where(condition: X, then: X | Scalar, otherwise: X | Scalar) -> X:
    """One side at least must be a tensor or an expression, to give the dtype."""
    result: X = _primitive("where")(condition, then, otherwise)
    return result


def clip(x: X, low: X | Scalar | None, high: X | Scalar | None) -> X:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def is_nan(x: X) -> X:
    return not_equal(x, x)


def sigmoid(x: X) -> X:
    result: X = _on_elements(lambda element: 1 / (1 + exp(-element)), x)
    return result


def _checked(op: str, a: Expr | Scalar, b: Expr | Scalar) -> Expr:
    result = Expr.apply(op, a, b)
    divisor = result.args[1]
    if is_float(result.dtype) or (divisor.op == "const" and divisor.attr):
        return result
    return when(not_equal(divisor, 0), result, fault(result.dtype, "integer division by zero"))


def divide(a: X, b: X | Scalar) -> X:
    """Like `/`, but an integer divisor of zero is an error."""
    result: X = _on_elements(lambda x, y: _checked("div", x, y), a, b)
    return result


def remainder(a: X, b: X | Scalar) -> X:
    """With the sign of `a`, as C's `%` and `fmod`. An integer divisor of zero is an error."""
    result: X = _on_elements(lambda x, y: _checked("rem", x, y), a, b)
    return result
