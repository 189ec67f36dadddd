"""Matrix products and convolutions: which of cuBLASLt, the tiled kernel or a fold does each."""

from dataclasses import replace

from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.library import Product, by_library, library_condition
from devices.cuda.codegen.loops import loops
from devices.cuda.codegen.module import Module, count
from devices.cuda.codegen.scalars import c_type
from devices.kernel.dtypes import BOOL, F32, I32
from devices.kernel.expr import Expr, const, index, load
from devices.kernel.kernels import Conv, Loops, MatMul, Store
from devices.kernel.symbolic import Dim, ceil_div, estimate, flatten, stride_of, vars_of

# As in tile.cuh.
_TILE_ROWS, _TILE_COLUMNS, _TILE_THREADS = 128, 64, 256
# With fewer columns or terms than this, most of a tile would be padding.
_NARROW = 8
# With fewer tiles than a large GPU has multiprocessors, cuBLASLt, which splits sums, does better.
_FEW_TILES = 128
_MOST_PATCH_ELEMENTS = 1 << 28


def matmul(module: Module, body: MatMul) -> None:
    a, b = (load(each.slot, module.dtypes[each.slot], each.offset) for each in (body.a, body.b))
    batched = Product(body.batch, (body.m,), body.n, (body.k,), a, b, body.stores)
    # Batches that share one `b` are just more rows.
    own = tuple(counter for counter in body.batch if counter in vars_of(body.b.offset))
    shared = tuple(counter for counter in body.batch if counter not in own)
    merged = replace(batched, batch=own, rows=(*shared, body.m))
    if _is_narrow(merged):
        _by_folds(module, merged)
        return
    usable: Dim = 0
    for product in (merged, batched):
        if (usable := library_condition(product)) != 0:
            by_library(module, product, usable)
            break
    _by_tiles(module, merged, 1 - usable)


def conv(module: Module, body: Conv) -> None:
    x, inside, w = body.operands()
    dtype = module.dtypes[body.x]
    pixel = load(x.slot, dtype, x.offset)
    a = Expr.apply("when", index(inside).cast(BOOL), pixel, const(0, dtype))
    b = load(w.slot, module.dtypes[w.slot], w.offset)
    rows, depth = (body.image, *body.pixel), (*body.taps, body.k)
    product = Product((body.group,), rows, body.n, depth, a, b, body.stores)
    if _is_narrow(product):
        _by_folds(module, product)
        return
    if (usable := library_condition(product)) != 0:
        by_library(module, product, usable)
    elif dtype == F32 and body.group.extent == 1:
        usable = _by_patches(module, product)
    _by_tiles(module, product, 1 - usable)


def _is_narrow(product: Product) -> bool:
    return min(estimate(product.column.extent), estimate(count(product.depth))) < _NARROW


def _by_folds(module: Module, product: Product) -> None:
    dtype = F32 if product.a.dtype == F32 else I32
    term = product.a.cast(dtype) * product.b.cast(dtype)
    total = Expr("fold", dtype, (term,), product.depth, "add")
    # Rows first: a convolution's groups lie side by side in memory.
    counters = (*product.rows, *product.batch, product.column)
    if len(product.depth) == 1:
        counters = product.counters
    loops(module, Loops(counters, product.stores_of(total)))


def _by_patches(module: Module, product: Product) -> Dim:
    """Writes out each pixel's window as a row for cuBLASLt. Gives the condition for doing so."""
    counters = (*product.batch, *product.rows, *product.depth)
    position = flatten(counters, [counter.extent for counter in counters])
    # The slot is not yet known, and does not matter to the condition.
    usable = library_condition(replace(product, a=load(0, F32, position)))
    usable = usable * (count(counters) <= _MOST_PATCH_ELEMENTS)
    if module.precision == "fp32":  # Otherwise it is the way to the tensor cores.
        usable = usable * (_tiles(product) < _FEW_TILES)
    if usable != 0:
        patches = module.temporary(F32, count(counters) * usable)
        loops(module, Loops(counters, (Store(patches, position, product.a),)), usable)
        by_library(module, replace(product, a=load(patches, F32, position)), usable)
    return usable


def _tiles(product: Product) -> Dim:
    down = ceil_div(count(product.rows), _TILE_ROWS)
    return count(product.batch) * down * ceil_div(product.column.extent, _TILE_COLUMNS)


def _by_tiles(module: Module, product: Product, enabled: Dim) -> None:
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
    by_rows = str(stride_of(product.b.dims[0], product.column) == 1).lower()
    sizes = ", ".join(function.dim(count(counters)) for counters in (rows, column, depth))
    function.line(
        f"multiply_tile<{c_type(dtype)}, {by_rows}>({down}, {across}, {sizes}, left, right, write);"
    )
    step = module.define("tile", function, _tiles(product), _TILE_THREADS, _TILE_THREADS)
    module.run(step, enabled)
