"""Codes packed into words, and the block formats of GGUF files."""

import math
from collections.abc import Sequence

import numpy as np

from devices.kernel.dtypes import U8, U32, U64, Array
from engine import ir
from engine.frontends.common.gguf_blocks import BLOCK_TYPES
from engine.frontends.onnx.protos import dtype_of
from engine.frontends.onnx.registry import operator
from engine.host_functions import host_function
from engine.ir import Dim, Expr, Shape, Value

_PREFIX = "gguf:"


@operator("DequantizePacked")
def dequantize_packed(
    x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Value:
    names = {_PREFIX + name.lower(): name for name in BLOCK_TYPES}
    if format not in names:
        raise ir.unsupported(f"the format {format!r} is not one of {', '.join(names)}")
    kind = BLOCK_TYPES[names[format]]
    if (x.dtype, x.rank) != (U8, 1) or not shape or min(shape) < 0 or shape[-1] % kind.elements:
        raise ir.invalid(f"it needs a vector of bytes, and rows of whole blocks of {kind.elements}")
    rows, blocks = math.prod(shape[:-1]), shape[-1] // kind.elements
    ir.require_same(x.shape[0], rows * blocks * kind.nbytes, "the counts of bytes given and needed")
    if 0 in shape:
        return ir.full(shape, 0, dtype_of(output_dtype))
    if x.known:
        arrays = _gguf_parts(x.array(), names[format], rows)
        parts: Sequence[Value] = [ir.constant(array, name=x.name) for array in arrays]
    else:
        sample = kind.parts(np.zeros((1, kind.nbytes), U8))
        types = [ir.TensorType(part.dtype, (rows, blocks * part.size)) for part in sample]
        parts = ir.call_host("gguf_parts", [x], types, name=names[format], rows=rows)
    whole = ir.reshape(ir.decoded(kind.format, parts, shape[-1]), shape)
    return whole.cast(dtype_of(output_dtype))


@host_function("gguf_parts")
def _gguf_parts(x: Array, name: str, rows: int) -> tuple[Array, ...]:
    return tuple(BLOCK_TYPES[name].parts(x.reshape(rows, -1)))


def _grouping(bits: int = 0, radix: int = 0, group_size: int = 0) -> tuple[int, int, int]:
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
def pack(x: Value, *, axis: int = -1, output_type: int = 2, **grouping: int) -> Value:
    radix, digits, width = _grouping(**grouping)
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
def unpack(x: Value, count: Value, *, axis: int = -1, **grouping: int) -> Value:
    radix, digits, width = _grouping(**grouping)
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
