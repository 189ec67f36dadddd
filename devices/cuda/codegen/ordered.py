"""Kernels in which order matters: scan, stable sort, and scatter. All are deterministic."""

from devices.cuda.codegen.code import KernelStep
from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.loops import (
    THREADS,
    RowGroups,
    combiner,
    is_cut,
    is_strided,
    lanes_for,
    loops,
    pieces_of,
)
from devices.cuda.codegen.module import Module, count, given
from devices.cuda.codegen.scalars import c_type, operation
from devices.kernel.dtypes import I64, U32, U64
from devices.kernel.expr import Expr, Rewriter, load, neutral
from devices.kernel.kernels import Counters, Loops, Scan, Scatter, Sort, Store
from devices.kernel.symbolic import (
    Dim,
    Sym,
    ceil_div,
    flatten,
    larger,
    smaller,
    symbol,
    total,
    var,
)

# A sort first orders runs of this length by counting, and then merges runs in pairs.
_FIRST_RUN = 256
_MOST_MERGES = 28
# A round of selection keeps the best of each piece, whose keys a group holds in its registers.
_KEYS_A_LANE, _PIECE, _MOST_ROUNDS = 16, 4096, 4
# The arguments that differ between the launches of one function.
_LEFT, _IS_FIRST, _CANDIDATES, _FROM, _TO = map(
    symbol, ("passes left", "is first round", "candidates", "read from", "written to")
)


def scan(module: Module, body: Scan) -> None:
    """Rows that are cut take two launches: the fold of each piece, and the scans from those."""
    rows, length, dtype = body.rows, body.along.extent, body.value.dtype
    cut = is_cut(rows, length)
    if cut != 1:
        lanes = lanes_for(rows, length, is_strided([body.value], (body.along,)), 1)
        _scan_part(RowGroups(module, rows, lanes), body, 0, length, None, 1 - cut)
    if cut == 0:
        return
    piece = pieces_of(rows, length)
    pieces, span = (*rows, piece), ceil_div(length, piece.extent)
    parts = module.temporary(dtype, count(pieces) * cut)
    start, step, other = piece * span, var("step", span), var("other piece", piece.extent)

    def fold(counter: Sym, counts: Dim, item: Expr) -> Expr:
        item = Expr.apply("when", counts, item, neutral(body.kind, dtype))
        return Expr("fold", dtype, (item,), (counter,), body.kind)

    groups = RowGroups(module, pieces, THREADS)
    item = Rewriter({body.along: start + step}).expr(body.value)
    part = groups.function.value(fold(step, start + step < length, item))
    groups.function.stored.add(parts)
    place = groups.function.element(parts, _position(pieces))
    groups.function.line(f"if (lane == 0) {place} = {part};")
    groups.run("pieces", cut)

    carry = fold(other, other < piece, load(parts, dtype, _position((*rows, other))))
    stop = smaller(start + span, length)
    _scan_part(RowGroups(module, pieces, THREADS), body, start, stop, carry, cut)


def _scan_part(
    groups: RowGroups, body: Scan, start: Dim, stop: Dim, carry: Expr | None, enabled: Dim
) -> None:
    function, along, dtype = groups.function, (body.along,), body.value.dtype
    nothing = function.value(neutral(body.kind, dtype))
    before = nothing if carry is None else function.value(carry)
    function.group_fold = None
    with function.closure("read", along):
        function.line(f"return {function.value(body.value)};")
    with function.closure("write", along, produced=dtype):
        function.store(body.stores)
    function.line(
        f"group_scan<{c_type(dtype)}>({function.dim(start)}, {function.dim(stop)}, lanes, "
        f"{nothing}, {before}, read, write, {combiner(body.kind, dtype)});"
    )
    groups.run("scan", enabled)


def _position(counters: Counters) -> Dim:
    return flatten(counters, [counter.extent for counter in counters])


def sort(module: Module, body: Sort) -> None:
    if body.kept is None:
        _sort_all(module, body)
    elif body.kept != 0:
        _sort_best(module, body, body.kept)


def _sort_all(module: Module, body: Sort) -> int:
    """Gives the slot of the keys, which stay in their first order."""
    counters = (*body.rows, body.along)
    length, size = body.along.extent, count(counters)
    keys = module.temporary(body.key.dtype, size)
    loops(module, Loops(counters, (Store(keys, _position(counters), body.key),)))
    # Each pass writes to the other buffer, and the last must write to `out`.
    spare = module.temporary(I64, size * (length > _FIRST_RUN))
    function = CudaFunction()
    function.slots.add(keys)
    _alternate(function, body.out, spare)
    with function.block("auto write = [&](idx row, idx place, idx position)", "};"):
        function.line(f"to[row * {function.dim(length)} + place] = position;")
    _merge(module, function, f"b{keys}", body.descending, count(body.rows), length, length)
    return keys


def _sort_best(module: Module, body: Sort, kept: Dim) -> None:
    """Rounds of selection leave few candidates, in their first order. Only those are sorted."""
    rows, each = count(body.rows), smaller(kept, _PIECE)
    lengths = [body.along.extent]
    for _ in range(_MOST_ROUNDS):
        lengths.append(ceil_div(lengths[-1], _PIECE) * each)
    repeats = [(left > larger(kept, _FIRST_RUN)) * (4 * kept <= _PIECE) for left in lengths[1:-1]]
    # The rounds write to the two halves of these in turn.
    halves, size = [0, rows * lengths[1]], rows * (lengths[1] + lengths[2] * repeats[0])
    keys = module.temporary(U64 if body.key.dtype.itemsize == 8 else U32, size)
    positions = module.temporary(I64, size)
    step = _selection(module, body, each, keys, positions)
    length, start = lengths[0], halves[1]
    for n, needed in enumerate([1, *repeats]):
        source, target = halves[1 - n % 2], halves[n % 2]
        values = {_IS_FIRST: int(n == 0), _CANDIDATES: lengths[n], _FROM: source, _TO: target}
        module.run(given(step, values), needed * (kept > 0))
        length += needed * (lengths[n + 1] - lengths[n])
        start += needed * (target - source)

    # As atoms, these are worked out by the host.
    length, start = (Sym("max", 0, x) if isinstance(x, Sym) else x for x in (length, start))
    spares = [module.temporary(I64, rows * length * (length > _FIRST_RUN)) for _ in range(2)]
    function = CudaFunction()
    function.slots |= {keys, positions, body.out}
    function.stored.add(body.out)
    _alternate(function, *spares)
    at, pitch = function.dim(start), function.dim(length)
    with function.block("auto write = [&](idx row, idx place, idx position)", "};"):
        function.line(f"if ({function.dim(_LEFT)}) to[row * {pitch} + place] = position;")
        found = f"b{positions}[{at} + row * {pitch} + position]"
        function.line(f"else b{body.out}[row * {function.dim(kept)} + place] = {found};")
    _merge(module, function, f"b{keys} + {at}", False, rows, length, kept)


def _selection(module: Module, body: Sort, each: Dim, keys: int, positions: int) -> KernelStep:
    """A round, which keeps `each` of every piece. The first computes the keys."""
    piece = var("piece of row", ceil_div(_CANDIDATES, _PIECE))
    lanes = ceil_div(smaller(_CANDIDATES, _PIECE), _KEYS_A_LANE)
    groups = RowGroups(module, (*body.rows, piece), lanes)
    module.include("sort")
    function = groups.function
    function.group_fold = None
    function.slots |= {keys, positions}
    function.stored |= {keys, positions}
    is_first, length = function.dim(_IS_FIRST), function.dim(_CANDIDATES)
    source = function.dim(_FROM + _position(body.rows) * _CANDIDATES)
    target = function.dim(_TO + _position((*body.rows, piece)) * each)
    with function.closure("own_key", (body.along,)):
        key = function.value(body.key)
        function.line(f"return ordered_bits<{str(body.descending).lower()}>({key});")
    with function.block("auto read = [&](idx n)", "};"):
        function.line(f"return {is_first} ? own_key(n) : b{keys}[{source} + n];")
    with function.block("auto keep = [&](int place, idx n, auto key)", "};"):
        function.line(f"b{keys}[{target} + place] = key;")
        position = f"{is_first} || n >= {length} ? n : b{positions}[{source} + n]"
        function.line(f"b{positions}[{target} + place] = {position};")
    sizes = f"{function.dim(piece * _PIECE)}, {length}, {function.dim(each)}"
    function.line(f"select_least<{_KEYS_A_LANE}>({sizes}, lanes, read, keep);")
    return groups.define("select")


def _alternate(function: CudaFunction, last: int, other: int) -> None:
    """Declares `from` and `to`, which change places with each pass."""
    function.slots |= {last, other}
    function.stored |= {last, other}
    function.line(f"const bool odd = {function.dim(_LEFT)} & 1;")
    function.line(f"i64 *from = odd ? b{last} : b{other}, *to = odd ? b{other} : b{last};")


def _merge(
    module: Module,
    function: CudaFunction,
    keys: str,
    descending: bool,
    rows: Dim,
    length: Dim,
    kept: Dim,
) -> None:
    """Finishes a function that has `from` and `write`, and runs it once for each pass."""
    module.include("groups")
    module.include("sort")
    widths, width = [_FIRST_RUN << n for n in range(_MOST_MERGES)], symbol("run width")
    merges = total(1 * (length > run) for run in widths)
    sizes = ", ".join(map(function.dim, (rows * length, length, kept, width)))
    order = f"{str(descending).lower()}, {_FIRST_RUN}"
    function.line(f"sort_pass<{order}>({sizes}, {keys}, from, write);")
    step = module.define("sort", function, ceil_div(rows * length, THREADS), THREADS, THREADS)
    module.run(given(step, {width: 0, _LEFT: merges}))
    for done, run in enumerate(widths, 1):
        if (needed := 1 * (length > run)) != 0:
            module.run(given(step, {width: run, _LEFT: merges - done}), needed)


def scatter(module: Module, body: Scatter) -> None:
    """Sorts the updates by row. The first thread of a row then applies all of them, in order."""
    if body.distinct:
        _scatter_distinct(module, body)
        return
    updates: Dim = body.update.extent
    order = module.temporary(I64, updates)
    rows = _sort_all(module, Sort((), body.update, body.row, False, order))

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
