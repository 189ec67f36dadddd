"""Scans along rows, such as a cumulative sum. Results repeat exactly."""

from devices.cuda.codegen.elementwise.loops import (
    THREADS,
    RowGroups,
    combiner,
    is_cut,
    is_strided,
    lanes_for,
    pieces_of,
)
from devices.cuda.codegen.module import Module, count, position_of
from devices.cuda.codegen.scalars import c_type
from devices.kernel.expr import Expr, Rewriter, load, neutral
from devices.kernel.kernels import Scan
from devices.kernel.symbolic import Dim, Sym, ceil_div, smaller, var


def scan(module: Module, body: Scan) -> None:
    """Rows that are cut take two launches: the fold of each piece, and the scans from those."""
    rows, length, dtype = body.rows, body.along.extent, body.value.dtype
    cut = is_cut(rows, length)
    if cut != 1:
        lanes = lanes_for(rows, length, is_strided([body.value], (body.along,)), 1)
        _scan_part(RowGroups(module, rows, lanes), body, 0, length, None, 1 - cut)
    if cut == 0:
        return
    piece = pieces_of(rows, length)
    pieces, span = (*rows, piece), ceil_div(length, piece.extent)
    parts = module.temporary(dtype, count(pieces) * cut)
    start, step, other = piece * span, var("step", span), var("other piece", piece.extent)

    def fold(counter: Sym, counts: Dim, item: Expr) -> Expr:
        item = Expr.apply("when", counts, item, neutral(body.kind, dtype))
        return Expr("fold", dtype, (item,), (counter,), body.kind)

    groups = RowGroups(module, pieces, THREADS)
    item = Rewriter({body.along: start + step}).expr(body.value)
    part = groups.function.value(fold(step, start + step < length, item))
    groups.function.stored.add(parts)
    place = groups.function.element(parts, position_of(pieces))
    groups.function.line(f"if (lane == 0) {place} = {part};")
    groups.run("pieces", cut)

    carry = fold(other, other < piece, load(parts, dtype, position_of((*rows, other))))
    stop = smaller(start + span, length)
    _scan_part(RowGroups(module, pieces, THREADS), body, start, stop, carry, cut)


def _scan_part(
    groups: RowGroups, body: Scan, start: Dim, stop: Dim, carry: Expr | None, enabled: Dim
) -> None:
    function, along, dtype = groups.function, (body.along,), body.value.dtype
    nothing = function.value(neutral(body.kind, dtype))
    before = nothing if carry is None else function.value(carry)
    function.group_fold = None
    with function.closure("read", along):
        function.line(f"return {function.value(body.value)};")
    with function.closure("write", along, produced=dtype):
        function.store(body.stores)
    function.line(
        f"group_scan<{c_type(dtype)}>({function.dim(start)}, {function.dim(stop)}, lanes, "
        f"{nothing}, {before}, read, write, {combiner(body.kind, dtype)});"
    )
    groups.run("scan", enabled)
