"""Scans along rows, such as a cumulative sum. Results repeat exactly."""

from devices.cuda.codegen.elementwise.loops import (
    RowGroups,
    combiner,
    is_split,
    is_strided,
    lanes_for,
    pieces_of,
)
from devices.cuda.codegen.module import THREADS, Module, count, position_of
from devices.cuda.codegen.scalars import c_type
from devices.kernel.expr import Expr, Rewriter, load, neutral
from devices.kernel.kernels import Scan
from devices.kernel.symbolic import Dim, Sym, ceil_div, smaller, var


def scan(module: Module, body: Scan) -> None:
    """Split rows take two launches: the reduction of each piece, and the scans from those."""
    rows, length, dtype = body.rows, body.along.extent, body.value.dtype
    split = is_split(rows, length)
    if split != 1:
        lanes = lanes_for(rows, length, is_strided([body.value], (body.along,)), 1)
        _scan_part(RowGroups(module, rows, lanes), body, 0, length, None, 1 - split)
    if split == 0:
        return
    piece = pieces_of(rows, length)
    pieces, span = (*rows, piece), ceil_div(length, piece.extent)
    parts = module.temporary(dtype, count(pieces) * split)
    start, step, other = piece * span, var("step", span), var("other piece", piece.extent)

    def reduction(counter: Sym, counts: Dim, item: Expr) -> Expr:
        item = Expr.apply("when", counts, item, neutral(body.kind, dtype))
        return Expr("fold", dtype, (item,), (counter,), body.kind)

    groups = RowGroups(module, pieces, THREADS)
    item = Rewriter({body.along: start + step}).expr(body.value)
    part = groups.function.value(reduction(step, start + step < length, item))
    place = groups.function.element(parts, position_of(pieces), stored=True)
    groups.function.line(f"if (lane == 0) {place} = {part};")
    groups.run("partial", split)

    carry = reduction(other, other < piece, load(parts, dtype, position_of((*rows, other))))
    stop = smaller(start + span, length)
    _scan_part(RowGroups(module, pieces, THREADS), body, start, stop, carry, split)


def _scan_part(
    groups: RowGroups, body: Scan, start: Dim, stop: Dim, carry: Expr | None, enabled: Dim
) -> None:
    function, along, dtype = groups.function, (body.along,), body.value.dtype
    nothing = function.value(neutral(body.kind, dtype))
    before = nothing if carry is None else function.value(carry)
    function.group_reduce = None
    function.reader("read", body.value, along)
    function.writer(body.stores, along, takes=dtype)
    function.line(
        f"group_scan<{c_type(dtype)}>({function.dim(start)}, {function.dim(stop)}, lanes, "
        f"{nothing}, {before}, read, write, {combiner(body.kind, dtype)});"
    )
    groups.run("scan", enabled)
