"""A stable merge sort, and top-k by selection."""

from devices.cuda.codegen.code import KernelStep
from devices.cuda.codegen.elementwise.loops import RowGroups, loops
from devices.cuda.codegen.function import CudaFunction, template_arguments
from devices.cuda.codegen.module import THREADS, Module, count, position_of, with_sizes
from devices.kernel.dtypes import I64, U32, U64
from devices.kernel.kernels import Loops, Sort, Store
from devices.kernel.symbolic import Dim, Sym, ceil_div, larger, smaller, symbol, total, var

# A sort first orders runs of this length by counting, and then merges runs in pairs.
_FIRST_RUN = 256
_MOST_MERGES = 28
# A round of selection keeps the best of each piece, whose keys a group holds in its registers.
_KEYS_A_LANE, _PIECE, _MOST_ROUNDS = 16, 4096, 4
# The arguments that differ between the launches of one function.
_LEFT, _IS_FIRST, _CANDIDATES, _FROM, _TO = map(
    symbol, ("passes left", "is first round", "candidates", "read from", "written to")
)


def sort(module: Module, body: Sort) -> None:
    if body.kept is None:
        sort_all(module, body)
    elif body.kept != 0:
        _sort_best(module, body, body.kept)


def sort_all(module: Module, body: Sort) -> int:
    """Gives the slot of the keys, which stay in their first order."""
    counters = (*body.rows, body.along)
    length, size = body.along.extent, count(counters)
    keys = module.temporary(body.key.dtype, size)
    loops(module, Loops(counters, (Store(keys, position_of(counters), body.key),)))
    # Each pass writes to the other buffer, and the last must write to `out`.
    spare = module.temporary(I64, size * (length > _FIRST_RUN))
    function = CudaFunction()
    _alternate(function, body.out, spare)
    with function.lambda_("write", "idx row, idx place, idx position"):
        function.line(f"to[row * {function.dim(length)} + place] = position;")
    _merge(
        module, function, function.buffer(keys), body.descending, count(body.rows), length, length
    )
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
        module.run(with_sizes(step, values), needed * (kept > 0))
        length += needed * (lengths[n + 1] - lengths[n])
        start += needed * (target - source)

    # As atoms, these are worked out by the host.
    length, start = (Sym("max", 0, x) if isinstance(x, Sym) else x for x in (length, start))
    spares = [module.temporary(I64, rows * length * (length > _FIRST_RUN)) for _ in range(2)]
    function = CudaFunction()
    _alternate(function, *spares)
    at, pitch = function.dim(start), function.dim(length)
    with function.lambda_("write", "idx row, idx place, idx position"):
        function.line(f"if ({function.dim(_LEFT)}) to[row * {pitch} + place] = position;")
        found = f"{function.buffer(positions)}[{at} + row * {pitch} + position]"
        out = function.buffer(body.out, stored=True)
        function.line(f"else {out}[row * {function.dim(kept)} + place] = {found};")
    _merge(module, function, f"{function.buffer(keys)} + {at}", False, rows, length, kept)


def _selection(module: Module, body: Sort, each: Dim, keys: int, positions: int) -> KernelStep:
    """A round, which keeps `each` of every piece. The first computes the keys."""
    piece = var("piece of row", ceil_div(_CANDIDATES, _PIECE))
    lanes = ceil_div(smaller(_CANDIDATES, _PIECE), _KEYS_A_LANE)
    groups = RowGroups(module, (*body.rows, piece), lanes)
    module.include("elementwise/sort")
    function = groups.function
    function.group_reduce = None
    function.slots |= {keys: True, positions: True}
    is_first, length = function.dim(_IS_FIRST), function.dim(_CANDIDATES)
    source = function.dim(_FROM + position_of(body.rows) * _CANDIDATES)
    target = function.dim(_TO + position_of((*body.rows, piece)) * each)
    with function.closure("own_key", (body.along,)):
        key = function.value(body.key)
        function.line(f"return ordered_bits<{template_arguments(body.descending)}>({key});")
    with function.lambda_("read", "idx n"):
        function.line(f"return {is_first} ? own_key(n) : b{keys}[{source} + n];")
    with function.lambda_("keep", "int place, idx n, auto key"):
        function.line(f"b{keys}[{target} + place] = key;")
        position = f"{is_first} || n >= {length} ? n : b{positions}[{source} + n]"
        function.line(f"b{positions}[{target} + place] = {position};")
    sizes = f"{function.dim(piece * _PIECE)}, {length}, {function.dim(each)}"
    function.line(f"select_least<{_KEYS_A_LANE}>({sizes}, lanes, read, keep);")
    return groups.define("select")


def _alternate(function: CudaFunction, last: int, other: int) -> None:
    """Declares `from` and `to`, which change places with each pass."""
    function.slots |= {last: True, other: True}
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
    module.include("elementwise/reduce", "elementwise/sort")
    widths, width = [_FIRST_RUN << n for n in range(_MOST_MERGES)], symbol("run width")
    merges = total(1 * (length > run) for run in widths)
    sizes = ", ".join(map(function.dim, (rows * length, length, kept, width)))
    order = template_arguments(descending, _FIRST_RUN)
    function.line(f"sort_pass<{order}>({sizes}, {keys}, from, write);")
    step = module.define("sort", function, ceil_div(rows * length, THREADS))
    module.run(with_sizes(step, {width: 0, _LEFT: merges}))
    for done, run in enumerate(widths, 1):
        if (needed := 1 * (length > run)) != 0:
            module.run(with_sizes(step, {width: run, _LEFT: merges - done}), needed)
