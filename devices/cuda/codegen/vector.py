"""Products of a few rows by packed weights. The kernel is in vector.cuh."""

from functools import partial
from itertools import groupby
from typing import NamedTuple

from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.module import Module, count
from devices.cuda.codegen.runs import Run, best_length, run_of
from devices.cuda.codegen.scalars import c_type
from devices.cuda.codegen.sums import Sums, in_pieces
from devices.kernel.dtypes import F32, DType
from devices.kernel.expr import Expr
from devices.kernel.symbolic import Dim, Sym, ceil_div, estimate, larger, smaller

# As in vector.cuh.
_MOST_WARPS, _RUNS_A_WARP = 8, 8
# A thread holds a run of each row in registers.
_LONGEST_RUN, _MOST_HELD, _HELD_BY_TWO_BLOCKS = 64, 128, 80
# With fewer blocks than a large GPU has multiprocessors, long sums are split among blocks too.
_ENOUGH_BLOCKS, _FEWEST_TURNS = 128, 4


class Shape(NamedTuple):
    """The rows and columns of a block."""

    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"vector {self.rows}x{self.columns}"


WIDE, THIN, SEVERAL = Shape(1, 16), Shape(1, 4), Shape(4, 4)


def by_vectors(module: Module, product: Sums, shape: Shape) -> None:
    for header in ("runs", "vector"):
        module.include(header)
    product = product.flat
    (term,) = product.depth
    length = best_length(product.b, term, 1, min(_LONGEST_RUN, _MOST_HELD // shape.rows))
    a, b = run_of(product.a, term, length), run_of(product.b, term, length)
    blocks = count(product.batch) * ceil_div(product.column.extent, shape.columns)
    turns = b.counter.extent // (_MOST_WARPS * _RUNS_A_WARP)
    pieces = larger(smaller(_ENOUGH_BLOCKS // estimate(blocks), turns // _FEWEST_TURNS), 1)
    in_pieces(module, product, pieces, partial(_multiply, module, shape, a, b))


def _multiply(module: Module, shape: Shape, a: Run, b: Run, product: Sums, piece: Sym) -> None:
    (row,), column, name = product.rows, product.column, c_type(product.dtype)
    function = CudaFunction()
    downs, acrosses = ceil_div(row.extent, shape.rows), ceil_div(column.extent, shape.columns)
    rest, down = function.split("idx(blockIdx.x)", downs)
    rest, across = function.split(rest, acrosses)
    function.locate(rest, (piece, *product.batch))

    def bind(line: Sym) -> None:
        function.bind(line, "line")
        function.bind(b.counter, "run")

    with function.block(f"auto read = [&]({name}* x, idx line, idx run)", "};"):
        bind(row)
        function.line(f"u32 raw[{max(a.words, 1)}];")
        a.fetch(function)
        a.recall(function)
        for n, element in enumerate(a.elements):
            function.line(f"x[{n}] = {function.value(element)};")
    with function.block("auto fetch = [&](u32* raw, idx line, idx run)", "};"):
        bind(column)
        b.fetch(function)
    arguments = f"{name}& sum, const {name}* x, const u32* raw, idx line, idx run"
    with function.block(f"auto add = [&]({arguments})", "};"):
        bind(column)
        b.recall(function)
        _add_products(function, b.elements, product.dtype)
    with function.closure("write", (row,), (column,), produced=product.dtype):
        function.store(product.stores)

    runs: Dim = b.counter.extent
    each, number = ceil_div(runs, piece.extent), function.dim(piece)
    span = f"{number} * {function.dim(each)}"
    span += f", least<idx>(({number} + 1) * {function.dim(each)}, {function.dim(runs)})"
    form = f"{name}, {shape.rows}, {shape.columns // 4}, {b.length}, {max(b.words, 1)}"
    sizes = f"{down}, {across}, {function.dim(row.extent)}, {function.dim(column.extent)}"
    function.line(f"multiply_vectors<{form}>({sizes}, {span}, read, fetch, add, write);")
    blocks = piece.extent * count(product.batch) * downs * acrosses
    threads = 32 * min(ceil_div(estimate(each), _RUNS_A_WARP), _MOST_WARPS)
    held = shape.rows * b.length + 2 * shape.columns // 4 * b.words
    resident = 2 if held <= _HELD_BY_TWO_BLOCKS else 1
    module.run(
        module.define("vector", function, blocks, threads, 32 * _MOST_WARPS, resident=resident)
    )


def _add_products(function: CudaFunction, weights: list[Expr], dtype: DType) -> None:
    """Neighbours that share a scale are summed before it is applied."""

    def scale_of(n: int) -> Expr | None:
        return weights[n].args[1] if weights[n].op == "mul" and dtype == F32 else None

    def add(total: str, a: str, b: Expr) -> None:
        function.line(f"{total} = multiply_add({a}, {function.value(b.cast(dtype))}, {total});")

    for scale, group in groupby(range(len(weights)), scale_of):
        total = "sum" if scale is None else function.variable(dtype, "0")
        for n in group:
            add(total, f"x[{n}]", weights[n] if scale is None else weights[n].args[0])
        if scale is not None:
            add("sum", total, scale)
