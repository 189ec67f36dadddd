"""Kernels in which order matters: scan, stable sort, and scatter. All are deterministic."""

from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.loops import THREADS, RowGroups, combiner, is_strided, loops
from devices.cuda.codegen.module import Module, count, given
from devices.cuda.codegen.scalars import c_type, operation
from devices.kernel.dtypes import I64
from devices.kernel.expr import neutral
from devices.kernel.kernels import Loops, Scan, Scatter, Sort, Store
from devices.kernel.symbolic import Dim, ceil_div, flatten, symbol, total, var

# A sort first orders runs of this length by counting, and then merges runs in pairs.
_FIRST_RUN = 256
_MOST_MERGES = 28


def scan(module: Module, body: Scan) -> None:
    along, dtype = (body.along,), body.value.dtype
    groups = RowGroups(module, body.rows, body.along.extent, is_strided([body.value], along), 1)
    function = groups.function
    with function.closure("read", along):
        function.line(f"return {function.value(body.value)};")
    with function.closure("write", along, produced=dtype):
        function.store(body.stores)
    length, start = function.dim(body.along.extent), function.value(neutral(body.kind, dtype))
    combine = combiner(body.kind, dtype)
    function.line(f"group_scan<{c_type(dtype)}>({length}, lanes, {start}, read, write, {combine});")
    groups.run("scan")


def sort(module: Module, body: Sort) -> int:
    """Gives the slot of the keys, which stay in their first order."""
    module.include("sort")
    counters = (*body.rows, body.along)
    length, size = body.along.extent, count(counters)
    keys = module.temporary(body.key.dtype, size)
    position = flatten(counters, [counter.extent for counter in counters])
    loops(module, Loops(counters, (Store(keys, position, body.key),)))

    widths = [_FIRST_RUN << n for n in range(_MOST_MERGES)]
    merges = total(1 * (length > width) for width in widths)
    # Each pass writes to the other buffer, and the last must write to `out`.
    spare = module.temporary(I64, size * (length > _FIRST_RUN))
    width, left = symbol("run width"), symbol("passes left")
    function = CudaFunction()
    function.slots |= {keys, spare, body.out}
    function.stored |= {spare, body.out}
    function.line(f"const bool odd = {function.dim(left)} & 1;")
    sizes = ", ".join(map(function.dim, (size, length, width)))
    function.line(
        f"sort_pass<{str(body.descending).lower()}, {_FIRST_RUN}>({sizes}, b{keys}, "
        f"odd ? b{body.out} : b{spare}, odd ? b{spare} : b{body.out});"
    )
    step = module.define("sort", function, ceil_div(size, THREADS), THREADS, THREADS)
    module.run(given(step, {width: 0, left: merges}))
    for done, run in enumerate(widths, 1):
        if (needed := 1 * (length > run)) != 0:
            module.run(given(step, {width: run, left: merges - done}), needed)
    return keys


def scatter(module: Module, body: Scatter) -> None:
    """Sorts the updates by row. The first thread of a row then applies all of them, in order."""
    updates: Dim = body.update.extent
    order = module.temporary(I64, updates)
    rows = sort(module, Sort((), body.update, body.row, False, order))

    function = CudaFunction()
    function.slots |= {rows, order, body.out}
    function.stored.add(body.out)
    rank = var("rank of update", updates)
    size = count((rank, body.column))
    function.line("const idx at = thread_index();")
    function.line(f"if (at >= {function.dim(size)}) return;")
    function.locate("at", (rank, body.column))
    first, columns = function.dim(rank), function.dim(body.column.extent)
    function.line(f"const i64 row = b{rows}[b{order}[{first}]];")
    function.line(f"if (row < 0 || ({first} > 0 && b{rows}[b{order}[{first} - 1]] == row)) return;")
    function.line(f"auto& element = b{body.out}[row * {columns} + {function.dim(body.column)}];")
    same_row = f"next < {function.dim(updates)} && b{rows}[b{order}[next]] == row"
    with function.block(f"for (idx next = {first}; {same_row}; ++next)"):
        function.bind(body.update, function.let("idx", f"b{order}[next]"))
        value = function.value(body.value)
        if body.kind != "set":
            value = operation(body.kind, body.value.dtype, ["element", value])
        function.line(f"element = {value};")
    module.run(module.define("scatter", function, ceil_div(size, THREADS), THREADS, THREADS))
