"""How a decoder's cache holds keys or values: as they are, or as steps of a scale."""

from dataclasses import dataclass

from devices.kernel.dtypes import F32, U8, DType, is_float, limits
from engine import ir
from engine.frontends.onnx.ops.contrib.block_quantised import fields
from engine.frontends.onnx.ops.standard.tensor.casts import converted
from engine.ir import Value
from engine.ir.formats import packed_codes

#: Codes of 4 bits are unsigned, two to a byte, about this zero point.
_MIDDLE = 8


@dataclass(frozen=True)
class Storage:
    """Tensors are `[batch, heads, tokens, size]`. The scale is one number, or one for each element
    of each head."""

    scale: Value | None
    dtype: DType
    is_packed: bool

    def encoded(self, x: Value) -> Value:
        if self.scale is None:
            return x
        steps = x.cast(F32) * (1 / _shaped(self.scale, x))
        if is_float(self.dtype):
            return ir.elementwise(lambda v: converted(v, self.dtype, True), steps)
        if self.is_packed:
            codes = ir.clip(ir.round_even(steps), -_MIDDLE, _MIDDLE - 1) + _MIDDLE
            return packed_codes(codes.cast(U8), 4)
        return ir.clip(ir.round_even(steps), *limits(self.dtype)).cast(self.dtype)

    def decoded(self, held: Value, size: ir.Dim) -> Value:
        if self.scale is None:
            return ir.widened(held)
        steps = fields(held, 4, size).cast(F32) - _MIDDLE if self.is_packed else held.cast(F32)
        return steps * _shaped(self.scale, steps)


def _shaped(scale: Value, like: Value) -> Value:
    is_single = ir.static_size(scale.size) == 1
    return ir.reshape(scale, [] if is_single else [like.shape[1], 1, like.shape[3]])


def storage_of(cache: Value | None, scale: Value | None, bits: int = 0) -> Storage:
    dtype = F32 if cache is None else cache.dtype
    if (dtype.itemsize == 1) != (scale is not None):
        raise ir.invalid("a cache has a scale if, and only if, it is of bytes")
    if scale is not None and bits not in (0, 4 if dtype == U8 else 8):
        raise ir.unsupported(f"a cache of {bits} bits in {dtype} is not implemented")
    return Storage(scale, dtype, dtype == U8)
