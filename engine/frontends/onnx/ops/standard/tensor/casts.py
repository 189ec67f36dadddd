"""Conversions between element types."""

import math

import ml_dtypes
import numpy as np

from devices.kernel.dtypes import (
    BOOL,
    F32,
    F64,
    STRING,
    U8,
    U32,
    U64,
    Array,
    DType,
    is_float,
    limits,
)
from devices.kernel.narrow import E8M0
from engine import ir
from engine.frontends.onnx.protos import dtype_of
from engine.frontends.onnx.registry import operator
from engine.ir import Expr, Value


@operator("Cast", since=6)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert(x, dtype_of(to), bool(saturate), round_mode)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert(x, like.dtype, bool(saturate), round_mode)


def _convert(x: Value, dtype: DType, saturate: bool, round_mode: str) -> Value:
    if dtype == x.dtype:
        return x
    if dtype == STRING:
        return ir.call_host("format_numbers", [x], [ir.TensorType(STRING, x.shape)])[0]
    if x.dtype == STRING:
        read_as = F64 if is_float(dtype) or dtype == BOOL else U64
        (x,) = ir.call_host("parse_numbers", [x], [ir.TensorType(read_as, x.shape)], dtype=read_as)
    return ir.elementwise(lambda v: converted(v, dtype, saturate, round_mode), x)


def converted(x: Expr, dtype: DType, saturate: bool, round_mode: str = "up") -> Expr:
    """A cast, with ONNX's rules for the 8-bit floats."""
    if dtype == E8M0:
        return _power_of_two(x.cast(F32), saturate, round_mode)
    if saturate and dtype.name.startswith("float8"):
        x = ir.clip(x if x.dtype == F64 else x.cast(F32), *limits(dtype))
    return x.cast(dtype)


def _power_of_two(x: Expr, saturate: bool, round_mode: str) -> Expr:
    """float8e8m0 is a float32's exponent field, in which 0 is 2**-127 and 255 is NaN."""
    carries = {"up": 0x7FFFFF, "nearest": 0x400000, "down": 0}
    if round_mode not in carries:
        raise ir.invalid(f"round_mode must be up, down or nearest, not {round_mode!r}")
    size, (least, greatest) = abs(x), limits(E8M0)
    code = (size.bitcast(U32) + carries[round_mode]) >> 23
    # The least value is subnormal in float32, so the field alone misplaces the first step.
    first_step = {"up": size > least, "nearest": size >= 1.5 * least, "down": size >= 2 * least}
    code = ir.where(size < 2 * least, first_step[round_mode].cast(U32), code)
    if saturate:
        code = ir.where(ir.is_nan(x), 255, ir.minimum(code, 254))
    else:
        code = ir.where((size >= least) & (size <= greatest), code, 255)
    return code.cast(U8).bitcast(E8M0)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if STRING in (dtype, x.dtype) or width_of(dtype) != width_of(x.dtype):
        raise ir.invalid(f"{x.type} and {dtype} are not numbers of one width")
    if dtype == BOOL:
        return ir.elementwise(lambda v: v.bitcast(U8).cast(BOOL), x)
    return ir.elementwise(lambda v: (v.cast(U8) if v.dtype == BOOL else v).bitcast(dtype), x)


def width_of(dtype: DType) -> int:
    if dtype.itemsize > 1 or dtype == BOOL:
        return 8 * dtype.itemsize
    return int((ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)).bits)


@ir.host_function("format_numbers")
def _format_numbers(x: Array) -> Array:
    def text(number: np.generic) -> str:
        if not is_float(x.dtype):
            return str(int(number))
        if math.isfinite(value := float(number)):
            shortest = number if x.dtype == F64 else np.float32(value)
            return np.format_float_positional(shortest, trim="-")  # type: ignore[arg-type]
        return "NaN" if math.isnan(value) else "INF" if value > 0 else "-INF"

    return np.array([text(number) for number in x.flat], STRING).reshape(x.shape)


@ir.host_function("parse_numbers")
def _parse_numbers(x: Array, *, dtype: DType) -> Array:
    """Integers come back as their low 64 bits, exactly."""

    def integer(text: str) -> int:
        try:
            return int(text) % 2**64
        except ValueError:
            if not math.isfinite(value := float(text)):
                raise ValueError(f"{text!r} is not an integer") from None
            return int(value) % 2**64

    parse = float if dtype == F64 else integer
    return np.array([parse(text) for text in x.flat], dtype).reshape(x.shape)
