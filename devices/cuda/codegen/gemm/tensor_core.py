"""Products on tensor cores. The kernel is in tensor_core.cuh; this fills in its operands."""

from functools import partial
from typing import NamedTuple

from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.gemm.fragments import CHUNK_BYTES, best_length, run_of
from devices.cuda.codegen.gemm.loaders import feed, items_in_chunk
from devices.cuda.codegen.gemm.problem import Sums, in_pieces, span_of
from devices.cuda.codegen.module import Module, count
from devices.cuda.codegen.scalars import c_type
from devices.cuda.codegen.vectorise import Sweep, roots_of
from devices.kernel.expr import result
from devices.kernel.symbolic import Dim, Sym, ceil_div

_THREADS = 128
# Two blocks at once leave each thread all the registers that it can name.
_RESIDENT = 2


class Shape(NamedTuple):
    """Of a block's tile. A stage has `width` chunks of each row and column."""

    rows: int
    columns: int
    warps_down: int
    width: int
    stages: int

    @property
    def name(self) -> str:
        return f"mma {self.rows}x{self.columns}"

    def tiles(self, product: Sums) -> Dim:
        down = ceil_div(count(product.rows), self.rows)
        return count(product.batch) * down * ceil_div(product.column.extent, self.columns)

    def steps(self, product: Sums, kind: str) -> Dim:
        return ceil_div(count(product.depth), self.width * items_in_chunk(kind))


# None takes more than 64 KiB of shared memory, which every GPU has.
LARGE, TALL = Shape(128, 128, 2, 4, 4), Shape(128, 64, 2, 4, 4)
SMALL, FLAT = Shape(64, 64, 2, 8, 4), Shape(16, 64, 1, 8, 4)


def by_tensor_cores(module: Module, product: Sums, kind: str, shape: Shape, pieces: Dim) -> None:
    """`kind` is a type of mma.cuh. The terms are split into `pieces`, each with its own blocks."""
    for header in ("mma", "gemm/fragments", "gemm/loaders", "gemm/tensor_core"):
        module.include(header)
    if module.arch < 80:  # Loads wait in registers, which have room for one stage.
        shape = shape._replace(stages=2)
    in_pieces(module, product.flat, pieces, partial(_multiply, module, kind, shape))


def _multiply(module: Module, kind: str, shape: Shape, product: Sums, piece: Sym) -> None:
    (row,), (term,), column = product.rows, product.depth, product.column
    function = CudaFunction()
    downs, acrosses = ceil_div(row.extent, shape.rows), ceil_div(column.extent, shape.columns)
    # Neighbouring blocks go the shorter way, so that what they all read stays in the cache.
    rest, tile = function.split("idx(blockIdx.x)", downs * acrosses)
    function.locate(rest, (piece, *product.batch))
    by_columns, by_rows = function.split(tile, downs), function.split(tile, acrosses)
    is_wide = function.dim(1 * (downs <= acrosses))
    down = f"{is_wide} ? {by_columns[1]} : {by_rows[0]}"
    across = f"{is_wide} ? {by_columns[0]} : {by_rows[1]}"
    feeds, items = [], items_in_chunk(kind)
    for operand, line, lines in ((product.a, row, shape.rows), (product.b, column, shape.columns)):
        most = items * min(shape.width, lines * shape.width // _THREADS)
        run = run_of(operand, term, best_length(operand, term, items, most))
        feeds.append(feed(function, run, line, kind, may_copy=module.arch >= 80))
    _write(function, product)
    arguments = [down, across, span_of(function, piece, shape.steps(product, kind)), *feeds]
    form = ", ".join(map(str, (kind, *shape)))
    function.line(f"multiply_on_tensor_cores<{form}>({', '.join(arguments)}, write);")
    shared = shape.stages * (shape.rows + shape.columns) * shape.width * CHUNK_BYTES
    grid = shape.tiles(product) * piece.extent, _THREADS, _THREADS
    module.run(module.define("mma", function, *grid, shared=shared, resident=_RESIDENT))


def _write(function: CudaFunction, product: Sums) -> None:
    column, dtype = product.column, product.dtype
    arguments = f"idx row, idx pack, const Pack<{c_type(dtype)}> produced"

    def take() -> None:
        function.known[result(dtype)] = f"produced.at[{function.known[column]} & 3]"

    with function.block(f"auto write = [&]({arguments})", "};"):
        function.bind(product.rows[0], "row")
        sweep = Sweep(function, (column,), roots_of(product.stores), product.stores)
        if sweep.steps != column.extent:
            sweep.write("pack", None, take)
            return
        function.line("#pragma unroll")
        with function.block("for (int n = 0; n < 4; ++n)"):
            sweep.write("4 * pack + n", None, take)
