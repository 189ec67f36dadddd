"""Attention's two products for a few queries, over keys and values that are read where they lie.

Memory sets the pace. So a few keys at a time serve all the queries, while the next are fetched:
a share for each query, since a burst of prefetches stalls the core until it drains.
"""

from devices.cpu.codegen.builder import FLOAT, Int, Value, Variable, ceil_div, smaller
from devices.cpu.codegen.emitter import Emitter, Lanes
from devices.cpu.codegen.maths import fma
from devices.cpu.codegen.pointers import Pointer
from devices.cpu.codegen.prefetch import prefetch_block
from devices.kernel.expr import Expr
from devices.kernel.kernels import Attention
from devices.kernel.symbolic import Sym, estimate

#: With more queries than this, packing for the tiles pays.
MOST = 8
#: How many keys ahead memory is asked for, and how many values are mixed in at a time.
_AHEAD, _VALUES = 16, 16
#: The most vectors of one query's sums that stay in registers.
_MOST_SUMS = 8

#: The first row of a matrix in scratch memory, and its pitch.
Matrix = tuple[Pointer, int]


def score(
    outer: Emitter, body: Attention, keys: tuple[Int, Int], rows: Int, query: Matrix, to: Matrix
) -> None:
    """What lies past the last key's score is left undefined."""
    fn, lanes, (first, count) = outer.fn, outer.width, keys
    for done in fn.range(0, count, lanes):
        for row in fn.range(0, rows):
            share = ceil_div(lanes, rows)
            _fetch(outer, body.key, body.n, first + done + _AHEAD + row * share, share, body.d)
            totals = [Variable(fn.constant(FLOAT.by(lanes), 0)) for _ in range(lanes)]
            for here in outer.vectors(body.d, 0, estimate(body.d.extent)):
                item = (query[0] + row * query[1] + here.lanes.first).load(lanes)
                for n, total in enumerate(totals):
                    key = here.at([body.n], [first + smaller(done + n, count - 1)])
                    summed = fma(item, key.vector(body.key), total.get())
                    total.set(
                        summed if here.mask is None else here.mask.select(summed, total.get())
                    )
            (to[0] + row * to[1] + done).store(_sums_across([total.get() for total in totals]))


def mix(
    outer: Emitter, body: Attention, keys: tuple[Int, Int], rows: Int, weights: Matrix, to: Matrix
) -> None:
    """Adds the weighted values to each query's sums, which the first key starts."""
    fn, lanes, (first, count), width = outer.fn, outer.width, keys, estimate(body.e.extent)
    for done, length in fn.spans(0, count, _VALUES):
        begun = fn.integer(first + done) > 0
        for row in fn.range(0, rows):
            share = ceil_div(_VALUES, rows)
            _fetch(outer, body.value, body.n, first + done + _AHEAD + row * share, share, body.e)
            for start in range(0, width, _MOST_SUMS * lanes):
                columns = range(start, min(start + _MOST_SUMS * lanes, width), lanes)
                places = [to[0] + row * to[1] + column for column in columns]
                totals = [Variable(begun.select(place.load(lanes), 0)) for place in places]
                for n in fn.range(done, done + length):
                    weight = (weights[0] + row * weights[1] + n).load()
                    for column, total in zip(columns, totals):
                        mask = (
                            outer.mask_of(width - column, lanes) if width - column < lanes else None
                        )
                        here = outer.at([body.n], [first + n]).along(
                            body.e, Lanes(column, lanes, mask)
                        )
                        total.set(fma(here.vector(body.value), weight, total.get()))
                for place, total in zip(places, totals):
                    place.store(total.get())


def _fetch(outer: Emitter, operand: Expr, key: Sym, first: Int, count: Int, along: Sym) -> None:
    prefetch_block(outer, [operand], (key, first, count), (along, 0, estimate(along.extent)))


def _sums_across(vectors: list[Value]) -> Value:
    """Lane n has the sum of vector n's lanes. Each round halves what a vector takes up."""
    lanes, half = len(vectors), len(vectors) // 2
    while half:
        low = [n if n & half == 0 else lanes + n - half for n in range(lanes)]
        high = [n + half for n in low]
        vectors = [a.shuffle(b, low) + a.shuffle(b, high) for a, b in zip(vectors, vectors[half:])]
        half //= 2
    return vectors[0]
