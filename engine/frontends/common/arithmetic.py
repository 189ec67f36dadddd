"""Powers and remainders of single elements."""

from collections.abc import Callable
from functools import reduce
from operator import mul

from devices.kernel.dtypes import BOOL, I64, U64, is_float, is_signed
from engine import ir
from engine.ir import Expr

#: Constant whole exponents up to this size become multiplications of floats.
_SMALL_EXPONENT = 4


def in_pairs(function: Callable[[Expr, Expr], Expr], items: tuple[Expr, ...]) -> Expr:
    """A balanced tree, so that many inputs make no deep expression."""
    if len(items) <= 3:
        return reduce(function, items)
    half = len(items) // 2
    return function(in_pairs(function, items[:half]), in_pairs(function, items[half:]))


def is_small(exponent: float) -> bool:
    return exponent in range(1, _SMALL_EXPONENT + 1)


def constant_power(x: Expr, exponent: float) -> Expr:
    if exponent == 0.5:
        return ir.sqrt(x)
    if not is_small(abs(exponent)):
        return ir.power(x, exponent)
    return in_pairs(mul, (1 / x if exponent < 0 else x,) * int(abs(exponent)))


def integer_power(x: Expr, y: Expr) -> Expr:
    """Squares and multiplies from the exponent's top bit down; it wraps as multiplication does."""
    width, bits = 8 * y.dtype.itemsize, y.cast(U64)

    def step(trip: ir.Dim, value: Expr) -> Expr:
        bit = (bits >> ir.index(width - 1 - trip).cast(U64)) & 1
        return value * value * ir.where(bit.cast(BOOL), x, 1)

    result = ir.iterate(width, ir.const(1, x.dtype), step)
    if not is_signed(y.dtype):
        return result
    # A negative exponent leaves a fraction, which truncates to zero, unless the base is 1 or -1.
    return ir.where((y < 0) & ir.not_equal(abs(x.cast(I64)), 1), 0, result)


def floored_remainder(x: Expr, y: Expr) -> Expr:
    """With the sign of `y`, as Python's `%`."""
    rest = ir.remainder(x, y)
    moved = ir.where(ir.not_equal(rest < 0, y < 0), rest + y, rest)
    zero = ir.const(0, x.dtype)
    signed_zero = ir.where(y < 0, -zero, zero) if is_float(x.dtype) else zero
    return ir.where(ir.equal(rest, 0), signed_zero, moved)
