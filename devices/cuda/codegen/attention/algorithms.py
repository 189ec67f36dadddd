"""Attention's candidates. The kernels are in headers; this fills in their operands.

Query heads that share a key/value head arrive as more rows of one batch, so they share its reads.
"""

from dataclasses import dataclass, replace
from functools import reduce

from devices.cuda.codegen.attention.masks import bounds_of
from devices.cuda.codegen.code import PLAIN
from devices.cuda.codegen.elementwise.loops import THREADS
from devices.cuda.codegen.function import CudaFunction
from devices.cuda.codegen.halves import stored_bits
from devices.cuda.codegen.module import Module, count
from devices.cuda.codegen.vectorise import PACK, Packs, roots_of, starts_at_multiples
from devices.kernel.dtypes import F32
from devices.kernel.expr import Expr, Rewriter, index, result, walk
from devices.kernel.kernels import Attention
from devices.kernel.symbolic import (
    Dim,
    Sym,
    ceil_div,
    estimate,
    flatten,
    larger,
    smaller,
    substitute,
    symbols_of,
    var,
)

_WARPS = 4
# The most queries for the kernel that keeps them in registers: to be chosen, and to be tried.
_FEW, _MOST_FEW = 8, 16
_MOST_SPLITS, _FEWEST_KEYS_A_SPLIT = 32, 128
_FLOATS_A_PART = 8


def attention(module: Module, body: Attention) -> None:
    depth, width, queries = estimate(body.d.extent), estimate(body.e.extent), body.m.extent
    if width == 0:
        return
    bounds, kind = bounds_of(body.score, body.n), _tensor_kind(module, body)
    if depth > 0 and (queries <= _MOST_FEW) != 0:
        with module.candidate("few queries", queries <= _MOST_FEW, queries <= _FEW):
            _few_queries(module, body)
    for tile in _tiles(kind, depth, width, module.arch) if kind and depth > 0 else ():
        usable = {16: queries <= 64, 64: 1, 128: queries > 64}[tile.rows]
        if usable != 0:
            with module.candidate(f"flash {tile.rows}", usable, int(tile.rows == 64)):
                _flash(module, body, tile)
    if bounds.starts or bounds.stops:
        with module.candidate("visible keys"):
            _plain(module, body, skips=True)
    with module.candidate(PLAIN):
        _plain(module, body, skips=False)


def _plain(module: Module, body: Attention, skips: bool) -> None:
    module.include("attention/online_softmax")
    module.include("attention/plain")
    depth, width = estimate(body.d.extent), estimate(body.e.extent)
    # Wide heads take fewer queries at a time, to stay within 48 KiB of shared memory.
    rows = 4 if max(depth, width) <= 128 else 2
    m, n, d, e = (body.m,), (body.n,), (body.d,), (body.e,)
    function, first, blocks = _start(body, rows * _WARPS)
    for name, groups, operand in (
        ("query", (m, d), body.query),
        ("key", (n, d), body.key),
        ("value", (n, e), body.value),
    ):
        with function.closure(name, *groups):
            function.line(f"return {function.value(operand)};")
    with function.closure("score", m, n, produced=F32):
        function.line(f"return {function.value(body.score)};")
    with function.closure("write", m, e, produced=F32):
        function.store(body.stores)
    queries, keys = function.dim(body.m.extent), function.dim(body.n.extent)
    span = f"Span{{0, {keys}}}"
    if skips:
        _define_visible(function, body)
        span = f"seen_by<{rows * _WARPS}>({first}, {queries}, visible).by_some"
    shape = _arguments(depth, width, rows, _WARPS, body.nan_to_zero)
    function.line(
        f"attend<{shape}>({first}, {queries}, {keys}, {span}, query, key, value, score, write);"
    )
    module.run(module.define("attention", function, blocks, 32 * _WARPS, 32 * _WARPS))


def _few_queries(module: Module, body: Attention) -> None:
    depth, width = estimate(body.d.extent), estimate(body.e.extent)
    # With one new token, there are as many queries as heads that share their keys.
    fewest = substitute(body.m.extent, dict.fromkeys(symbols_of(body.m.extent), 1))
    fewest = max(estimate(fewest), 1)
    rows = -(-fewest // -(-fewest // 4))
    lanes = 1 << ((max(depth, width) - 1) // (2 * PACK)).bit_length()
    kernel = _SplitKernel(module, body, rows, wanted_blocks=512)
    module.include("attention/decode")
    # Many keys at a time keep many loads under way, but a bias or a scale takes registers too.
    loads = sum(part.op == "load" for part in walk(body.key, body.value))
    keys = 1 if loads > 4 else 2 if rows > 2 or loads > 2 else 4
    shape = _arguments(depth, width, rows, keys, lanes, 32 * _WARPS)
    kernel.run(f"attend_few<{shape}>", "query, key, value", 32 * _WARPS, resident=3)


@dataclass(frozen=True)
class _Tile:
    """A block of flash.cuh. `kind` is one of mma.cuh's."""

    kind: str
    depth: int
    width: int
    warps: int
    strips: int
    keys: int = 64

    @property
    def rows(self) -> int:
        return 16 * self.strips * self.warps

    @property
    def items_a_chunk(self) -> int:
        return 4 if self.kind == "TF32" else 8

    @property
    def pitches(self) -> list[int]:
        """In chunks, of the queries and keys and of the values. Not every width has a swizzle."""
        chunks = [-(-size // 16) * 16 // self.items_a_chunk for size in (self.depth, self.width)]
        return [n if n <= 4 else -(-n // 8) * 8 for n in chunks]

    @property
    def shared(self) -> int:
        deep, wide = self.pitches
        results = self.warps * 8 * (self.width + 24) * F32.itemsize
        return max(16 * ((self.rows + self.keys) * deep + self.keys * wide), results)

    @property
    def sums(self) -> int:
        """The registers that a lane needs for scores and results."""
        return self.strips * (self.keys + self.width) // 2


def _tiles(kind: str, depth: int, width: int, arch: int) -> list[_Tile]:
    """Each takes as many keys at a time as fit in the registers, and in any GPU of `arch`."""
    most_shared = (64 if arch < 80 else 99) << 10
    found = []
    for warps, strips in ((4, 1), (4, 2) if width <= 64 else (8, 1), (1, 1)):
        tiles = [_Tile(kind, depth, width, warps, strips, keys) for keys in (64, 32, 16)]
        fitting = [tile for tile in tiles if tile.shared <= most_shared and tile.sums <= 136]
        # A lone warp has few loads under way, so many must share a multiprocessor.
        found += [tile for tile in fitting if tile.keys <= 32 * warps][:1]
    return found


def _tensor_kind(module: Module, body: Attention) -> str | None:
    """That of the tensors, if they are all of 16 bits; or else what the precision allows."""
    stored = [
        {bits[0] for part in walk(operand) if row in part.vars and (bits := stored_bits(part))}
        for operand, row in ((body.query, body.d), (body.key, body.n), (body.value, body.n))
    ]
    allowed = {"fp16": "F16", "bf16": "BF16", "tf32": "TF32"}.get(module.precision)
    kind = min(set.intersection(*stored), default=allowed)
    return kind if module.arch >= 80 or kind == "F16" else None


def _flash(module: Module, body: Attention, tile: _Tile) -> None:
    body = replace(body, score=Rewriter(change=_without_division).expr(body.score))
    kernel = _SplitKernel(module, body, tile.rows, wanted_blocks=(1 << 14) // tile.rows)
    module.include("mma")
    module.include("attention/flash")
    function, sources = kernel.function, []
    for name, operand, row, along in _operands(body):
        kind, stored = stored_bits(operand) or ("TF32", operand)
        copied = (kind, stored.op) == (tile.kind, "load")
        if copied and starts_at_multiples(stored.dims[0], along, tile.items_a_chunk):
            with function.closure(f"{name}_address", (row,), (along,)):
                function.line(f"return &{function.element(stored.attr, stored.dims[0])};")
            sources.append(f"source_of<true>({name}, {name}_address)")
        else:
            sources.append(f"source_of<false>({name}, 0)")
    is_masked = any(part.op == "load" and body.n in part.vars for part in walk(body.score))
    shape = _arguments(
        tile.depth, tile.width, *tile.pitches, tile.warps, tile.strips, tile.keys, is_masked
    )
    threads = 32 * tile.warps
    resident = max((384 if tile.sums <= 64 else 256) // threads, 1)
    kernel.run(f"flash<{tile.kind}, {shape}>", ", ".join(sources), threads, resident, tile.shared)


def _without_division(expr: Expr) -> Expr:
    """A true division would cost more than the rest of a score, whose operands are rounded."""
    if expr.op != "div" or expr.dtype != F32:
        return expr
    dividend, divisor = expr.args
    return expr if divisor.vars or result(F32) in walk(divisor) else dividend * (1 / divisor)


class _SplitKernel:
    """A kernel whose blocks each have `rows` queries and, if that leaves too few, a share of the
    keys. Their parts then go to scratch memory, and a second launch merges them in order."""

    def __init__(self, module: Module, body: Attention, rows: int, wanted_blocks: int) -> None:
        module.include("attention/online_softmax")
        self._module, self._body = module, body
        blocks = count(body.batch) * ceil_div(body.m.extent, rows)
        splits = body.n.extent // max(_FEWEST_KEYS_A_SPLIT, 8 * rows)
        splits = larger(reduce(smaller, (splits, wanted_blocks // blocks, _MOST_SPLITS)), 1)
        self._split = split = var("split", splits)
        self._pack = var("pack", ceil_div(body.e.extent, PACK))
        parts = count((*body.batch, body.m, split, self._pack))
        self._parts = module.temporary(F32, parts * (splits > 1) * _FLOATS_A_PART)

        function, self._first, self._blocks = _start(body, rows, split)
        self.function = function
        packs = [_define_operand(function, *operand) for operand in _operands(body)]
        self._whole_slots = sorted({load.attr for each in packs for load in each.whole})
        with function.closure("score", (body.m,), (body.n,), produced=F32):
            function.line(f"return {function.value(bounds_of(body.score, body.n).rest)};")
        _define_visible(function, body)
        with function.block("auto emit = [&](idx row, idx column, const Part& part)", "};"):
            function.bind(body.m, "row")
            if splits != 1:
                function.bind(self._pack, function.let("idx", f"column / {PACK}"))
                with function.block(f"if ({function.dim(splits)} > 1)"):
                    function.stored.add(self._parts)
                    function.line(f"*({self._part(function)}) = part;")
                    function.line("return;")
            _finish(function, body)

    def run(self, call: str, operands: str, threads: int, resident: int, shared: int = 0) -> None:
        function, module, split = self.function, self._module, self._split
        addresses = " | ".join(["0", *(f"u64(b{slot})" for slot in self._whole_slots)])
        sizes = ", ".join(map(function.dim, (self._body.m.extent, split, split.extent)))
        function.line(f"const bool aligned = ({addresses}) % 16 == 0;")
        function.line(f"{call}({self._first}, {sizes}, aligned, {operands}, score, visible, emit);")
        step = module.define(
            "attention", function, self._blocks, threads, threads, shared=shared, resident=resident
        )
        module.run(step)
        if split.extent != 1:
            self._merge()

    def _part(self, function: CudaFunction) -> str:
        counters = (*self._body.batch, self._body.m, self._split, self._pack)
        offset = flatten(counters, [counter.extent for counter in counters]) * _FLOATS_A_PART
        return f"(Part*)&{function.element(self._parts, offset)}"

    def _merge(self) -> None:
        body, function, splits = self._body, CudaFunction(), self._split.extent
        counters = (*body.batch, body.m, self._pack)
        # A graph that was captured for many keys launches this for few keys too.
        size = count(counters) * (splits > 1)
        function.line(f"if (thread_index() >= {function.dim(size)}) return;")
        function.locate(function.let("idx", "thread_index()"), counters)
        function.bind(self._split, "idx(0)")
        _define_operand(function, "value", body.value, body.n, body.e)
        layout = f"{self._part(function)}, {function.dim(splits)}, {self._pack.extent}"
        function.line(f"const Part part = merged({layout});")
        function.line(f"const idx column = {function.dim(self._pack * PACK)};")
        _finish(function, body)
        step = self._module.define("merge", function, ceil_div(size, THREADS), THREADS, THREADS)
        self._module.run(step)


def _start(body: Attention, rows: int, *inner: Sym) -> tuple[CudaFunction, str, Dim]:
    """A function that knows its batch and `inner`; its block's first query; and the blocks."""
    function, tile = CudaFunction(), var("tile", ceil_div(body.m.extent, rows))
    counters = (*body.batch, *inner, tile)
    function.locate(function.let("idx", "blockIdx.x"), counters)
    # Under a causal mask the last queries have the most to do, so they start first.
    return function, function.dim((tile.extent - 1 - tile) * rows), count(counters)


def _operands(body: Attention) -> list[tuple[str, Expr, Sym, Sym]]:
    return [
        ("query", body.query, body.m, body.d),
        ("key", body.key, body.n, body.d),
        ("value", body.value, body.n, body.e),
    ]


def _define_operand(function: CudaFunction, name: str, item: Expr, row: Sym, along: Sym) -> Packs:
    """A lambda that gives a pack of a row, with zeros past the row's end."""
    packs = Packs(function, along, [item], ())
    with function.block(f"auto {name} = [&](auto flag, idx row, idx column)", "};"):
        function.bind(row, "row")
        function.line("Pack<float> got = {};")
        packs.write(
            "column",
            lambda n: function.line(f"got.at[{n}] = {function.value(item)};"),
            "decltype(flag)::holds",
        )
        function.line("return got;")
    return packs


def _define_visible(function: CudaFunction, body: Attention) -> None:
    """A lambda that gives the span of the keys that a query may see."""
    _, starts, stops = bounds_of(body.score, body.n)
    keys = index(body.n.extent)
    start = reduce(lambda a, b: Expr.apply("max", a, b), starts, index(0))
    stop = reduce(lambda a, b: Expr.apply("min", a, b), stops, keys)
    with function.closure("visible", (body.m,)):
        arguments = ", ".join(map(function.value, (start, stop, keys)))
        function.line(f"return clipped_span({arguments});")


def _finish(function: CudaFunction, body: Attention) -> None:
    """Stores the results of `part`, from `column` on."""
    values = "[&](idx n) { return value(Flag<false>{}, n, column); }"
    arguments = f"part, {function.dim(body.n.extent)}, {values}"
    results = function.let("auto", f"normalised<{_arguments(body.nan_to_zero)}>({arguments})")
    packs = Packs(function, body.e, roots_of(body.stores), body.stores)
    packs.write("column", lambda n: function.known.update({result(F32): f"{results}.at[{n}]"}))


def _arguments(*constants: int) -> str:
    return ", ".join(str(constant).lower() for constant in constants)
