"""Decodes packed weights by their format's own expression, a vector of columns at a time.

In a panel the columns lie side by side, so every load of any format is a whole vector, and what a
block shares is loaded once for a stretch of its weights.
"""

import math
from collections.abc import Iterator

from devices.cpu.codegen.builder import BYTE, FLOAT, Int, Value, Variable, larger, smaller
from devices.cpu.codegen.emitter import Emitter, Lanes
from devices.cpu.codegen.gemm import microkernels
from devices.cpu.codegen.maths import fma
from devices.cpu.codegen.pointers import Pointer
from devices.kernel.expr import Rewriter
from devices.kernel.kernels import Product, atoms_in
from devices.kernel.panels import LINE_BYTES
from devices.kernel.symbolic import Dim, estimate, product, unflatten, var

_LONGEST_STRETCH, _SHORTEST_STRETCH = 32, 4


class Decoder:
    def __init__(self, body: Product) -> None:
        element, packing = body.weights.element, body.weights.packing
        assert element is not None and packing is not None
        sizes = [counter.extent for counter in (*body.taps, body.k)]
        self._depth, self._width = estimate(product(sizes)), packing.panels.width
        self._at, self._lane = var("at", self._depth), var("lane", self._width)
        self._panel = var("panel", packing.shapes[0][1])
        values = dict(zip((*body.taps, body.k), unflatten(self._at, sizes)))
        values[body.n] = self._panel * self._width + self._lane
        self._element = Rewriter(values).expr(element)
        self._first, self._items = body.weights.parts[0], packing.shapes[0][2]
        divisions = (
            a.args for a in atoms_in(self._element) if a.op == "div" and self._at in a.vars
        )
        period = math.lcm(_SHORTEST_STRETCH, *(by for _, by in divisions if isinstance(by, int)))
        #: The weights along k that are written out together.
        self._stretch = math.gcd(period, _LONGEST_STRETCH)

    def source(self, outer: Emitter, panel: Int, at: Int) -> tuple[Pointer, int]:
        """About where the codes from `at` on lie, and their bytes for each step along k."""
        start = outer.buffers[self._first.attr] + outer.dim(self._first.dims[0])
        step = max(self._items * self._width * start.element.bits // 8 // self._depth, 1)
        return (start + panel * (self._items * self._width)).of(BYTE) + at * step, step

    def expand(self, outer: Emitter, panel: Int, start: Int, count: Int, to: Pointer) -> None:
        """Writes a slab of a panel as float32."""
        for at, _, vectors in self._steps(outer, panel, start, count):
            for n, vector in enumerate(vectors):
                (to + ((at - start) * self._width + n * outer.width)).store(vector)

    def multiply_row(self, outer: Emitter, panel: Int, row: Pointer, to: Pointer) -> None:
        """One row by a whole panel, whose weights never leave the registers."""
        count, zero = self._width // outer.width, outer.fn.constant(FLOAT.by(outer.width), 0)
        sums = [[Variable(zero) for _ in range(count)] for _ in range(2 if count > 1 else 4)]
        for at, number, vectors in self._steps(outer, panel, 0, self._depth):
            item = (row + at).load().splat(outer.width)
            for total, vector in zip(sums[number % len(sums)], vectors):
                total.set(fma(item, vector, total.get()))
        for n, (first, *others) in enumerate(zip(*sums)):
            (to + n * outer.width).store(sum((each.get() for each in others), first.get()))

    def _steps(
        self, outer: Emitter, panel: Int, start: Int, count: Int
    ) -> Iterator[tuple[Int, int, Iterator[Value]]]:
        """Loops along k. Gives the position, its place in its stretch, and the weights there."""
        fn, size, stop = outer.fn, self._stretch, start + count
        outer, stretch = outer.at([self._panel], [panel]), var("stretch", self._depth // size)
        first, last = (start + size - 1) // size, stop // size
        for at in fn.range(start, smaller(first * size, stop)):
            yield at, 0, self._vectors(outer.at([self._at], [at]), self._at)
        for number in fn.range(first, last):
            codes, step = self.source(outer, panel, number * size)
            for done in range(0, size * step, LINE_BYTES):
                (codes + (microkernels.STREAM_AHEAD + done)).prefetch()
            here = outer.at([stretch], [number])
            for n in range(size):
                yield number * size + n, n, self._vectors(here, stretch * size + n)
        for at in fn.range(larger(last, first) * size, stop):
            yield at, 0, self._vectors(outer.at([self._at], [at]), self._at)

    def _vectors(self, outer: Emitter, at: Dim) -> Iterator[Value]:
        element = Rewriter({self._at: at}).expr(self._element)
        for first in range(0, self._width, outer.width):
            yield outer.along(self._lane, Lanes(first, outer.width)).vector(element)
