"""Gives the tiles a block of a product's rows: where they lie, or converted in scratch memory."""

from collections.abc import Callable

from devices.cpu.codegen.builder import INT16, INT32, POINTER, Int, Type, Value
from devices.cpu.codegen.emitter import Emitter
from devices.cpu.codegen.gemm.implicit_gemm import Form
from devices.cpu.codegen.generator import Frame
from devices.cpu.codegen.pointers import Pointer
from devices.kernel.expr import Expr, const
from devices.kernel.panels import LINE_BYTES
from devices.kernel.symbolic import estimate

#: What a block of staged rows should fit in.
STAGED_BYTES = 256 << 10


def row_table(
    frame: Frame, outer: Emitter, form: Form, fill: Expr | None, rows: tuple[Int, Int], pitch: int
) -> Pointer:
    """For each tap and row, where A's elements start. Padding points at copies of `fill`."""
    table = frame.reserve(POINTER, estimate(form.tap.extent) * pitch)
    if form.inside != 1:
        value = outer.expr(const(0, form.a.dtype) if fill is None else fill)
        padding = frame.filled(value, estimate(form.k.extent))
    for lanes in outer.vectors(form.row, *rows):
        for here in lanes.loops([form.tap]):
            start = (here.buffers[form.a.attr] + here.dim(form.a.dims[0])).address
            if form.inside != 1:
                outside = outer.fn.integer(here.dim(form.inside)).equals(0)
                start = outside.select(padding.address, start)
            entry = table + (here.lanes.first - rows[0]) + here.dim(form.tap) * pitch
            entry.store(start.splat(outer.width), here.mask)
    return table


def staged_pitch(form: Form, element: Type) -> int:
    """The bytes from one staged row to the next: an odd count of cache lines."""
    nbytes = estimate(form.tap.extent * form.k.extent) * element.bits // 8 + 4
    return (-(-nbytes // LINE_BYTES) | 1) * LINE_BYTES


def staged(
    frame: Frame,
    form: Form,
    table: Pointer,
    rows: tuple[Int, int],
    element: Type,
    convert: Callable[[Value], Value],
) -> Pointer:
    """A table of one tap, whose rows hold all the taps of `table`'s, converted, and a zero word.

    `rows` are the count of rows and the pitch of `table`.
    """
    fn, (count, most) = frame.emitter.fn, rows
    taps, k = estimate(form.tap.extent), estimate(form.k.extent)
    pitch = staged_pitch(form, element) * 8 // element.bits
    copies, starts = frame.reserve(element, most * pitch), frame.reserve(POINTER, most)
    kind = frame.emitter.buffers[form.a.attr].element
    lanes = min(32 * frame.emitter.width // element.bits, 1 << k.bit_length() - 1)
    for row in fn.range(0, count):
        copy = copies + row * pitch
        (starts + row).store(copy.address)
        for tap in fn.range(0, taps):
            source, target = Pointer((table + tap * most + row).load(), kind), copy + tap * k
            for done in fn.range(0, k - k % lanes, lanes):
                (target + done).store(convert((source + done).load(lanes)))
            if k % lanes:  # The last vector overlaps the one before it.
                (target + (k - lanes)).store(convert((source + (k - lanes)).load(lanes)))
        (copy + taps * k).of(INT32).store(fn.constant(INT32, 0))
    return starts


def to_bfloat16(x: Value) -> Value:
    """Rounds to the nearest, and keeps NaN."""
    if "avx512bf16" in x.fn.features and x.type.lanes >= 16:
        return x.convert("fptrunc", Type("bfloat")).convert("bitcast", INT16)
    bits = x.convert("bitcast", INT32)
    rounded = bits + 0x7FFF + (bits >> 16 & 1)
    return (x.equals(x).select(rounded, bits | 0x400000) >> 16).convert("trunc", INT16)
