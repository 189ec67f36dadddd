"""The product that assumes nothing of its operands. The kernel is in simt.cuh."""

from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.gemm.problem import Sums
from devices.cuda.codegen.module import Module, count
from devices.cuda.codegen.scalars import c_type
from devices.kernel.expr import walk
from devices.kernel.symbolic import Dim, ceil_div, stride_of

# As in simt.cuh.
_ROWS, _COLUMNS, _THREADS = 128, 64, 256


def plain_tiles(product: Sums) -> Dim:
    down = ceil_div(count(product.rows), _ROWS)
    return count(product.batch) * down * ceil_div(product.column.extent, _COLUMNS)


def by_plain_tiles(module: Module, product: Sums) -> None:
    module.include("gemm/simt")
    rows, column, depth, dtype = product.rows, (product.column,), product.depth, product.dtype
    function = CudaFunction()
    rest, across = function.split("idx(blockIdx.x)", ceil_div(count(column), _COLUMNS))
    batch, down = function.split(rest, ceil_div(count(rows), _ROWS))
    function.locate(batch, product.batch)
    with function.closure("left", rows, depth):
        function.line(f"return {function.value(product.a.value.cast(dtype))};")
    with function.closure("right", depth, column):
        function.line(f"return {function.value(product.b.value.cast(dtype))};")
    with function.closure("write", rows, column, produced=dtype):
        function.store(product.stores)
    loads = (e for e in walk(product.b.element) if e.op == "load" and product.column in e.vars)
    by_rows = str(all(stride_of(e.dims[0], product.column) == 1 for e in loads)).lower()
    sizes = ", ".join(function.dim(count(counters)) for counters in (rows, column, depth))
    function.line(
        f"multiply_tile<{c_type(dtype)}, {by_rows}>({down}, {across}, {sizes}, left, right, write);"
    )
    module.run(module.define("tile", function, plain_tiles(product), _THREADS, _THREADS))
