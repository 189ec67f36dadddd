"""Weight formats. A format says how to decode one element of a row from that row's parts.

That one definition serves the interpreter, any kernel that reads the weights in place, and the
product on every device. A back end may also know a format, and have a tile for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from devices.kernel.dtypes import F32, I32, I64
from devices.kernel.expr import Expr, lift
from devices.kernel.symbolic import Dim, Sym


class Part(Protocol):
    """One of the arrays that hold a row: its codes, say, or its scales."""

    def __getitem__(self, position: Dim | Expr, /) -> Expr: ...


@dataclass(frozen=True)
class Format:
    """Subclasses are frozen dataclasses that define `decode`."""

    def decode(self, parts: Sequence[Part], at: Dim) -> Expr:
        """The float32 value of the element at position `at` of a row."""
        raise NotImplementedError(f"{type(self).__name__} does not define decode")

    def __str__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class Foreign(Format):
    """Stands for a format from outside this module once its expression has been taken."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Plain(Format):
    """One part, with a number for each element. `dtype` is a name, which needs no library."""

    dtype: str

    def decode(self, parts: Sequence[Part], at: Dim) -> Expr:
        return parts[0][at].cast(F32)

    def __str__(self) -> str:
        return self.dtype


@dataclass(frozen=True)
class Codes(Format):
    """`(code - zero) * scale`, with a scale and a zero point for each `block` elements.

    The parts are the codes, the scales and, if `zero` is None, the zero points. Codes of 8 bits
    have any dtype. Narrower ones are unsigned, and packed into bytes with the first in the low
    bits. A `block` of 0 is the whole row. With `table`, a last part has what each code stands for.
    """

    bits: int
    block: int
    zero: int | None
    table: bool = False

    def code(self, parts: Sequence[Part], at: Dim) -> Expr:
        if self.bits == 8:
            return parts[0][at]
        in_byte = 8 // self.bits
        byte = parts[0][at // in_byte].cast(I32)
        return byte >> lift(at % in_byte * self.bits, I32) & (1 << self.bits) - 1

    def decode(self, parts: Sequence[Part], at: Dim) -> Expr:
        code, block = self.code(parts, at), at // self.block if self.block else 0
        if self.table:
            code = parts[-1][Sym("data", code.cast(I64), 1 << self.bits)]
        steps = code.cast(F32)
        if self.zero != 0:
            steps -= parts[2][block].cast(F32) if self.zero is None else self.zero
        return steps * parts[1][block].cast(F32)

    def __str__(self) -> str:
        return f"{self.bits}-bit {'table' if self.table else 'codes'}/{self.block or 'row'}"
