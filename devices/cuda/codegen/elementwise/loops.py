"""Maps, and folds along rows.

A map gives each thread up to four neighbouring elements. With folds, each row goes to a group of
1 to 512 threads; the size of the group is an argument, so one function serves every shape. A few
long rows are cut into pieces, each with a block, and a later launch folds the pieces' results. No
order depends on which block runs first, so results repeat.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

from devices.cuda.codegen.code import KernelStep
from devices.cuda.codegen.function import CudaFunction, certain_parts, counters_of
from devices.cuda.codegen.module import Module, count
from devices.cuda.codegen.scalars import c_type, operation
from devices.cuda.codegen.vectorise import PACK, Sweep, roots_of
from devices.kernel.dtypes import DType
from devices.kernel.expr import Expr, load, neutral, walk
from devices.kernel.kernels import Counters, Loops, Store
from devices.kernel.symbolic import (
    NO_VARS,
    Dim,
    Sym,
    ceil_div,
    flatten,
    larger,
    smaller,
    stride_of,
    total,
    var,
)

THREADS, WARP, MOST_LANES = 256, 32, 512
_ROW_BLOCK = 128
# About how many threads it takes to keep a large GPU busy.
_ENOUGH_THREADS = 1 << 15
# Rows are cut into pieces if they are this few and this long. Shorter ones take less time on one
# block each than a second launch does.
_MOST_CUT_ROWS, _SHORTEST_CUT_ROW = 128, 1 << 15
_SHORTEST_PIECE, _MOST_PIECES = 4096, 1024


def loops(module: Module, body: Loops, enabled: Dim = 1) -> None:
    roots = roots_of(body.stores)
    folds = [expr for expr in walk(*roots) if expr.op == "fold"]
    if folds:
        _rows(module, body, folds, enabled)
        return
    function = CudaFunction()
    sweep = Sweep(function, body.counters, roots, body.stores)
    sweep.write("thread_index()", None)
    blocks = ceil_div(sweep.steps, THREADS)
    module.run(module.define("map", function, blocks, THREADS, THREADS), enabled)


def lanes_for(rows: Counters, length: Dim, strided: bool, per_lane: int) -> Dim:
    """`length` is the work in a row. If it is `strided`, neighbouring rows share memory."""
    wanted = larger(smaller(ceil_div(length, per_lane), WARP), length // (8 * per_lane))
    return smaller(wanted, ceil_div(_ENOUGH_THREADS, count(rows))) if strided else wanted


def is_cut(rows: Counters, length: Dim) -> Dim:
    """The condition that a group for each row would leave most of a GPU idle."""
    return (count(rows) <= _MOST_CUT_ROWS) * (length >= _SHORTEST_CUT_ROW)


def pieces_of(rows: Counters, length: Dim) -> Sym:
    """A counter over the pieces of a row that is cut."""
    pieces = smaller(ceil_div(length, _SHORTEST_PIECE), ceil_div(_MOST_PIECES, count(rows)))
    return var("piece of row", larger(pieces, 1))


class RowGroups:
    """Starts a function in which each `row` has `lanes` threads, numbered by `lane`."""

    def __init__(self, module: Module, rows: Counters, wanted: Dim) -> None:
        module.include("elementwise/reduce")
        powers = [1 << bit for bit in range(MOST_LANES.bit_length() - 1)]
        # The least power of two that is not below `wanted`. As an atom, the host computes it.
        lanes = 1 + total(power * (wanted > power) for power in powers)
        if isinstance(lanes, Sym):
            lanes = Sym("min", MOST_LANES, lanes)
        # A group of more than a warp meets at barriers, so it has a block to itself.
        threads = lanes + (lanes <= WARP) * (_ROW_BLOCK - lanes)
        self._module, self._threads = module, threads
        self._blocks = ceil_div(count(rows) * lanes, threads)

        self.function = function = CudaFunction()
        function.line(f"const int lanes = {function.dim(lanes)};")
        function.line("const int lane = threadIdx.x & (lanes - 1);")
        function.line("const idx row = uidx(thread_index()) / uidx(lanes);")
        function.line(f"if (row >= {function.dim(count(rows))}) return;")
        function.locate("row", rows)
        function.group_fold = partial(_group_fold, function)

    def define(self, label: str) -> KernelStep:
        return self._module.define(label, self.function, self._blocks, self._threads, MOST_LANES)

    def run(self, label: str, enabled: Dim = 1) -> None:
        self._module.run(self.define(label), enabled)


def combiner(kind: str, dtype: DType) -> str:
    """A lambda for a fold's operation."""
    name = c_type(dtype)
    return f"[]({name} a, {name} b) -> {name} {{ return {operation(kind, dtype, 'ab')}; }}"


def is_strided(values: Iterable[Expr], along: Counters) -> bool:
    """Whether nothing is read element after element as the last moving counter steps."""
    last = [counter for counter in along if counter.extent != 1][-1:]
    loads = [expr for expr in walk(*values) if expr.op == "load"]
    return not any(stride_of(load.dims[0], c) in (1, -1) for load in loads for c in last)


def _rows(module: Module, body: Loops, folds: Sequence[Expr], enabled: Dim) -> None:
    used = [n + 1 for n, c in enumerate(body.counters) if any(c in fold.vars for fold in folds)]
    split = max(used, default=0)
    rows, inner = body.counters[:split], body.counters[split:]
    length = reduce(larger, (count(counters_of(fold)) for fold in folds), count(inner))
    enabled = enabled * (count(inner) > 0)
    cut = is_cut(rows, length)
    if enabled * cut != 0:
        _CutRows(module, rows, length, enabled * cut).write(inner, body.stores)
    if cut != 1:
        strided = count(inner) == 1 and all(is_strided(f.args, counters_of(f)) for f in folds)
        groups = RowGroups(module, rows, lanes_for(rows, length, strided, PACK))
        roots = roots_of(body.stores)
        groups.function.hoist(roots)
        Sweep(groups.function, inner, roots, body.stores).write("lane", "lanes")
        groups.run("rows", enabled * (1 - cut))


class _CutRows:
    """A launch for each level of long folds that need one another, and a last for the stores."""

    def __init__(self, module: Module, rows: Counters, length: Dim, enabled: Dim) -> None:
        self._module, self._rows, self._enabled = module, rows, enabled
        self._piece = pieces_of(rows, length)
        #: For each fold that is done, the slot with the result of each piece.
        self._parts: dict[Expr, int] = {}

    def write(self, inner: Counters, stores: Sequence[Store]) -> None:
        roots = roots_of(stores)
        waiting = _long_folds(roots, frozenset(self._rows))
        while ready := [fold for fold in waiting if set(waiting).isdisjoint(walk(*fold.args))]:
            self._fold_pieces(ready)
            waiting = [fold for fold in waiting if fold not in ready]
        last = var(self._piece.name, 1) if count(inner) == 1 else self._piece
        groups, share = self._start(last, roots)
        groups.function.hoist(roots)
        Sweep(groups.function, inner, roots, stores).write(*share)
        groups.run("rows", self._enabled)

    def _fold_pieces(self, folds: Sequence[Expr]) -> None:
        groups, share = self._start(self._piece, folds)
        function, size = groups.function, count((*self._rows, self._piece)) * self._enabled
        for fold in folds:
            slot = self._parts[fold] = self._module.temporary(fold.dtype, size)
            function.hoist(fold.args, frozenset(counters_of(fold)))
            function.slots.add(slot)
            function.stored.add(slot)
            part = _group_fold(function, fold, *share)
            function.line(f"if (lane == 0) b{slot}[row] = {part};")
        groups.run("pieces", self._enabled)

    def _start(self, piece: Sym, roots: Sequence[Expr]) -> tuple[RowGroups, tuple[str, str]]:
        """A function that knows the folds that are done, and its threads' start and step."""
        groups = RowGroups(self._module, (*self._rows, piece), THREADS)
        function, pieces = groups.function, self._piece.extent
        first = flatten(self._rows, [row.extent for row in self._rows]) * pieces
        other = var("other piece", pieces)
        for fold in walk(*roots):
            if fold in self._parts:
                part = load(self._parts[fold], fold.dtype, first + other)
                whole = Expr("fold", fold.dtype, (part,), (other,), fold.attr)
                function.known[fold] = function.value(whole)
        start = f"{function.dim(piece)} * lanes + lane"
        return groups, (start, f"{function.dim(piece.extent)} * lanes")


def _long_folds(roots: Sequence[Expr], rows: frozenset[Sym]) -> list[Expr]:
    """The folds that every row computes just once, whatever its data, and that may be long."""
    seen: dict[tuple[Expr, frozenset[Sym]], None] = {}
    pending = [(root, NO_VARS) for root in roots]
    while pending:
        expr, hidden = item = pending.pop()
        if item not in seen:
            seen[item] = None
            if expr.op == "fold":
                pending.append((expr.args[0], hidden | frozenset(counters_of(expr))))
            pending += [(part, hidden) for part in certain_parts(expr)]
    folds = {e: None for e, hidden in seen if e.op == "fold" and e.vars <= rows - hidden}
    return [fold for fold in folds if (count(counters_of(fold)) > _SHORTEST_PIECE) != 0]


def _group_fold(
    function: CudaFunction, fold: Expr, start: str = "lane", step: str = "lanes"
) -> str:
    """Folds the elements that the group's threads reach from `start` in steps of `step`."""
    part = function.variable(fold.dtype, function.value(neutral(fold.attr, fold.dtype)))
    sweep = Sweep(function, counters_of(fold), fold.args, ())
    sweep.write(start, step, lambda: function.accumulate(part, fold))
    combine = combiner(fold.attr, fold.dtype)
    return function.let(c_type(fold.dtype), f"group_fold({part}, lanes, {combine})")
