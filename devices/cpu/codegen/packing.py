"""Generates code that packs a GEMM operand at run time, transposing it if need be."""

from devices.cpu.codegen import cost_model
from devices.cpu.codegen.builder import Int, Value, ceil_div
from devices.cpu.codegen.emitter import Emitter
from devices.cpu.codegen.generator import Frame
from devices.cpu.codegen.operations import type_of
from devices.cpu.codegen.pointers import Pointer
from devices.kernel.expr import Expr
from devices.kernel.kernels import Store
from devices.kernel.symbolic import Sym

Span = tuple[Sym, Int, Int]  # a counter, its first value and the count of its values


class Packer:
    """Writes an expression over two counters to scratch memory, as rows of whole vectors."""

    def __init__(self, frame: Frame, value: Expr, most_rows: int, pitch: int) -> None:
        self._value, self._width, self.pitch = value, frame.emitter.width, pitch
        self._staging_pitch = most_rows + self._width
        type = type_of(value.dtype)
        self.packed = frame.reserve(type, self._staging_pitch * pitch)
        self._staging = frame.reserve(type, self._width * self._staging_pitch)

    def pack(self, outer: Emitter, rows: Span, columns: Span, first_row: Int = 0) -> None:
        """What lies past the last column, and the rows after the last, are left undefined."""
        target, fn, width = self.packed + first_row * self.pitch, outer.fn, self._width
        if not self.lies_along(rows[0], columns[0]):
            self._copy(outer, rows, columns, target, self.pitch)
            return
        counter, start, count = columns
        for done, length in fn.spans(0, count, width):
            some = (counter, start + done, length)
            self._copy(outer, some, rows, self._staging, self._staging_pitch)
            for block in fn.range(0, ceil_div(rows[2], width) * width, width):
                source = self._staging + block
                square = [(source + n * self._staging_pitch).load(width) for n in range(width)]
                for n, row in enumerate(_transposed(square)):
                    (target + (block * self.pitch + done) + n * self.pitch).store(row)

    def lies_along(self, row: Sym, column: Sym) -> bool:
        """Whether the expression is best read along the rows' counter, and so is transposed."""
        reading = [Store(0, 0, self._value)]
        return cost_model.lane_of_stores(reading, [row, column], self._width) == row

    def _copy(self, outer: Emitter, rows: Span, columns: Span, to: Pointer, pitch: int) -> None:
        for row in outer.fn.range(0, rows[2]):
            for here in outer.at(rows[:1], [rows[1] + row]).vectors(*columns):
                (to + (row * pitch - columns[1]) + here.lanes.first).store(here.vector(self._value))


def _transposed(rows: list[Value]) -> list[Value]:
    """Each round interleaves the two halves, which rotates the bits of every index by one."""
    size, half = len(rows), len(rows) // 2
    low = [lane // 2 + lane % 2 * size for lane in range(size)]
    high = [lane + half for lane in low]
    for _ in range(size.bit_length() - 1):
        rows = [a.shuffle(b, order) for a, b in zip(rows, rows[half:]) for order in (low, high)]
    return rows
