"""The operators of com.microsoft whose weights are codes in blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from devices.kernel.dtypes import F32, I32, U8, dtype_named, is_float
from devices.kernel.formats import Codes, Format, Part
from engine import ir, nn
from engine.frontends.onnx.ops.contrib.fused import (
    DOMAIN,
    biased,
    skip_simplified_layer_normalization,
)
from engine.frontends.onnx.ops.standard.math.activations import activated
from engine.frontends.onnx.ops.standard.nn.quantisation import dequantised
from engine.frontends.onnx.ops.standard.tensor.casts import converted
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


def fields(packed: Value, bits: int, count: Dim) -> Value:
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
        zeros = zeros if is_float(zeros.dtype) else fields(zeros, bits, blocks)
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


def _normed(
    a: Value, skip: Value | None, scale: Value | None, epsilon: float
) -> tuple[Value, Value]:
    """What a fused projection reads, and the sum before its norm."""
    if scale is None:
        return a, a
    if skip is None:
        return nn.rms_norm(a, scale, epsilon), a
    y, _, _, total = skip_simplified_layer_normalization(a, skip, scale, epsilon=epsilon)
    return y, total


def _projected(a: Value, operands: Sequence[Any], **attributes: Any) -> Value:
    """By codes and scales, and perhaps with a bias."""
    codes, scales, *bias = operands
    return matmul_n_bits(a, codes, scales, None, None, *bias, **attributes)


@operator("MatMulNBitsMlp", domain=DOMAIN)
def matmul_n_bits_mlp(
    a: Value,
    skip: Value | None,
    scale: Value | None,
    *operands: Value | None,
    activation: str,
    epsilon: float = 1e-5,
    **attributes: int,
) -> list[Value]:
    x, total = _normed(a, skip, scale, epsilon)
    gate, up = (_projected(x, operands[n : n + 3], **attributes) for n in (0, 3))
    return [activated(gate, activation) * up, total]


@operator("MatMulNBitsQkv", domain=DOMAIN)
def matmul_n_bits_qkv(
    a: Value,
    skip: Value | None,
    scale: Value,
    *operands: Value | None,
    Nq: int,
    Nkv: int,
    epsilon: float = 1e-6,
    **attributes: int,
) -> list[Value]:
    x, total = _normed(a, skip, scale, epsilon)
    widths = zip((0, 3, 6), (Nq, Nkv, Nkv))
    return [*(_projected(x, operands[n : n + 3], N=N, **attributes) for n, N in widths), total]


@operator("MatMulNBitsQLoRA", domain=DOMAIN)
def matmul_n_bits_with_adapter(
    a: Value, *operands: Value, lora_bits: int = 8, lora_block_size: int = 32, **attributes: int
) -> Value:
    y = _projected(a, operands[:2], **{"block_size": 32} | attributes)
    down, up = operands[2:4], operands[4:]
    rank = ir.static_size(down[0].shape[0])
    if not rank or not ir.static_size(up[0].size):
        return y
    own = attributes | {"bits": lora_bits, "block_size": lora_block_size}
    narrow = _projected(a, down, **own | {"N": rank})
    return y + _projected(narrow, up, **own | {"K": rank, "accuracy_level": 0})


def as_float8(x: Value) -> Value:
    """Bytes that hold E4M3 floats, as those."""
    dtype = dtype_named("float8_e4m3fn")
    return ir.elementwise(lambda byte: byte.bitcast(dtype), x) if x.dtype == U8 else x


def four_bit_floats(codes: Value, scales: Value, block: int) -> Value:
    """From rows of E2M1 floats, two to a byte, with a scale for each block."""
    if codes.dtype != U8 or block < 1:
        raise ir.invalid("the weights must be uint8, and block_size positive")
    *rows, width = codes.shape
    ir.require_shape(scales, [*rows, ir.ceil_div(2 * width, block)], "the scales")
    table = ir.constant(np.arange(16, dtype=U8).view(dtype_named("float4_e2m1fn")).astype(F32))
    return ir.decoded(Codes(4, block, 0, table=True), [codes, scales, table], 2 * width)


@operator("MatMulBlockQuantizedFp4Weight", domain=DOMAIN)
def matmul_fp4(
    a: Value,
    b: Value,
    scales: Value,
    factor: Value,
    input_scale: Value | None = None,  # it is for hardware that rounds the rows too
    bias: Value | None = None,
    *,
    block_size: int = 16,
) -> Value:
    weights = ir.transpose(four_bit_floats(b, as_float8(scales), block_size), [1, 0])
    return biased(ir.matmul(a.cast(F32), weights) * ir.reshape(factor, []), bias).cast(a.dtype)


@operator("MatMulBlockQuantizedFp8Weight", domain=DOMAIN)
def matmul_fp8(
    a: Value,
    b: Value,
    scales: Value,
    a_scale: Value | None = None,
    bias: Value | None = None,
    *,
    block_size: int = 128,
) -> Value:
    rows, b = a.cast(F32), as_float8(b)
    if a_scale is not None:
        rows = ir.elementwise(
            lambda x, scale: converted(x / scale, b.dtype, True).cast(F32) * scale,
            rows,
            ir.reshape(a_scale, []),
        )
    weights = ir.transpose(dequantised(b, scales, None, 1, block_size), [1, 0])
    return biased(ir.matmul(rows, weights), bias).cast(a.dtype)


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
        zeros = ir.reshape(fields(zeros, bits, blocks[-1]) if in_byte > 1 else zeros, blocks)
    if table.dtype == U8 and axis == table.rank - 1:
        format = Codes(bits, block_size, 2 ** (bits - 1) if zeros is None else None)
        whole = ir.decoded(format, [table, scales, *([] if zeros is None else [zeros])], sizes[-1])
    else:
        if zeros is None and table.dtype == U8:
            zeros = ir.constant(2 ** (bits - 1), U8)
        codes = fields(table, bits, sizes[-1]) if in_byte > 1 else table
        whole = dequantised(codes, scales, zeros, axis, block_size)
    return ir.take(whole, indices, gather_axis).cast(scales.dtype)
