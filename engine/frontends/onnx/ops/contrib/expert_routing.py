"""Sends each row to the few matrices that were chosen for it, out of many.

The rows are sorted by matrix into tiles of one height, and each tile is multiplied by its own. The
count of tiles is a bound that follows from the sizes alone, so the host never waits for the data.
"""

from devices.kernel.dtypes import I64
from engine import ir
from engine.ir import Dim, Expr, Shape, Value


class Routing:
    """For int64 `choices[rows, k]`. The caller makes sure that each is in `range(count)`."""

    def __init__(self, choices: Value, count: int) -> None:
        self._shape, pairs = choices.shape, choices.size
        # Taller tiles read each matrix less often, and have more padding. A step of decoding has
        # tiles of one row, and so none.
        height = self._height = ir.smaller(pairs // count + 1, pairs // (8 * count) + 6)
        tiles = (pairs + ir.smaller(pairs, count) * (height - 1)) // height
        wanted = self._wanted = ir.reshape(choices, [pairs])
        order = self._order = ir.argsort(wanted, 0)

        def tally(i: Shape) -> Expr:
            return ir.fold("add", [pairs], lambda r: ir.equal(wanted[r], i[0]).cast(I64))

        counts = ir.tabulate([count], tally)
        spans = ir.elementwise(lambda n: (n + (height - 1)) / height * height, counts)
        ends = ir.cumulative("add", spans, 0)
        #: How much padding lies before each matrix's rows.
        gaps = self._gaps = ends - spans - (ir.cumulative("add", counts, 0) - counts)

        def first_pair(i: Shape) -> Expr:
            start = i[0] * height
            owner = ir.fold("add", [count - 1], lambda r: (ends[r] <= start).cast(I64))
            return ir.index(start) - gaps[ir.in_range(owner, count)]

        self._firsts = ir.tabulate([tiles], first_pair)
        self._matrices = ir.tabulate(
            [tiles], lambda i: wanted[ir.in_range(order[self._sorted_place(i[0], 0)], pairs)]
        )

    def _sorted_place(self, tile: Dim, row: Dim) -> Dim:
        """Padding repeats other rows, and a spare tile the last one."""
        pairs = self._order.size
        return ir.in_range(ir.minimum(self._firsts[tile] + row, pairs - 1), pairs)

    def spread(self, rows: Value) -> Value:
        """`[rows, width]` as `[tiles, height, width]`."""
        count = ir.require_same(rows.shape[0], self._shape[0], "the counts of rows and of choices")
        sources = ir.tabulate(
            [self._firsts.size, self._height],
            lambda i: self._order[self._sorted_place(*i)] / self._shape[1],
        )
        return ir.tabulate(
            [*sources.shape, rows.shape[1]],
            lambda i: rows[ir.in_range(sources[i[:2]], count), i[2]],
        )

    def chosen(self, stack: Value) -> Value:
        """Each tile's member of `[count, ...]`. A product reads constant ones where they lie."""
        count = ir.require_same(stack.shape[0], self._gaps.size, "the counts of experts")
        return ir.tabulate(
            [self._firsts.size, *stack.shape[1:]],
            lambda i: stack[(ir.in_range(self._matrices[i[0]], count), *i[1:])],
        )

    def collected(self, tiles: Value) -> Value:
        """`[tiles, height, width]` as `[rows, k, width]`."""
        ranks, gaps = ir.argsort(self._order, 0), self._gaps
        places = ir.tabulate(
            ranks.shape, lambda i: ranks[i] + gaps[ir.in_range(self._wanted[i], gaps.size)]
        )
        rows = ir.reshape(tiles, [tiles.shape[0] * tiles.shape[1], tiles.shape[2]])
        return ir.tabulate(
            [*self._shape, rows.shape[1]],
            lambda i: rows[ir.in_range(places[i[0] * self._shape[1] + i[1]], rows.shape[0]), i[2]],
        )
