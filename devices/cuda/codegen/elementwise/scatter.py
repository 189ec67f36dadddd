"""Scatter without atomics, so that results repeat exactly."""

from devices.cuda.codegen.elementwise.sort import sort_all
from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.module import Module
from devices.cuda.codegen.scalars import operation
from devices.kernel.dtypes import I64
from devices.kernel.kernels import Scatter, Sort
from devices.kernel.symbolic import var


def scatter(module: Module, body: Scatter) -> None:
    """Unless their rows are distinct, updates are sorted by row, and one thread applies a row's."""
    if body.distinct:
        with module.each("scatter", (body.update, body.column)) as function:
            function.line(f"const i64 row = {function.value(body.row)};")
            function.line("if (row < 0) return;")
            _update(function, body)
        return
    updates = body.update.extent
    slot, rank = module.temporary(I64, updates), var("rank of update", updates)
    keys = sort_all(module, Sort((), body.update, body.row, False, slot))
    with module.each("scatter", (rank, body.column)) as function:
        rows, order, first = function.buffer(keys), function.buffer(slot), function.dim(rank)
        function.line(f"const i64 row = {rows}[{order}[{first}]];")
        function.line(
            f"if (row < 0 || ({first} > 0 && {rows}[{order}[{first} - 1]] == row)) return;"
        )
        same_row = f"next < {function.dim(updates)} && {rows}[{order}[next]] == row"
        with function.block(f"for (idx next = {first}; {same_row}; ++next)"):
            function.bind(body.update, function.let("idx", f"{order}[next]"))
            _update(function, body)


def _update(function: CudaFunction, body: Scatter) -> None:
    """Applies the current update to its element of `row`."""
    columns, column = function.dim(body.column.extent), function.dim(body.column)
    element = f"{function.buffer(body.out, stored=True)}[row * {columns} + {column}]"
    value = function.value(body.value)
    if body.kind != "set":
        value = operation(body.kind, body.value.dtype, [element, value])
    function.line(f"{element} = {value};")
