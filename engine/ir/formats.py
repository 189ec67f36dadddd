"""Tensors that are dequantised from a weight format, and the packing of their codes."""

from collections.abc import Sequence
from dataclasses import dataclass

from devices.kernel import formats
from devices.kernel.dtypes import F32, U8
from devices.kernel.expr import Expr
from devices.kernel.formats import Foreign, Format
from devices.kernel.symbolic import Dim, Shape, ceil_div, nonnegative
from engine.graph.primitives import Decode
from engine.graph.types import TensorType
from engine.graph.value import Value
from engine.ir.maps import broadcast_index, broadcast_shapes, fault, tabulate, traced, when
from engine.ir.movement import padded
from engine.ir.sizes import invalid
from engine.ir.tracer import tracer


def decoded(format: Format, parts: Sequence[Value], length: Dim) -> Value:
    """The float32 tensor `[*rows, length]`, from parts that broadcast to `[*rows, items]`.

    Constant parts give a constant that stays in its format: products and gathers read the parts.
    """
    if not parts or any(part.rank == 0 for part in parts):
        raise invalid(f"each part of {format} needs an axis")
    rows = broadcast_shapes(*(part.shape[:-1] for part in parts))

    def at(i: Shape) -> Expr:
        for part in parts:  # Their slots are in this order, whichever `decode` reads first.
            tracer().operands[-1].setdefault(part, len(tracer().operands[-1]))
        readers = [_Row(part, broadcast_index(i[:-1], part.shape[:-1], rows)) for part in parts]
        return format.decode(readers, i[-1])

    op, inputs = traced([*rows, length], at)
    if op.body.dtype != F32:
        raise invalid(f"{format} decodes to {op.body.dtype}, not to float32")
    # Back ends know a format's parts by their places, which are lost if two are one tensor.
    is_known = type(format).__module__ == formats.__name__ and inputs == tuple(parts)
    op = Decode(op.counters, op.body, format if is_known else Foreign(str(format)))
    return tracer().emit(op, inputs, [TensorType(F32, tuple(c.extent for c in op.counters))])[0]


def packed_codes(codes: Value, bits: int) -> Value:
    """Unsigned codes along the last axis, in bytes as `Codes` has them."""
    in_byte = 8 // bits

    def at(i: Shape) -> Expr:
        fields = [
            padded(codes, (*i[:-1], i[-1] * in_byte + n), 0).cast(U8) << n * bits
            for n in range(in_byte)
        ]
        return sum(fields[1:], fields[0])

    return tabulate([*codes.shape[:-1], ceil_div(codes.shape[-1], in_byte)], at)


@dataclass(frozen=True)
class _Row:
    part: Value
    row: Shape

    def __getitem__(self, position: Dim | Expr, /) -> Expr:
        item = self.part[(*self.row, position)]
        if isinstance(position, Expr):
            return item
        items = self.part.shape[-1]
        if nonnegative(position) and nonnegative(items - 1 - position):
            return item
        outside = fault(item.dtype, "a format reads outside one of its parts")
        return when((position >= 0) * (position < items), item, outside)
