"""Matrix products and convolutions: which of cuBLASLt, the tiled kernel or a fold does each."""

from dataclasses import replace

from devices.cuda.codegen.code import PLAIN
from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.library import Sums, by_library, library_condition
from devices.cuda.codegen.loops import loops
from devices.cuda.codegen.module import Module, count
from devices.cuda.codegen.scalars import c_type
from devices.kernel.dtypes import BOOL, F32, I32
from devices.kernel.expr import Expr, const, index, walk
from devices.kernel.kernels import Loops, Product
from devices.kernel.symbolic import Dim, ceil_div, estimate, stride_of

# As in tile.cuh.
_TILE_ROWS, _TILE_COLUMNS, _TILE_THREADS = 128, 64, 256
# With fewer columns or terms than this, most of a tile would be padding.
_NARROW = 8


def multiply(module: Module, body: Product) -> None:
    a, b = body.rows.element, body.weights.element
    assert b is not None
    if body.rows.inside != 1:
        fill = const(0, a.dtype) if body.rows.fill is None else body.rows.fill
        a = Expr.apply("when", index(body.rows.inside).cast(BOOL), a, fill)
    if a.dtype != b.dtype:
        a, b = a.cast(I32), b.cast(I32)
    batched = Sums(body.batch, body.m, body.n, (*body.taps, body.k), a, b, body.stores)
    # Batches that share one `b` are just more rows.
    own = tuple(c for c in body.batch if c in b.vars or body.rows.window)
    shared = tuple(counter for counter in body.batch if counter not in own)
    merged = replace(batched, batch=own, rows=(*shared, *body.m))
    if _is_narrow(merged):
        _by_folds(module, merged)
        return
    for product in (merged, batched):
        if (usable := library_condition(product)) != 0:
            with module.candidate("cublaslt", usable):
                by_library(module, product, usable)
            break
    with module.candidate(PLAIN):
        _by_tiles(module, merged, 1)


def _is_narrow(product: Sums) -> bool:
    return min(estimate(product.column.extent), estimate(count(product.depth))) < _NARROW


def _by_folds(module: Module, product: Sums) -> None:
    dtype = F32 if product.a.dtype == F32 else I32
    term = product.a.cast(dtype) * product.b.cast(dtype)
    total = Expr("fold", dtype, (term,), product.depth, "add")
    # Rows first: a convolution's groups lie side by side in memory.
    counters = (*product.rows, *product.batch, product.column)
    if len(product.depth) == 1:
        counters = product.counters
    loops(module, Loops(counters, product.stores_of(total)))


def _tiles(product: Sums) -> Dim:
    down = ceil_div(count(product.rows), _TILE_ROWS)
    return count(product.batch) * down * ceil_div(product.column.extent, _TILE_COLUMNS)


def _by_tiles(module: Module, product: Sums, enabled: Dim) -> None:
    if enabled == 0:
        return
    module.include("tile")
    dtype = F32 if product.a.dtype == F32 else I32
    rows, column, depth = product.rows, (product.column,), product.depth
    function = CudaFunction()
    rest, across = function.split("idx(blockIdx.x)", ceil_div(count(column), _TILE_COLUMNS))
    batch, down = function.split(rest, ceil_div(count(rows), _TILE_ROWS))
    function.locate(batch, product.batch)
    with function.closure("left", rows, depth):
        function.line(f"return {function.value(product.a)};")
    with function.closure("right", depth, column):
        function.line(f"return {function.value(product.b)};")
    with function.closure("write", rows, column, produced=dtype):
        function.store(product.stores)
    loads = (e for e in walk(product.b) if e.op == "load" and product.column in e.vars)
    by_rows = str(all(stride_of(e.dims[0], product.column) == 1 for e in loads)).lower()
    sizes = ", ".join(function.dim(count(counters)) for counters in (rows, column, depth))
    function.line(
        f"multiply_tile<{c_type(dtype)}, {by_rows}>({down}, {across}, {sizes}, left, right, write);"
    )
    step = module.define("tile", function, _tiles(product), _TILE_THREADS, _TILE_THREADS)
    module.run(step, enabled)
