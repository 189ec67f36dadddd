"""Software prefetch of short rows that lie far apart, which the hardware's prefetcher misses."""

from collections.abc import Sequence

from devices.cpu.codegen.builder import Int
from devices.cpu.codegen.emitter import Emitter
from devices.cpu.codegen.packing import Span
from devices.kernel.expr import Expr, walk
from devices.kernel.kernels import Store
from devices.kernel.panels import LINE_BYTES
from devices.kernel.symbolic import Sym, atoms, stride_of, vars_of


def prefetch_block(
    outer: Emitter,
    uses: Sequence[Expr | Store],
    rows: Span,
    columns: tuple[Sym, Int, int],
    level: int = 1,
) -> None:
    """Starts to fetch the lines that `uses` will read or write, over these rows and columns."""
    (row, first_row, height), (column, first_column, width) = rows, columns
    values = [use.value if isinstance(use, Store) else use for use in uses]
    places = [(use.slot, use.offset) for use in uses if isinstance(use, Store)]
    places += [(e.attr, e.dims[0]) for e in walk(*values) if e.op == "load"]
    for slot, offset in places:
        counters = vars_of(offset)
        if stride_of(offset, column) != 1 or row not in counters:
            continue
        if counters - {row, column, *outer.values} or any(a.op == "data" for a in atoms(offset)):
            continue
        for number in outer.fn.range(first_row, first_row + height):
            place = outer.at([row, column], [number, first_column]).place(slot, offset)
            for done in range(0, width, 8 * LINE_BYTES // place.element.bits):
                (place + done).prefetch(write=not place.fixed, level=level)
