"""Batches whose sequences lie end to end, with no padding between them."""

from functools import cached_property

from devices.kernel.dtypes import I64
from engine import ir
from engine.frontends.common.indexing import greatest
from engine.ir import Dim, Expr, Shape, Value


class Ragged:
    """Sequence n has the tokens from `offsets[n]` to `offsets[n + 1]`, of `count` in all."""

    def __init__(self, offsets: Value, count: Dim) -> None:
        ir.require_shape(offsets, [None], "the cumulative lengths")
        ir.require(offsets.size >= 1, "the cumulative lengths are empty")
        self.batch, self._count, offsets = offsets.size - 1, count, offsets.cast(I64)
        self._offsets = offsets

        def length(i: Shape) -> Expr:
            size = offsets[i[0] + 1] - offsets[i]
            covers = ir.equal(offsets[0], 0) & ir.equal(offsets[self.batch], count)
            wrong = ir.fault(I64, "the cumulative lengths must rise from 0 to the count of tokens")
            return ir.when(covers & (size >= 0), size, wrong)

        def sample(i: Shape) -> Expr:
            return ir.fold("add", [self.batch], lambda r: (offsets[r[0] + 1] <= i[0]).cast(I64))

        self.lengths = ir.tabulate([self.batch], length)
        #: For each token, its sequence and its place there.
        self.samples = ir.tabulate([count], sample)
        self.places = ir.tabulate([count], lambda i: ir.index(i[0]) - offsets[self.samples[i]])

    def padded(self, x: Value, longest: Dim | None = None) -> Value:
        """`[tokens, ...]` as `[batch, longest, ...]`, with zeros after each sequence."""
        ir.require_same(x.shape[0], self._count, "the counts of tokens")

        def at(i: Shape) -> Expr:
            return ir.when(self.lengths[i[0]] > i[1], x[(self._offsets[i[0]] + i[1], *i[2:])], 0)

        longest = self._longest if longest is None else longest
        return ir.tabulate([self.batch, longest, *x.shape[1:]], at)

    def packed(self, x: Value) -> Value:
        """The opposite of `padded`."""
        return ir.tabulate(
            [self._count, *x.shape[2:]],
            lambda i: x[(self.samples[i[0]], self.places[i[0]], *i[1:])],
        )

    @cached_property
    def _longest(self) -> Dim:
        return greatest(self.lengths)
