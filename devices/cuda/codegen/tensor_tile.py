"""Products on tensor cores. The kernel is in tensor_tile.cuh; this fills in its operands."""

from functools import partial
from typing import NamedTuple

from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.halves import DTYPES, stored_bits
from devices.cuda.codegen.module import Module, count
from devices.cuda.codegen.packs import Sweep, roots_of
from devices.cuda.codegen.runs import CHUNK_BYTES, Run, best_length, run_of
from devices.cuda.codegen.scalars import c_type
from devices.cuda.codegen.sums import Operand, Sums, in_pieces
from devices.kernel.dtypes import BOOL, F32
from devices.kernel.expr import Expr, index, result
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
        return ceil_div(count(product.depth), self.width * _in_chunk(kind))


# None takes more than 64 KiB of shared memory, which every GPU has.
LARGE, TALL = Shape(128, 128, 2, 4, 4), Shape(128, 64, 2, 4, 4)
SMALL, FLAT = Shape(64, 64, 2, 8, 4), Shape(16, 64, 1, 8, 4)


def by_tensor_cores(module: Module, product: Sums, kind: str, shape: Shape, pieces: Dim) -> None:
    """`kind` is a type of mma.cuh. The terms are split into `pieces`, each with its own blocks."""
    for header in ("mma", "runs", "tensor_tile"):
        module.include(header)
    if module.arch < 80:  # Loads wait in registers, which have room for one stage.
        shape = shape._replace(stages=2)
    in_pieces(module, product.flat, pieces, partial(_multiply, module, kind, shape))


def _in_chunk(kind: str) -> int:
    return 8 if kind in DTYPES else 4 if kind == "TF32" else 16


def _multiply(module: Module, kind: str, shape: Shape, product: Sums, piece: Sym) -> None:
    (row,), (term,), column = product.rows, product.depth, product.column
    function = CudaFunction()
    downs, acrosses = ceil_div(row.extent, shape.rows), ceil_div(column.extent, shape.columns)
    # Neighbouring blocks go the shorter way, so that what they all read stays in the cache.
    rest, tile = function.split("idx(blockIdx.x)", downs * acrosses)
    function.locate(rest, (piece, *product.batch))
    by_columns, by_rows = function.split(tile, downs), function.split(tile, acrosses)
    is_wide = function.dim(1 * (downs <= acrosses))
    sides = (
        ("left", product.a, row, shape.rows, f"{is_wide} ? {by_columns[1]} : {by_rows[0]}"),
        ("right", product.b, column, shape.columns, f"{is_wide} ? {by_columns[0]} : {by_rows[1]}"),
    )
    for name, operand, line, lines, place in sides:
        items = _in_chunk(kind)
        most = items * min(shape.width, lines * shape.width // _THREADS)
        run = run_of(operand, term, best_length(operand, term, items, most))
        words = _feed(function, name, run, line, kind, module.arch >= 80)
        sizes = f"{place}, {function.dim(line.extent)}, {function.dim(run.counter.extent)}"
        form = f"{lines}, {shape.width}, {run.length // items}, {words}"
        function.line(f"auto {name} = feeder<{form}>({sizes}, fetch_{name}, decode_{name});")
    _write(function, product)
    steps, number = shape.steps(product, kind), function.dim(piece)
    each, last = function.dim(ceil_div(steps, piece.extent)), function.dim(steps)
    span = f"{number} * {each}, least<idx>(({number} + 1) * {each}, {last})"
    form = ", ".join(map(str, (kind, *shape)))
    function.line(f"multiply_on_tensor_cores<{form}>({span}, left, right, write);")
    shared = shape.stages * (shape.rows + shape.columns) * shape.width * CHUNK_BYTES
    grid = shape.tiles(product) * piece.extent, _THREADS, _THREADS
    module.run(module.define("mma", function, *grid, shared=shared, resident=_RESIDENT))


def _feed(function: CudaFunction, name: str, run: Run, line: Sym, kind: str, copies: bool) -> int:
    """Writes an operand's two lambdas, and gives how many words pass between them."""
    items = [_as_stored(element, kind) for element in run.elements]
    is_stored = len(run.loads) == 1 and run.loads[0].items == items
    fill = _fill(function, run.operand)
    arguments = "idx line, idx run, bool exists"

    def wanted() -> str:
        function.bind(line, "line")
        function.bind(run.counter, "run")
        return f"exists && {function.value(index(run.inside).cast(BOOL))}"

    with function.block(f"auto fetch_{name} = [&](u32* raw, Chunk* to, {arguments})", "};"):
        condition = wanted()
        if is_stored and copies:
            element = function.element(items[0].attr, items[0].dims[0])
            aligned = "true" if run.operand.packed else f"is_aligned(b{items[0].attr})"
            function.line(f"copy_chunk(to, &{element}, {condition}, {aligned}, {fill});")
        else:
            with function.block(f"if ({condition})"):
                run.fetch(function)
    with function.block(f"auto decode_{name} = [&](u32* raw, Chunk* made, {arguments})", "};"):
        if is_stored and copies:
            return 0
        in_word = _in_chunk(kind) // 4
        places = [f"made[{n // 4}].at[{n % 4}]" for n in range(run.length // in_word)]
        if run.operand.fill is not None:
            function.line(f"{' = '.join(places)} = {fill};")
        with function.block(f"if ({wanted()})"):
            run.recall(function)
            for n, place in enumerate(places):
                held = run.elements[n * in_word : (n + 1) * in_word]
                word = f"raw[{n}]" if is_stored else _word(function, held, kind)
                function.line(f"{place} = {word};")
    return max(run.words, 1)


def _as_stored(element: Expr, kind: str) -> Expr:
    """The load of an element that memory has in this kind, or else the element."""
    stored = stored_bits(element)
    return stored[1] if stored and stored[0] == kind else element


def _fill(function: CudaFunction, operand: Operand) -> str:
    """Only bytes have one."""
    return "0" if operand.fill is None else f"0x01010101u * u8({function.value(operand.fill)})"


def _word(function: CudaFunction, elements: list[Expr], kind: str) -> str:
    items = [_as_stored(element, kind) for element in elements]
    if kind in DTYPES and any(item.dtype == F32 for item in items):
        return f"{kind}::pair({', '.join(map(function.value, elements))})"
    words = (f"word_of({function.value(item)})" for item in items)
    return " | ".join(f"{word} << {32 // len(items) * n}" for n, word in enumerate(words))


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
