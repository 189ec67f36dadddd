"""The operators of com.microsoft whose weights are codes in blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

from devices.kernel.dtypes import F32, I32, U8, is_float
from devices.kernel.formats import Codes, Format, Part
from engine import ir
from engine.frontends.onnx.ops.microsoft import DOMAIN, biased
from engine.frontends.onnx.ops.quantisation import dequantised
from engine.frontends.onnx.registry import operator
from engine.ir import Dim, Expr, Value

#: What the codes of bitsandbytes stand for: its own 4-bit float, and quantiles of the normal.
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip


@dataclass(frozen=True)
class Reordered(Format):
    """Codes with zero points, and a last part that gives each position's block."""

    bits: int

    def decode(self, parts: Sequence[Part], at: Dim) -> Expr:
        code, block = Codes(self.bits, 0, None).code(parts, at), parts[3][at]
        return (code.cast(F32) - parts[2][block].cast(F32)) * parts[1][block].cast(F32)


def _fields(packed: Value, bits: int, count: Dim) -> Value:
    """The first `count` fields of each row of bytes, in which the low bits come first."""
    *rows, width = packed.shape
    _require_room(packed, bits, count)
    shifts = ir.constant(range(0, 8, bits), U8)
    fields = (ir.reshape(packed, [*rows, width, 1]) >> shifts) & (2**bits - 1)
    return ir.narrow(ir.reshape(fields, [*rows, width * (8 // bits)]), -1, 0, count)


def _require_room(packed: Value, bits: int, count: Dim) -> None:
    room = packed.shape[-1] * (8 // bits)
    ir.require(room >= count, "a packed row has fewer than ", count, " elements")


@operator("MatMulNBits", domain=DOMAIN)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    if bits not in (2, 4, 8) or weight_prepacked or b.dtype != U8:
        raise ir.unsupported("the weights must be 2, 4 or 8 bits in uint8, and not prepacked")
    if min(K, N, block_size) < 1:
        raise ir.invalid("K, N and block_size must be positive")
    blocks, middle = -(-K // block_size), 2 ** (bits - 1)
    codes = ir.reshape(b, [N, b.size // N])
    _require_room(codes, bits, K)
    parts = [codes, ir.reshape(scales, [N, blocks])]
    if zero_points is not None:
        zeros = ir.reshape(zero_points, [N, zero_points.size // N])
        zeros = zeros if is_float(zeros.dtype) else _fields(zeros, bits, blocks)
        parts.append(ir.reshape(zeros, [N, blocks]))
    format: Format = Codes(bits, block_size, middle if zero_points is None else None)
    if groups is not None:
        ir.require(groups.shape[0] >= K, "g_idx has fewer than ", K, " elements")
        parts += [ir.constant([[middle] * blocks], U8)] * (zero_points is None)
        format, parts = Reordered(bits), [*parts, ir.unsqueeze(groups.cast(I32), [0])]
    weights = ir.transpose(ir.decoded(format, parts, K), [1, 0])
    # Any other level allows less precision than float32, and never demands it.
    total = ir.matmul(a.cast(F32), weights, "int8" if accuracy_level == 4 else "float32")
    return biased(total, bias).cast(a.dtype)


@operator("MatMulBnb4", domain=DOMAIN)
def matmul_bnb4(
    a: Value,
    b: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    if quant_type not in (0, 1) or b.dtype != U8 or min(K, N, block_size) < 1:
        raise ir.invalid("quant_type must be 0 or 1, the weights uint8, and the sizes positive")
    # Blocks run on from row to row, and the first code of a byte is in its high bits.
    codes = ir.elementwise(lambda byte: byte >> 4 | byte << 4, ir.reshape(b, [(N * K + 1) // 2]))
    scales = ir.reshape(scales, [ir.ceil_div(N * K, block_size)])
    table = ir.constant(_NF4 if quant_type else [*_FP4, *(-level for level in _FP4)], F32)
    format = Codes(4, block_size, 0, table=True)
    if K % block_size or K % 2:
        rows = ir.reshape(ir.decoded(format, [codes, scales, table], N * K), [N, K])
    else:
        parts = [ir.reshape(part, [N, part.size // N]) for part in (codes, scales)]
        rows = ir.decoded(format, [*parts, table], K)
    return ir.matmul(a.cast(F32), ir.transpose(rows, [1, 0]) if transB else rows).cast(a.dtype)


@operator("GatherBlockQuantized", domain=DOMAIN)
def gather_block_quantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axis = ir.axis_of(quantize_axis, table.rank)
    if block_size < 1 or bits not in (2, 4, 8):
        raise ir.invalid("block_size must be positive, and bits 2, 4 or 8")
    in_byte = 8 // bits if table.dtype == U8 else 1
    sizes = (*table.shape[:-1], table.shape[-1] * in_byte)
    blocks = ir.replaced(sizes, axis, ir.ceil_div(sizes[axis], block_size))
    scales = ir.reshape(scales, blocks)
    if zeros is not None:
        zeros = ir.reshape(_fields(zeros, bits, blocks[-1]) if in_byte > 1 else zeros, blocks)
    if table.dtype == U8 and axis == table.rank - 1:
        format = Codes(bits, block_size, 2 ** (bits - 1) if zeros is None else None)
        whole = ir.decoded(format, [table, scales, *([] if zeros is None else [zeros])], sizes[-1])
    else:
        if zeros is None and table.dtype == U8:
            zeros = ir.constant(2 ** (bits - 1), U8)
        codes = _fields(table, bits, sizes[-1]) if in_byte > 1 else table
        whole = dequantised(codes, scales, zeros, axis, block_size)
    return ir.take(whole, indices, gather_axis).cast(scales.dtype)
