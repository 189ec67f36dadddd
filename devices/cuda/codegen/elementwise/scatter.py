"""Scatter without atomics, so that results repeat exactly."""

from devices.cuda.codegen.elementwise.loops import THREADS
from devices.cuda.codegen.elementwise.sort import sort_all
from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.module import Module, count
from devices.cuda.codegen.scalars import operation
from devices.kernel.dtypes import I64
from devices.kernel.kernels import Scatter, Sort
from devices.kernel.symbolic import Dim, ceil_div, var


def scatter(module: Module, body: Scatter) -> None:
    """Sorts the updates by row. The first thread of a row then applies all of them, in order."""
    if body.distinct:
        _scatter_distinct(module, body)
        return
    updates: Dim = body.update.extent
    order = module.temporary(I64, updates)
    rows = sort_all(module, Sort((), body.update, body.row, False, order))

    function = CudaFunction()
    function.slots |= {rows, order, body.out}
    function.stored.add(body.out)
    rank = var("rank of update", updates)
    size = count((rank, body.column))
    function.line("const idx at = thread_index();")
    function.line(f"if (at >= {function.dim(size)}) return;")
    function.locate("at", (rank, body.column))
    first = function.dim(rank)
    function.line(f"const i64 row = b{rows}[b{order}[{first}]];")
    function.line(f"if (row < 0 || ({first} > 0 && b{rows}[b{order}[{first} - 1]] == row)) return;")
    same_row = f"next < {function.dim(updates)} && b{rows}[b{order}[next]] == row"
    with function.block(f"for (idx next = {first}; {same_row}; ++next)"):
        function.bind(body.update, function.let("idx", f"b{order}[next]"))
        _update(function, body)
    module.run(module.define("scatter", function, ceil_div(size, THREADS), THREADS, THREADS))


def _scatter_distinct(module: Module, body: Scatter) -> None:
    """One launch, with a thread for each element of each update."""
    function, size = CudaFunction(), count((body.update, body.column))
    function.slots.add(body.out)
    function.stored.add(body.out)
    function.line("const idx at = thread_index();")
    function.line(f"if (at >= {function.dim(size)}) return;")
    function.locate("at", (body.update, body.column))
    function.line(f"const i64 row = {function.value(body.row)};")
    function.line("if (row < 0) return;")
    _update(function, body)
    module.run(module.define("scatter", function, ceil_div(size, THREADS), THREADS, THREADS))


def _update(function: CudaFunction, body: Scatter) -> None:
    """Applies the current update to its element of `row`."""
    columns, column = function.dim(body.column.extent), function.dim(body.column)
    element, value = f"b{body.out}[row * {columns} + {column}]", function.value(body.value)
    if body.kind != "set":
        value = operation(body.kind, body.value.dtype, [element, value])
    function.line(f"{element} = {value};")
