"""Tiles for codes in blocks, by rows that were rounded to bytes a group at a time.

A word of B holds the codes of several steps along k. They are unpacked a field at a time, in
registers, so the rows are staged in the order of the fields. Each group's sums are exact, and are
then scaled into float32.
"""

from dataclasses import astuple, dataclass
from typing import NamedTuple

from devices.cpu.codegen.builder import (
    BYTE,
    FLOAT,
    HALF,
    INT,
    INT16,
    INT32,
    POINTER,
    Int,
    Procedure,
    Type,
    Value,
    Variable,
    module_text,
)
from devices.cpu.codegen.gemm import dot_products, microkernels
from devices.cpu.codegen.gemm.microkernels import Cell
from devices.cpu.codegen.maths import fma
from devices.cpu.codegen.pointers import Pointer
from devices.cpu.machine import Machine
from devices.kernel.panels import LINE_BYTES

PREFIX = "tiles_blocks"
_TYPES = {"float32": FLOAT, "float16": HALF, "bfloat16": INT16, "uint8": BYTE, "int8": BYTE}
_DOTS_OF_BYTES = {"bytes", "signed_bytes"}


def word_bytes(machine: Machine, group_bytes: int) -> int:
    """The bytes of a column's codes that lie together. Products of matrices take eight."""
    return 8 if "byte_matrices" in machine.dots and group_bytes >= 8 else 4


@dataclass(frozen=True)
class Blocks:
    """A library of tiles, one for each height. `zeros` is a dtype, or "" if rows carry the zero."""

    bits: int
    group: int
    vectors: int
    codes: str
    scales: str
    zeros: str

    @property
    def name(self) -> str:
        return "_".join(map(str, (PREFIX, *astuple(self))))

    @staticmethod
    def named(name: str) -> "Blocks":
        bits, group, vectors, *dtypes = name.split("_")[2:]
        return Blocks(int(bits), int(group), int(vectors), *dtypes)

    def word_bits(self, machine: Machine) -> int:
        return 8 * word_bytes(machine, self.group * self.bits // 8)

    def height(self, machine: Machine) -> int:
        """Each vector of B needs a register for its word and one for a field."""
        if self.word_bits(machine) == 64:  # Here each pair of rows needs one for each field.
            return min((machine.registers - 5) // (2 * self.vectors + 8 // self.bits) * 2, 8)
        return min((machine.registers - 2 * self.vectors - 3) // self.vectors, 8)

    def element(self, machine: Machine) -> Type:
        """That of the staged rows. Sums of products of bytes fit in int16 only for short codes."""
        has_pairs = machine.lanes >= 8 and self.bits < 8
        return BYTE if machine.dots & _DOTS_OF_BYTES or has_pairs else INT16

    def order(self, machine: Machine) -> list[int]:
        """The positions along k of a group's staged elements."""
        in_word = self.word_bits(machine) // self.bits
        fields = self.element(machine).bits // self.bits
        return [
            word + step + field
            for word in range(0, self.group, in_word)
            for field in range(fields)
            for step in range(0, in_word, fields)
        ]

    def record(self, machine: Machine) -> int:
        """The bytes of one row's group: its elements, its scale, and its share of the zero."""
        return self.group * self.element(machine).bits // 8 + 8

    def bias(self, machine: Machine) -> int:
        """What the tiles add to each code, since x86 wants them unsigned, and Arm signed."""
        if "signed_bytes" in machine.dots:
            return -128 if (self.codes, self.bits) == ("uint8", 8) else 0
        return 128 if self.codes == "int8" and self.element(machine) == BYTE else 0


class Operands(NamedTuple):
    a: Value  # the records, `[group, height, record]`
    b: Value
    scales: Value
    zeros: Value
    c: Value
    groups: Int
    groups_in_block: Int


def library_source(name: str, machine: Machine) -> str:
    kind, functions = Blocks.named(name), []
    for rows in range(1, kind.height(machine) + 1):
        functions.append(Procedure(f"{name}_{rows}", machine.features, *[POINTER] * 5, INT, INT))
        tile = _MatrixTile if kind.word_bits(machine) == 64 else _Tile
        tile(functions[-1], machine, kind, rows).write()
    entries = ", ".join(f"ptr @{fn.name}" for fn in functions)
    return module_text(functions, f"@{name} = constant [{len(functions)} x ptr] [{entries}]")


def call_tile(library: Value, rows: Int, operands: Operands) -> None:
    library.fn.call((Pointer(library, POINTER, fixed=True) + (rows - 1)).load(), *operands)


class _Tile:
    def __init__(self, fn: Procedure, machine: Machine, kind: Blocks, rows: int) -> None:
        self.fn, self.machine, self.kind, self.rows = fn, machine, kind, rows
        self.given, self.lanes = Operands(*fn.parameters), machine.lanes
        self.width, self.element = kind.vectors * machine.lanes, kind.element(machine)
        self.cells = microkernels.cells(rows, kind.vectors)
        self.words, self.fields = kind.group * kind.bits // 32, self.element.bits // kind.bits
        self.in_shorts = self.element == BYTE and not machine.dots & _DOTS_OF_BYTES
        # A large tile needs its registers for the integer sums, and is not unrolled.
        self.is_small = 8 * len(self.cells) <= machine.registers

    def write(self) -> None:
        fn, given, kind, lanes = self.fn, self.given, self.kind, self.lanes
        c, zero = Pointer(given.c, FLOAT), fn.constant(FLOAT.by(lanes), 0)
        places = {(r, v): c + (r * self.width + v * lanes) for r, v in self.cells}
        totals = {cell: Variable(zero) for cell in self.cells} if self.is_small else {}
        for place in () if self.is_small else places.values():
            place.store(zero)
        record, bias = kind.record(self.machine), kind.bias(self.machine)
        block, left = Variable(fn.integer(0)), Variable(fn.integer(given.groups_in_block))
        for group in fn.range(0, given.groups):
            a = Pointer(given.a, BYTE) + group * (kind.height(self.machine) * record)
            b = Pointer(given.b, INT32) + group * (self.words * self.width)
            sums = self._sums([(a + row * record).of(INT32) for row in range(self.rows)], b)
            at = block.get() * self.width
            scales = self._factors(given.scales, kind.scales, at)
            zeros = self._factors(given.zeros, kind.zeros, at) if kind.zeros else None
            for row, vector in self.cells:
                factors = (a + ((row + 1) * record - 8)).of(FLOAT)
                scale, offset = ((factors + n).load().splat(lanes) for n in (0, 1))
                if zeros is not None:
                    offset *= zeros[vector] + bias if bias else zeros[vector]
                term = fma(sums[row, vector].convert("sitofp", FLOAT), scale, offset)
                if self.is_small:
                    totals[row, vector].set(fma(term, scales[vector], totals[row, vector].get()))
                else:
                    place = places[row, vector]
                    place.store(fma(term, scales[vector], place.load(lanes)))
            ends = left.get().equals(1)
            block.set(block.get() + ends.convert("zext", INT))
            left.set(ends.select(given.groups_in_block, left.get() - 1))
        for cell, total in totals.items():
            places[cell].store(total.get())

    def _sums(self, a: list[Pointer], b: Pointer) -> dict[Cell, Value]:
        """The exact sums of one group."""
        fn, lanes = self.fn, self.lanes
        type = INT16.by(2 * lanes) if self.in_shorts else INT32.by(lanes)
        sums = {cell: Variable(fn.constant(type, 0)) for cell in self.cells}
        unrolls = self.is_small and self.kind.vectors < 4  # LLVM loads all of the words first.
        for word in range(self.words) if unrolls else fn.range(0, self.words):
            start = b + word * self.width
            _prefetch(start, self.width)
            loaded = [(start + vector * lanes).load(lanes) for vector in range(self.kind.vectors)]
            for field in range(self.fields):
                codes = [self._field(words, field) for words in loaded]
                for row, place in enumerate(a):
                    item = (place + (word * self.fields + field)).load()
                    for vector, code in enumerate(codes):
                        sums[row, vector].set(self._added(code, item, sums[row, vector].get()))
        if not self.in_shorts:
            return {cell: total.get() for cell, total in sums.items()}
        return {cell: dot_products.widened_pairs(total.get()) for cell, total in sums.items()}

    def _added(self, codes: Value, items: Value, total: Value) -> Value:
        if self.in_shorts:  # At most 16 * 15 * 127 in all.
            return total + dot_products.of_byte_pairs(codes, items)
        if "signed_bytes" in self.machine.dots:
            return dot_products.of_signed_bytes(items, codes, total)
        if self.element == BYTE:
            return dot_products.of_bytes(codes, items, total)
        return dot_products.of_shorts(codes, items, total)

    def _field(self, words: Value, field: int) -> Value:
        bits, size, is_signed = self.kind.bits, self.element.bits, self.kind.codes == "int8"
        if bits == size:
            return words ^ 0x80808080 if self.kind.bias(self.machine) else words
        if is_signed:
            shorts = words.reinterpret(INT16.by(2 * self.lanes))
            return ((shorts if field else shorts << 8) >> 8).reinterpret(words.type)
        mask = ((1 << bits) - 1) * (0x01010101 if size == 8 else 0x10001)
        return self.fn.binary("lshr", words, field * bits) & mask

    def _factors(self, start: Value, dtype: str, at: Int) -> list[Value]:
        place = Pointer(start, _TYPES[dtype]) + at
        (place.of(BYTE) + microkernels.STREAM_AHEAD // 4).prefetch()
        vectors = [(place + n).load(self.lanes) for n in range(0, self.width, self.lanes)]
        if dtype == "bfloat16":
            return [(x.convert("zext", INT32) << 16).convert("bitcast", FLOAT) for x in vectors]
        op = {"uint8": "uitofp", "int8": "sitofp"}.get(dtype, "fpext")
        return [x.convert(op, FLOAT) for x in vectors]


class _MatrixTile(_Tile):
    """Its words have 64 bits, and a group's sums are in squares: see `microkernels.exchanged`."""

    def _sums(self, a: list[Pointer], b: Pointer) -> dict[Cell, Value]:
        fn, lanes, vectors = self.fn, self.lanes, self.kind.vectors
        zero = fn.constant(INT32.by(lanes), 0)
        sums = {
            cell: Variable(zero) for cell in microkernels.cells(self.rows + self.rows % 2, vectors)
        }
        for word in fn.range(0, self.words // 2):
            start = b.of(INT) + word * self.width
            _prefetch(start, self.width)
            fields = [
                microkernels.pairs_of_rows(
                    [row.of(INT) + (word * self.fields + field) for row in a]
                )
                for field in range(self.fields)
            ]
            for number in range(2 * vectors):
                words = (start + 2 * number).of(INT32).load(lanes)
                for field, pairs in enumerate(fields):
                    codes = self._field(words, field)
                    for pair, total in zip(pairs, microkernels.squares_under(sums, number)):
                        total.set(dot_products.of_matrices("sext", pair, codes, total.get()))
        return microkernels.exchanged({cell: total.get() for cell, total in sums.items()})


def _prefetch(words: Pointer, count: int) -> None:
    for done in range(0, count * words.element.bits // 8, LINE_BYTES):
        (words.of(BYTE) + (microkernels.STREAM_AHEAD + done)).prefetch()
