"""Codes packed into words, and the block formats of GGUF files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from devices.kernel.dtypes import F16, F32, I8, I32, U8, U16, U32, U64
from engine import ir
from engine.frontends.onnx.protos import dtype_of
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Shape, Value

#: What the codes of IQ4_NL and IQ4_XS stand for.
_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class _Block:
    """The fields of one block, by their offsets in bytes."""

    data: Value
    start: Dim

    def byte(self, at: Dim) -> Expr:
        return self.data[self.start + at].cast(I32)

    def signed(self, at: Dim) -> Expr:
        return self.data[self.start + at].bitcast(I8).cast(I32)

    def half(self, at: Dim) -> Expr:
        return (self.byte(at) | self.byte(at + 1) << 8).cast(U16).bitcast(F16).cast(F32)

    def bits(self, at: Dim, first: Dim, count: int) -> Expr:
        return self.byte(at) >> ir.lift(first, I32) & (1 << count) - 1

    def code(self, at: int, n: Dim, width: int, run: int) -> Expr:
        """Code `n`, where each `run` bytes hold their first codes in their lowest bits."""
        in_byte = 8 // width
        return self.bits(
            at + n // (run * in_byte) * run + n % run, n // run % in_byte * width, width
        )


def _times(scale: Expr, code: Expr) -> Expr:
    return scale * code.cast(F32)


def _five_bits(b: _Block, at: int, n: Dim) -> Expr:
    return b.code(at + 4, n, 4, 16) | b.code(at, n, 1, 1) << 4


def _q2_k(b: _Block, n: Dim) -> Expr:
    scale, least = _times(b.half(80), b.bits(n // 16, 0, 4)), b.bits(n // 16, 4, 4)
    return _times(scale, b.code(16, n, 2, 32)) - _times(b.half(82), least)


def _q3_k(b: _Block, n: Dim) -> Expr:
    scale = b.code(96, n // 16, 4, 8) | b.code(104, n // 16, 2, 4) << 4
    code = b.code(32, n, 2, 32) | b.code(0, n, 1, 32) << 2
    return _times(_times(b.half(108), scale - 32), code - 4)


def _with_six_bit_scales(b: _Block, n: Dim, code: Expr) -> Expr:
    """Q4_K and Q5_K. The last four scales borrow the top bits of the first four's bytes."""
    column = n // 32 % 4

    def field(row: int) -> Expr:
        own = 4 + 4 * row + column
        borrowed = b.bits(12 + column, 4 * row, 4) | b.bits(own, 6, 2) << 4
        return ir.when(n < 128, b.bits(own, 0, 6), borrowed)

    return _times(_times(b.half(0), field(0)), code) - _times(b.half(2), field(1))


def _q5_k(b: _Block, n: Dim) -> Expr:
    return _with_six_bit_scales(b, n, b.code(48, n, 4, 32) | b.code(16, n, 1, 32) << 4)


def _q6_k(b: _Block, n: Dim) -> Expr:
    code = b.code(0, n, 4, 64) | b.code(128, n, 2, 32) << 4
    return _times(_times(b.half(208), b.signed(192 + n // 16)), code - 32)


def _q8_k(b: _Block, n: Dim) -> Expr:
    scale = b.byte(0) | b.byte(1) << 8 | b.byte(2) << 16 | b.byte(3) << 24
    return _times(scale.bitcast(F32), b.signed(4 + n))


def _level(code: Expr) -> Expr:
    return ir.constant(_LEVELS, F32)[code]


def _iq4_xs(b: _Block, n: Dim) -> Expr:
    scale = b.code(4, n // 32, 4, 1) | b.code(2, n // 32, 2, 1) << 4
    return _times(b.half(0), scale - 32) * _level(b.code(8, n, 4, 16))


def _mxfp4(b: _Block, n: Dim) -> Expr:
    """The scale is 2**(byte - 127). Half of it is a float32 for every byte."""
    exponent = b.byte(0)
    subnormal = ir.const(1 << 21, I32) << ir.minimum(exponent, 1)
    halved = ir.where(exponent < 2, subnormal, (exponent - 1) << 23).bitcast(F32)
    value = b.code(1, n, 4, 16).cast(U8).bitcast(np.dtype(ml_dtypes.float4_e2m1fn))
    return halved * (value.cast(F32) * 2)


#: The elements and the bytes in a block, and the decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[_Block, Dim], Expr]]] = {
    "gguf:q4_0": (32, 18, lambda b, n: _times(b.half(0), b.code(2, n, 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b, n: _times(b.half(0), b.code(4, n, 4, 16)) + b.half(2)),
    "gguf:q5_0": (32, 22, lambda b, n: _times(b.half(0), _five_bits(b, 2, n) - 16)),
    "gguf:q5_1": (32, 24, lambda b, n: _times(b.half(0), _five_bits(b, 4, n)) + b.half(2)),
    "gguf:q8_0": (32, 34, lambda b, n: _times(b.half(0), b.signed(2 + n))),
    "gguf:q8_1": (32, 36, lambda b, n: _times(b.half(0), b.signed(4 + n))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b, n: _with_six_bit_scales(b, n, b.code(16, n, 4, 32))),
    "gguf:q5_k": (256, 176, _q5_k),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, _q8_k),
    "gguf:iq4_nl": (32, 18, lambda b, n: b.half(0) * _level(b.code(2, n, 4, 16))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq2_0": (256, 66, lambda b, n: _times(b.half(64), b.code(0, n, 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
}


@operator("DequantizePacked")
def dequantize_packed(
    x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Value:
    if format not in _FORMATS:
        raise ir.unsupported(f"the format {format!r} is not one of {', '.join(_FORMATS)}")
    elements, size, decode = _FORMATS[format]
    if (x.dtype, x.rank) != (U8, 1) or not shape or min(shape) < 0 or shape[-1] % elements:
        raise ir.invalid(f"it needs a vector of bytes, and rows of whole blocks of {elements}")
    blocks = ir.product(shape) // elements
    ir.require_same(x.shape[0], blocks * size, "the counts of bytes given and needed")

    def at(i: Shape) -> Expr:
        return decode(_Block(x, i[0] * size), i[1]).cast(dtype_of(output_dtype))

    return ir.reshape(ir.tabulate([blocks, elements], at), shape)


def _grouping(bits: int, radix: int, group_size: int) -> tuple[int, int, int]:
    """The radix, the digits in a group, and the bits that a group takes."""
    if bits and not radix and not group_size:
        radix, group_size = 1 << min(max(bits, 0), 9), 1
    elif bits:
        raise ir.invalid("it takes either bits, or radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 1 << 63):
        raise ir.invalid("a code must fit in 8 bits, and a group of codes in 63")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _recut(x: Value, axis: int, width: int, new_width: int, count: Dim) -> Value:
    """Reads numbers of `width` bits as one stream, low bits first, and cuts it up anew."""

    def at(i: Shape) -> Expr:
        start = i[axis] * new_width

        def part(r: Shape) -> Expr:
            source = start // width + r[0]
            number = ir.padded(x, ir.replaced(i, axis, source), 0).cast(U64)
            offset = ir.index(source * width - start)
            distance = abs(offset).cast(U64)
            return ir.where(offset < 0, number >> distance, number << distance)

        return ir.fold("add", [ir.ceil_div(new_width - 1, width) + 1], part) & (1 << new_width) - 1

    return ir.tabulate(ir.replaced(x.shape, axis, count), at)


@operator("Pack")
def pack(
    x: Value,
    *,
    axis: int = -1,
    bits: int = 0,
    radix: int = 0,
    group_size: int = 0,
    output_type: int = 2,
) -> Value:
    radix, digits, width = _grouping(bits, radix, group_size)
    axis, dtype = ir.axis_of(axis, x.rank), dtype_of(output_type)
    if dtype not in (U8, U32):
        raise ir.invalid(f"words must be uint8 or uint32, not {dtype}")
    powers = ir.constant([radix**digit for digit in range(digits)], U64)

    def group(i: Shape) -> Expr:
        def term(r: Shape) -> Expr:
            code = ir.padded(x, ir.replaced(i, axis, i[axis] * digits + r[0]), 0)
            return code.cast(U64) * powers[r]

        return ir.fold("add", [digits], term)

    count, word = ir.ceil_div(x.shape[axis], digits), 8 * dtype.itemsize
    groups = ir.tabulate(ir.replaced(x.shape, axis, count), group)
    return _recut(groups, axis, width, word, ir.ceil_div(count * width, word)).cast(dtype)


@operator("Unpack")
def unpack(
    x: Value, count: Value, *, axis: int = -1, bits: int = 0, radix: int = 0, group_size: int = 0
) -> Value:
    radix, digits, width = _grouping(bits, radix, group_size)
    axis, word = ir.axis_of(axis, x.rank), 8 * x.dtype.itemsize
    (codes,) = ir.dims(count)
    wanted = ir.ceil_div(codes, digits)
    ir.require_same(x.shape[axis], ir.ceil_div(wanted * width, word), "the words given and needed")
    groups = _recut(x, axis, word, width, wanted)
    powers = ir.constant([radix**digit for digit in range(digits)], U64)

    def at(i: Shape) -> Expr:
        group = groups[ir.replaced(i, axis, i[axis] // digits)]
        if digits > 1:
            group = ir.remainder(group / powers[i[axis] % digits], radix)
        return group.cast(U8)

    return ir.tabulate(ir.replaced(x.shape, axis, codes), at)
