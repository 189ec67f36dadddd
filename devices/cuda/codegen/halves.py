"""Recognises 16-bit floats in a kernel, where they are uint16 with their conversions spelled out.

An MMA type is "F16" or "BF16", as in mma.cuh.
"""

from devices.kernel.dtypes import F32, I32, U16
from devices.kernel.expr import Expr, load
from devices.kernel.symbolic import Dim

#: The dtype of each MMA type, by name.
DTYPES = {"F16": "float16", "BF16": "bfloat16"}


def from_bits(bits: Expr, mma: str) -> Expr:
    if mma == "F16":
        return Expr("from_half", F32, (bits,))
    return (bits.cast(I32) << 16).bitcast(F32)


def to_bits(value: Expr, mma: str) -> Expr:
    """The uint16 that a float32 rounds to."""
    if mma == "F16":
        return Expr("to_half", U16, (value,))
    from devices.kernel.narrow import bfloat16_bits  # It brings ml_dtypes, which is slow to load.

    return bfloat16_bits(value)


def stored_bits(value: Expr) -> tuple[str, Expr] | None:
    """The MMA type and the load, if a float32 is read straight from 16 bits."""
    for mma, depth in (("F16", 1), ("BF16", 3)):
        bits = _first_operand(value, depth)
        if bits.op == "load" and bits.dtype == U16 and value == from_bits(bits, mma):
            return mma, bits
    return None


def as_stored(value: Expr) -> tuple[str | None, Expr] | None:
    """The same, where an MMA type of None is float32."""
    return (None, value) if value.op == "load" and value.dtype == F32 else stored_bits(value)


def loaded(slot: int, offset: Dim, mma: str | None) -> Expr:
    """The inverse of `as_stored`."""
    return from_bits(load(slot, U16, offset), mma) if mma else load(slot, F32, offset)


def unrounded(bits: Expr) -> tuple[str, Expr] | None:
    """The MMA type and the float32, if a uint16 is the rounding of one."""
    for mma, depth in (("F16", 1), ("BF16", 3)):
        value = _first_operand(bits, depth)
        if bits.dtype == U16 and value.dtype == F32 and bits == to_bits(value, mma):
            return mma, value
    return None


def _first_operand(expr: Expr, depth: int) -> Expr:
    return _first_operand(expr.args[0], depth - 1) if depth and expr.args else expr
