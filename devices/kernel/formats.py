"""Weight formats. A format says how to decode one element of a row from that row's parts.

That one definition serves the interpreter, any kernel that reads the weights in place, and the
product on every device. A back end may also know a format, and have a tile for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Protocol

import numpy as np

from devices.kernel.dtypes import F32, I8, I32, I64, U8, U32, Array
from devices.kernel.expr import Expr, const, lift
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


@dataclass(frozen=True)
class BlockQuant(Format):
    """`level * scale + offset`, with a scale and perhaps an offset for each `block` elements.

    It holds GGUF's K and I types and our own int4, each in as many bits as it came. A level is the
    code less `zero`, or the one of sixteen signed bytes, `levels`, that the code chooses.

    | Part | Contents |
    | codes | The low 2 or 4 bits of each code, as in `Codes` |
    | scales | For each block, its scale and then its offset. With `exponents`, a byte e is the
      scale 2**(e - 128). |
    | subscales | Only with a `superblock`, whose blocks then share those two floats. Each block
      multiplies them by integers of `subscale_bits`, which lie here as one stream of bits. With no
      offsets they are signed, and half of their range is added. |
    | high bits | Only for codes of 3, 5 or 6 bits: int32 words, in which the rest of a code is in
      the byte whose number its low bits have in their own word. So a shift and a mask bring the
      two together, for a whole vector. |
    """

    bits: int
    block: int
    zero: int = 0
    levels: tuple[int, ...] = ()
    offsets: bool = False
    superblock: int = 0
    subscale_bits: int = 0
    exponents: bool = False

    @property
    def low_bits(self) -> int:
        return 2 if self.bits < 4 else 4

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits

    @property
    def subscale_zero(self) -> int:
        return 0 if self.offsets else 1 << self.subscale_bits - 1

    def decode(self, parts: Sequence[Part], at: Dim) -> Expr:
        code = Codes(self.low_bits, 0, 0).code(parts, at)
        if self.high_bits:
            in_byte, in_word = 8 // self.low_bits, 32 // self.high_bits
            place = at % in_word // (4 * in_byte) * in_byte + at % in_byte
            shift = lift(at // in_byte % 4 * 8 + place * self.high_bits, I32)
            code |= (parts[-1][at // in_word] >> shift & (1 << self.high_bits) - 1) << self.low_bits
        steps = (self._level(code) if self.levels else code).cast(F32)
        value = (steps - self.zero if self.zero else steps) * self._factor(parts, at, 0)
        return value + self._factor(parts, at, 1) if self.offsets else value

    def pack(self, codes: Array, scales: Array, subscales: Array | None = None) -> list[Array]:
        """The parts, from rows that have a byte for each code and for each subscale."""
        low = codes & (1 << self.low_bits) - 1 if self.high_bits else codes
        parts = [packed_fields(low, self.low_bits), scales]
        if subscales is not None:
            fours = _joined(subscales, self.subscale_bits, 4).astype(U32)[..., None].view(U8)
            parts.append(fours[..., : self.subscale_bits // 2].reshape(len(codes), -1))
        if self.high_bits:
            in_byte = 8 // self.low_bits
            fields = _joined(codes >> self.low_bits, self.high_bits, in_byte).astype(U8)
            count, bits = self.low_bits // self.high_bits, in_byte * self.high_bits
            words = fields.view(I32).reshape(len(codes), -1, count)
            parts.append(reduce(or_, (words[..., n] << n * bits for n in range(count))))
        return parts

    def _level(self, code: Expr) -> Expr:
        """From four words that are constants of the code, which needs no memory."""
        a, b, c, d = (const(word, I32) for word in np.array(self.levels, I8).view(I32))
        where = partial(Expr.apply, "where")
        word = where(code < 8, where(code < 4, a, b), where(code < 12, c, d))
        return word << 24 - (code & 3) * 8 >> 24

    def _factor(self, parts: Sequence[Part], at: Dim, which: int) -> Expr:
        """The scale, or if `which` is 1 the offset."""
        count = 1 + self.offsets
        factor = parts[1][at // (self.superblock or self.block) * count + which]
        if self.exponents:
            power = factor.cast(I32)
            bits = Expr.apply("where", power < 2, power + 1 << 21, power - 1 << 23)
            return bits.bitcast(F32)
        if not self.superblock:
            return factor.cast(F32)
        first = (at // self.block * count + which) * self.subscale_bits
        field = parts[2][first // 8].cast(I32)
        if 8 % self.subscale_bits:
            field |= parts[2][(first + self.subscale_bits - 1) // 8].cast(I32) << 8
        field = field >> lift(first % 8, I32) & (1 << self.subscale_bits) - 1
        return factor.cast(F32) * (field - self.subscale_zero).cast(F32)

    def __str__(self) -> str:
        blocks = f"{self.block}/{self.superblock}" if self.superblock else self.block
        return f"{self.bits}-bit {'levels' if self.levels else 'codes'}/{blocks}"


def packed_fields(codes: Array, bits: int) -> Array:
    """Rows of codes, in bytes as `Codes` has them."""
    if bits == 8:
        return codes
    if rest := -codes.shape[1] % (8 // bits):
        codes = np.pad(codes, [(0, 0), (0, rest)])
    return _joined(codes, bits, 8 // bits).astype(U8)


def _joined(fields: Array, bits: int, count: int) -> Array:
    """Each `count` neighbouring bytes as one number, with `bits` for each and the first lowest."""
    words = np.ascontiguousarray(fields, U8).view(f"u{count}")
    moved = (words >> n * (8 - bits) & (1 << bits) - 1 << n * bits for n in range(count))
    joined: Array = reduce(or_, moved)
    return joined
