"""Special functions that kernels have no instruction for. All are worked out in float64."""

import math

from devices.kernel.dtypes import F64
from engine import ir
from engine.frontends.aten.ops.pointwise import copysign, pointwise
from engine.ir import Dim, Expr

_ROOT_PI = math.sqrt(math.pi)
#: From here on, the continued fraction for erfc has converged after so many terms.
_FAR, _TERMS = 2.5, 60
#: Stirling's series is used after the argument is raised by this.
_SHIFT = 12
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)


@pointwise("special_erfcx", F64)
def erfcx(x: Expr) -> Expr:
    fraction = ir.iterate(_TERMS, x, lambda n, rest: x + ir.lift(_TERMS - n, F64) / 2 / rest)
    return ir.when(x > _FAR, 1 / (_ROOT_PI * fraction), ir.exp(x * x) * (1 - ir.erf(x)))


@pointwise("erfc", F64)
def erfc(x: Expr) -> Expr:
    return ir.when(x > _FAR, erfcx(x) * ir.exp(-x * x), 1 - ir.erf(x))


def _inverse(y: Expr, rest: Expr) -> Expr:
    """The positive x with `erf(x) == y`, by Newton's method. `rest` is `1 - y`, more exactly."""

    def step(_: Dim, x: Expr) -> Expr:
        near = (y - ir.erf(x)) * ir.exp(x * x)
        far = (ir.log(scaled := erfcx(x)) - x * x - ir.log(rest)) * scaled
        return x + ir.where(y < 0.5, near, far) * (_ROOT_PI / 2)

    first = ir.sqrt(-ir.log(rest * (1 + y)) * (math.pi / 4))
    return ir.where(ir.equal(rest, 0), math.inf, ir.iterate(5, first, step))


@pointwise("erfinv", F64)
def erfinv(y: Expr) -> Expr:
    return copysign(_inverse(abs(y), 1 - abs(y)), y)


@pointwise("special_ndtri", F64)
def ndtri(p: Expr) -> Expr:
    return copysign(_inverse(abs(2 * p - 1), 2 * ir.minimum(p, 1 - p)) * math.sqrt(2), p - 0.5)


@pointwise("lgamma", F64)
def lgamma(x: Expr) -> Expr:
    """Negative arguments are reflected."""
    a = ir.where(x < 0, 1 - x, x)
    z = a + _SHIFT
    value = (z - 0.5) * ir.log(z) - z + 0.5 * math.log(math.tau)
    for n, number in enumerate(_BERNOULLI, 1):
        value += number / (2 * n * (2 * n - 1)) / ir.power(z, 2 * n - 1)
    value -= ir.fold("add", [_SHIFT], lambda r: ir.log(a + r[0]))
    value = ir.where(ir.equal(a, 1) | ir.equal(a, 2), 0, value)
    mirrored = ir.log(math.pi / abs(ir.sin(math.pi * (x - ir.round_even(x))))) - value
    return ir.where(ir.equal(abs(x), math.inf), math.inf, ir.where(x < 0, mirrored, value))


@pointwise("digamma", F64)
def digamma(x: Expr) -> Expr:
    a = ir.where(x < 0, 1 - x, x)
    z = a + _SHIFT
    value = ir.log(z) - 0.5 / z - ir.fold("add", [_SHIFT], lambda r: 1 / (a + r[0]))
    for n, number in enumerate(_BERNOULLI, 1):
        value -= number / (2 * n) / ir.power(z, 2 * n)
    part = x - ir.round_even(x)
    mirrored = ir.where(ir.equal(part, 0), math.nan, value - math.pi / ir.tan(math.pi * part))
    return ir.where(x < 0, mirrored, ir.where(ir.equal(x, 0), -1 / x, value))
