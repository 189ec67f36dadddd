"""How types, constants and scalar operations are spelled in CUDA C."""

import math
from collections.abc import Sequence

import numpy as np

from devices.kernel.dtypes import BOOL, F32, DType, is_float, name_of
from devices.kernel.expr import LIBM

_TYPES = {"bool": "bool", "float32": "float", "float64": "double"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*"}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_FLOAT_FUNCTIONS = {name: name for name in (*LIBM, "sqrt", "floor", "ceil", "pow")}
_FLOAT_FUNCTIONS |= {"abs": "fabs", "round": "rint", "rem": "fmod"}
# These are in scalars.cuh.
_EXTREMES = {"min": "least", "max": "greatest"}
_INTEGER_FUNCTIONS = {
    "div": "quotient",
    "rem": "remainder_of",
    "pow": "power",
    "shl": "shift_left",
    "shr": "shift_right",
}


def c_type(dtype: DType) -> str:
    return _TYPES.get(name_of(dtype)) or f"{dtype.kind}{8 * dtype.itemsize}"


def literal(value: float, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    if not is_float(dtype):
        small = abs(value) < 1 << 31
        return f"{c_type(dtype)}({value if small else f'{int(value) % (1 << 64)}ull'})"
    if math.isfinite(value):
        return f"({float(value)!r}{'f' if dtype == F32 else ''})"
    bits = np.array(value, dtype).view(f"u{dtype.itemsize}").item()
    return f"bit_cast<{c_type(dtype)}>(u{8 * dtype.itemsize}({bits:#x}ull))"


def operation(op: str, dtype: DType, args: Sequence[str]) -> str:
    """`op` on named operands of `dtype`."""
    if op in _COMPARISONS:
        return f" {_COMPARISONS[op]} ".join(args)
    if op in _EXTREMES:
        return f"{_EXTREMES[op]}<{c_type(dtype)}>({', '.join(args)})"
    if is_float(dtype):
        return _float_operation(op, dtype, args)
    return f"{c_type(dtype)}({_integer_operation(op, dtype, args)})"


def _float_operation(op: str, dtype: DType, args: Sequence[str]) -> str:
    if op == "neg":
        return f"-{args[0]}"
    if op in _FLOAT_FUNCTIONS:
        return f"{_FLOAT_FUNCTIONS[op]}{'f' if dtype == F32 else ''}({', '.join(args)})"
    return f" {(_ARITHMETIC | {'div': '/'})[op]} ".join(args)


def _integer_operation(op: str, dtype: DType, args: Sequence[str]) -> str:
    # Only unsigned arithmetic is certain to wrap.
    unsigned = [f"{'u64' if dtype.itemsize == 8 else 'u32'}({arg})" for arg in args]
    if op in _ARITHMETIC:
        return f" {_ARITHMETIC[op]} ".join(unsigned)
    if op in _BITWISE:
        return f" {_BITWISE[op]} ".join(args)
    if op == "not":
        return f"{'!' if dtype == BOOL else '~'}{args[0]}"
    if op == "neg":
        return f"0 - {unsigned[0]}"
    if op == "abs" and dtype.kind == "i":
        return f"{args[0]} < 0 ? 0 - {unsigned[0]} : {unsigned[0]}"
    if op in ("abs", "floor", "ceil", "round"):
        return args[0]
    return f"{_INTEGER_FUNCTIONS[op]}<{c_type(dtype)}>({', '.join(args)})"
