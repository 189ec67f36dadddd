"""Attention's two products for a few queries, over keys and values that are read where they lie.

Memory sets the pace. So each key is read once for the heads that share it, and each product
prefetches for the other: the scores for their values, and the values for the next keys.
"""

from collections.abc import Iterator

from devices.cpu.codegen.builder import BYTE, FLOAT, Int, Value, Variable, smaller
from devices.cpu.codegen.emitter import Emitter, Lanes
from devices.cpu.codegen.maths import fma
from devices.cpu.codegen.pointers import Pointer
from devices.cpu.machine import Machine
from devices.kernel.expr import Expr, Rewriter, walk
from devices.kernel.kernels import PAGE, Attention
from devices.kernel.panels import LINE_BYTES
from devices.kernel.symbolic import Sym, atoms, ceil_div, estimate, stride_of, var

#: The most vectors of one query's sums that stay in registers.
_MOST_SUMS = 8

#: The first row of a matrix in scratch memory, and its pitch.
Matrix = tuple[Pointer, int]
#: The first key, which starts a page, and the count of keys.
Keys = tuple[Int, Int]


def most_queries(body: Attention) -> int:
    """With more than this, packing for the microkernels pays."""
    return max(8, 4 * body.rows_at_once)


class DirectProducts:
    """Queries go `rows_at_once` at a time, so the matrices need rows up to a multiple of that."""

    def __init__(self, body: Attention, machine: Machine) -> None:
        self._body, self._lanes, self._rows = body, machine.lanes, body.rows_at_once
        # Keys are counted by pages, so that a page is looked up outside the loop over its keys.
        self._page, self._step = var("page", ceil_div(body.n.extent, PAGE)), var("step", PAGE)
        by_pages = Rewriter({body.n: self._page * PAGE + self._step})
        self._key, self._value = by_pages.expr(body.key), by_pages.expr(body.value)
        #: The sums that each query can keep in registers.
        self._sums = 1 << ((machine.registers - 1) // self._rows - 1).bit_length() - 1

    def score(self, outer: Emitter, keys: Keys, rows: Int, query: Matrix, to: Matrix) -> None:
        """What lies past the last key's score is left undefined."""
        fn = outer.fn
        for page, start, length in self._pages(outer, keys):
            for done in fn.range(0, length, self._lanes):
                steps = [smaller(done + n, length - 1) for n in range(self._lanes)]
                for row in fn.range(0, rows, self._rows):
                    dots = self._dots(page, steps, (query[0] + row * query[1], query[1]), done)
                    for n, dot in enumerate(dots):
                        (to[0] + (row + n) * to[1] + (start + done)).store(dot)

    def mix(
        self,
        outer: Emitter,
        keys: Keys,
        rows: Int,
        weights: Matrix,
        to: Matrix,
        ahead: tuple[Emitter, Int],
    ) -> None:
        """Adds the weighted values to each query's sums. `ahead` has the keys that come next."""
        fn, lanes, width = outer.fn, self._lanes, estimate(self._body.e.extent)
        starts = range(0, width, min(self._sums, _MOST_SUMS) * lanes)
        last_page = outer.dim(self._page.extent) - 1
        for page, start, length in self._pages(outer, keys):
            coming = ahead[0].at([self._page], [smaller((ahead[1] + start) // PAGE, last_page)])
            for row in fn.range(0, rows, self._rows):
                for turn, first in enumerate(starts):
                    columns = range(first, min(first + starts.step, width), lanes)
                    places = {
                        (n, column): to[0] + (row + n) * to[1] + column
                        for column in columns
                        for n in range(self._rows)
                    }
                    totals = {cell: Variable(place.load(lanes)) for cell, place in places.items()}
                    for step in fn.range(0, length):
                        self._prefetch_keys(coming, turn * PAGE + step, len(starts))
                        weight = weights[0] + row * weights[1] + start + step
                        self._weigh(page.at([self._step], [step]), (weight, weights[1]), totals)
                    for cell, place in places.items():
                        place.store(totals[cell].get())

    def _pages(self, outer: Emitter, keys: Keys) -> Iterator[tuple[Emitter, Int, Int]]:
        for start, length in outer.fn.spans(0, keys[1], PAGE):
            yield outer.at([self._page], [(keys[0] + start) // PAGE]), start, length

    def _dots(self, page: Emitter, steps: list[Int], query: Matrix, ahead: Int) -> list[Value]:
        """For each query, its products with these keys, each spread over a few lanes.

        It prefetches as many values, from `ahead` on.
        """
        apart = self._lanes // len(steps)
        if len(steps) > self._sums:
            even, odd = (
                self._dots(page, steps[n::2], query, ahead + n * len(steps) // 2) for n in (0, 1)
            )
            return [_joined([a, b], apart) for a, b in zip(even, odd)]
        body, zero = self._body, page.fn.constant(FLOAT.by(self._lanes), 0)
        for n in range(len(steps)):
            for line in self._lines(page, ahead + n, self._value, body.e):
                line.prefetch(level=2)
        totals = [[Variable(zero) for _ in steps] for _ in range(self._rows)]
        for here in page.vectors(body.d, 0, estimate(body.d.extent)):
            first = query[0] + here.lanes.first
            items = [(first + n * query[1]).load(self._lanes, here.mask) for n in range(self._rows)]
            for step, column in zip(steps, zip(*totals)):
                key = here.at([self._step], [step]).vector(self._key)
                key = key if here.mask is None else here.mask.select(key, 0)
                for item, total in zip(items, column):
                    total.set(fma(item, key, total.get()))
        return [_joined([total.get() for total in row], apart) for row in totals]

    def _weigh(self, key: Emitter, weight: Matrix, totals: dict[tuple[int, int], Variable]) -> None:
        lanes, width = self._lanes, estimate(self._body.e.extent)
        weights = [(weight[0] + n * weight[1]).load().splat(lanes) for n in range(self._rows)]
        for (n, column), total in totals.items():
            mask = key.mask_of(width - column, lanes) if width - column < lanes else None
            value = key.along(self._body.e, Lanes(column, lanes, mask)).vector(self._value)
            total.set(fma(value, weights[n], total.get()))

    def _prefetch_keys(self, page: Emitter, turn: Int, turns: int) -> None:
        """One of a page's `turns * PAGE` shares. In the order of memory, the processor joins in."""
        lines = self._lines(page, turn // turns, self._key, self._body.d)
        each = -(-len(lines) // turns)
        for line in lines[:each]:
            (line.of(BYTE) + turn % turns * (each * LINE_BYTES)).prefetch(level=2)

    def _lines(self, page: Emitter, step: Int, operand: Expr, along: Sym) -> list[Pointer]:
        """The cache lines of one key or value. Of data in an index, only a block table is read."""
        here, lines = page.at([self._step, along], [step, 0]), list[Pointer]()
        for load in walk(operand):
            if load.op != "load" or self._step not in load.vars:
                continue
            is_safe = self._body.ragged or all(atom.op != "data" for atom in atoms(load.dims[0]))
            if is_safe and stride_of(load.dims[0], along) == 1:
                place = here.place(load.attr, load.dims[0])
                items = 8 * LINE_BYTES // place.element.bits
                lines += [place + done for done in range(0, estimate(along.extent), items)]
        return lines


def _joined(vectors: list[Value], apart: int) -> Value:
    """Sums each vector's lanes into lane `n * apart` and those just after it, for vector n."""
    lanes = vectors[0].type.lanes
    while half := len(vectors) // 2:
        far = half * apart
        own = [n if n & far == 0 else lanes + n for n in range(lanes)]
        other = [n + far if n & far == 0 else lanes + n - far for n in range(lanes)]
        vectors = [a.shuffle(b, own) + a.shuffle(b, other) for a, b in zip(vectors, vectors[half:])]
    return vectors[0]
