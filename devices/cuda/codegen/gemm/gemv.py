"""Products of a few rows by packed weights. The kernels are in gemv.cuh and gemv_mma.cuh."""

from functools import partial
from itertools import groupby
from typing import NamedTuple

from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.gemm.fragments import Run, best_length, run_of
from devices.cuda.codegen.gemm.loaders import feed, items_in_chunk
from devices.cuda.codegen.gemm.problem import Sums, in_pieces, span_of
from devices.cuda.codegen.module import Module, count
from devices.cuda.codegen.scalars import c_type
from devices.kernel.dtypes import F32, DType
from devices.kernel.expr import Expr
from devices.kernel.symbolic import Sym, ceil_div, estimate

# As in the kernels.
_MOST_WARPS, _RUNS_A_WARP = 8, 8
# A thread holds a run of each of its rows in registers, and two of each of its columns.
_LONGEST_RUN, _MOST_HELD, _HELD_BY_TWO_BLOCKS = 64, 128, 80
# With fewer blocks than a large GPU has multiprocessors, long sums are split among blocks too.
_ENOUGH_BLOCKS, _FEWEST_TURNS = 128, 4


class Shape(NamedTuple):
    """The rows and columns of a block."""

    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"{'mma ' * (self == ON_TENSOR_CORES)}vector {self.rows}x{self.columns}"


WIDE, THIN, SEVERAL, ON_TENSOR_CORES = Shape(1, 16), Shape(1, 4), Shape(4, 4), Shape(8, 16)


def by_vectors(module: Module, product: Sums, shape: Shape, kind: str | None = None) -> None:
    """With a `kind` of mma.cuh, the weights are the left operand of its instruction."""
    kernel = ("mma", "gemm/loaders", "gemm/gemv_mma") if kind else ("gemm/gemv",)
    for header in ("gemm/fragments", *kernel):
        module.include(header)
    product = product.flat
    (term,) = product.depth
    if kind:
        length = best_length(product.b, term, items_in_chunk(kind), 4 * items_in_chunk(kind))
    else:
        length = best_length(product.b, term, 1, min(_LONGEST_RUN, _MOST_HELD // shape.rows))
    a, b = run_of(product.a, term, length), run_of(product.b, term, length)
    blocks = estimate(count(product.batch) * ceil_div(product.column.extent, shape.columns))
    turns = estimate(b.counter.extent) // (_MOST_WARPS * _RUNS_A_WARP)
    pieces = max(min(_ENOUGH_BLOCKS // max(blocks, 1), turns // _FEWEST_TURNS), 1)
    in_pieces(module, product, pieces, partial(_multiply, module, shape, kind, a, b))


def _multiply(
    module: Module, shape: Shape, kind: str | None, a: Run, b: Run, product: Sums, piece: Sym
) -> None:
    (row,), column = product.rows, product.column
    function = CudaFunction()
    downs, acrosses = ceil_div(row.extent, shape.rows), ceil_div(column.extent, shape.columns)
    rest, down = function.split("idx(blockIdx.x)", downs)
    rest, across = function.split(rest, acrosses)
    function.locate(rest, (piece, *product.batch))
    with function.closure("write", (row,), (column,), produced=product.dtype):
        function.store(product.stores)
    place = f"{down}, {across}, {span_of(function, piece, b.counter.extent)}"
    if kind:
        feeds = (feed(function, run, line, kind, False) for run, line in ((a, row), (b, column)))
        operands = ", ".join(feeds)
        function.line(f"multiply_vectors_on_tensor_cores<{kind}>({place}, {operands}, write);")
        held = a.words + 8 * b.words
    else:
        _write_operands(function, a, b, product)
        form = f"{c_type(product.dtype)}, {shape.rows}, {shape.columns // 4}, {b.length}"
        sizes = f"{function.dim(row.extent)}, {function.dim(column.extent)}"
        call = f"multiply_vectors<{form}, {max(b.words, 1)}>"
        function.line(f"{call}({place}, {sizes}, read, fetch, add, write);")
        held = shape.rows * b.length + 2 * shape.columns // 4 * b.words
    blocks = piece.extent * count(product.batch) * downs * acrosses
    warps = ceil_div(estimate(b.counter.extent), estimate(piece.extent) * _RUNS_A_WARP)
    threads = 32 * min(estimate(warps), _MOST_WARPS), 32 * _MOST_WARPS
    held += b.length * b.looks_up
    resident = 2 if held <= _HELD_BY_TWO_BLOCKS else 1
    module.run(module.define("vector", function, blocks, *threads, resident=resident))


def _write_operands(function: CudaFunction, a: Run, b: Run, product: Sums) -> None:
    name = c_type(product.dtype)

    def bind(line: Sym) -> None:
        function.bind(line, "line")
        function.bind(b.counter, "run")

    with function.block(f"auto read = [&]({name}* x, idx line, idx run)", "};"):
        bind(product.rows[0])
        function.line(f"u32 raw[{max(a.words, 1)}];")
        with function.block("auto load = [&](bool aligned)", "};"):
            a.fetch(function)
        function.line(f"if ({a.alignment(function)}) load(true); else load(false);")
        a.recall(function)
        for n, element in enumerate(a.elements):
            function.line(f"x[{n}] = {function.value(element)};")
    with function.block("auto fetch = [&](u32* raw, idx line, idx run, bool aligned)", "};"):
        bind(product.column)
        b.fetch(function)
    arguments = f"{name}& sum, const {name}* x, const u32* raw, idx line, idx run"
    with function.block(f"auto add = [&]({arguments})", "};"):
        bind(product.column)
        b.recall(function)
        _add_products(function, b.elements, product.dtype)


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
