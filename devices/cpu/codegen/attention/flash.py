"""Attention on the product tiles, with an online softmax: scores never leave the first-level cache.

A task has a block of queries of one head. For each block of keys it packs keys and values once,
and then takes a few queries at a time through scores, weights and the weighted sum. With only a
few queries in all, as in decoding, packing would outlast the products: see `few_queries`.
"""

import math
from collections.abc import Sequence

from devices.cpu.codegen.attention import decode
from devices.cpu.codegen.builder import (
    FLOAT,
    POINTER,
    Int,
    Value,
    Variable,
    ceil_div,
    larger,
    smaller,
)
from devices.cpu.codegen.denormals import flushing
from devices.cpu.codegen.emitter import Emitter
from devices.cpu.codegen.gemm import microkernels
from devices.cpu.codegen.generator import Frame, Generator, Schedule, useful_tasks
from devices.cpu.codegen.maths import at_least, exp_of_negative, fma
from devices.cpu.codegen.operations import reduce_lanes
from devices.cpu.codegen.packing import Packer
from devices.cpu.codegen.pointers import Pointer
from devices.cpu.codegen.prefetch import prefetch_block
from devices.cpu.machine import Machine
from devices.kernel.dtypes import F32
from devices.kernel.expr import Expr
from devices.kernel.kernels import Attention, Kernel
from devices.kernel.symbolic import estimate, product, unflatten, var

_QUERIES, _KEYS = 264, 256
_PREFETCHED_KEYS = 2  # at most, for each query
_SOFTMAX_CYCLES = 16  # for a vector of scores


class AttentionGenerator(Generator):
    helper = "tiles_f32"

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        assert isinstance(kernel.body, Attention)
        body = self._body = kernel.body
        self.dims = (product(c.extent for c in body.batch), body.m.extent, body.n.extent)

    def schedule(self, threads: int, sizes: Sequence[int]) -> Schedule:
        heads, queries, keys = sizes
        depth, width = estimate(self._body.d.extent), estimate(self._body.e.extent)
        if 0 in (heads, queries, width):
            return Schedule(0, 0)
        vectors = heads * -(-keys // self.machine.lanes)
        cycles = vectors * ((queries + 8) * (depth + width) // 2 + queries * _SOFTMAX_CYCLES)
        wanted = useful_tasks(threads, cycles)
        blocks = max(-(-queries // _QUERIES), min(wanted // heads, -(-queries // 24)))
        return Schedule(min(wanted, heads * blocks), cycles, (blocks,))

    def write(self, frame: Frame) -> None:
        body, outer, blocks = self._body, frame.emitter, frame.extras.load()
        extents = [counter.extent for counter in body.batch]
        head, queries = var("head", product(extents)), outer.dim(body.m.extent)
        code = _Block(frame, body, self.machine)
        for here, first, last in frame.shared_loops([head], blocks):
            following = here.at([head], [smaller(here.dim(head) + 1, here.dim(head.extent) - 1)])
            this_head, next_head = (
                at.at(body.batch, [at.dim(i) for i in unflatten(head, extents)])
                for at in (here, following)
            )
            for block in outer.fn.range(first, last):
                start, stop = (n * queries // blocks for n in (block, block + 1))
                code.write(this_head, next_head, start, stop - start)


class _Block:
    def __init__(self, frame: Frame, body: Attention, machine: Machine) -> None:
        self.body, self.machine, self.library = body, machine, frame.helper
        self.fn, lanes = frame.emitter.fn, machine.lanes
        self.depth, self.width = estimate(body.d.extent), estimate(body.e.extent)
        self.tile_rows = microkernels.most_rows(machine, microkernels.widest(machine))
        depth, width = (-(-size // lanes) * lanes for size in (self.depth, self.width))
        self.query = Packer(frame, body.query, _QUERIES, depth)
        self.key = Packer(frame, body.key, depth, _KEYS + lanes)
        self.value = Packer(frame, body.value, _KEYS, width)
        most = max(self.tile_rows, decode.MOST)
        self.scores = frame.reserve(FLOAT, most * self.key.pitch)
        self.sums = frame.reserve(FLOAT, _QUERIES * width)
        self.peaks, self.totals = (frame.reserve(FLOAT, _QUERIES) for _ in range(2))
        self.shifts = frame.reserve(FLOAT, most)
        self.table = frame.reserve(POINTER, self.tile_rows)

    def write(self, outer: Emitter, next_head: Emitter, first: Int, queries: Int) -> None:
        body, fn = self.body, self.fn
        keys = outer.dim(body.n.extent)
        self.query.pack(outer, (body.m, first, queries), (body.d, 0, self.depth))
        is_direct = self.key.lies_along(body.d, body.n) and not self.value.lies_along(
            body.n, body.e
        )
        is_few = fn.integer(queries) <= (decode.MOST if is_direct else 0)
        with flushing(fn):
            for key, columns in fn.spans(0, keys, _KEYS):
                if is_direct:
                    with fn.when(is_few):
                        self._directly(outer, first, queries, key, columns)
                with fn.when(~is_few):
                    self._by_tiles(outer, next_head, first, queries, key, columns)
        for row in fn.range(0, queries):
            self._finish(outer.at([body.m], [first + row]), row, fn.integer(keys) > 0)

    def _directly(self, outer: Emitter, first: Int, queries: Int, key: Int, columns: Int) -> None:
        body, scores = self.body, (self.scores, self.key.pitch)
        query, sums = (self.query.packed, self.query.pitch), (self.sums, self.value.pitch)
        decode.score(outer, body, (key, columns), queries, query, scores)
        for row in self.fn.range(0, queries):
            self._score(outer.at([body.m], [first + row]), row, key, columns)
            self._weigh(row, 0, key, columns)
        decode.mix(outer, body, (key, columns), queries, scores, sums)

    def _by_tiles(
        self, outer: Emitter, next_head: Emitter, first: Int, queries: Int, key: Int, columns: Int
    ) -> None:
        body, fn = self.body, self.fn
        self.key.pack(outer, (body.d, 0, self.depth), (body.n, key, columns))
        self.value.pack(outer, (body.n, key, columns), (body.e, 0, self.width))
        share = smaller(ceil_div(columns, larger(queries, 1)), _PREFETCHED_KEYS)
        for _, start, rows in microkernels.strips(fn, queries, self.tile_rows):
            query = self.query.packed + start * self.query.pitch
            self._multiply(
                query, self.query.pitch, rows, self.depth, self.key, columns, self.scores, 0
            )
            for row in fn.range(0, rows):
                self._score(outer.at([body.m], [first + start + row]), row, key, columns)
            for row in fn.range(0, rows):
                self._prefetch(
                    outer, next_head, first + start + row, key + (start + row) * share, share
                )
                self._weigh(row, start, key, columns)
            sums = self.sums + start * self.value.pitch
            self._multiply(
                self.scores, self.key.pitch, rows, columns, self.value, self.width, sums, key
            )

    def _prefetch(
        self, outer: Emitter, next_head: Emitter, query: Int, key: Int, keys: Int
    ) -> None:
        """Spreads the wait for a query's result, and for the next head, over the softmax."""
        body, one = self.body, (self.body.m, query, 1)
        depth, width = (body.d, 0, self.depth), (body.e, 0, self.width)
        prefetch_block(outer, body.stores, one, width, level=2)
        prefetch_block(next_head, [body.query], one, depth, level=2)
        prefetch_block(next_head, [body.key], (body.n, key, keys), depth, level=2)
        prefetch_block(next_head, [body.value], (body.n, key, keys), width, level=2)

    def _multiply(
        self,
        a: Pointer,
        pitch: int,
        rows: Int,
        k: Int,
        b: Packer,
        columns: Int,
        c: Pointer,
        add: Int,
    ) -> None:
        lanes = self.machine.lanes
        for row in range(self.tile_rows):
            (self.table + row).store((a + row * pitch).address)
        widest = microkernels.widest(self.machine)
        for vector, vectors in self.fn.spans(0, ceil_div(columns, lanes), widest):
            panel, result = (b.packed + vector * lanes).address, (c + vector * lanes).address
            operands = microkernels.Operands(
                self.table.address, 0, 1, 0, k, panel, b.pitch, result, b.pitch, add, panel, 0
            )
            microkernels.call_tile(self.library, rows, vectors, *operands)

    def _vector(self, number: float) -> Value:
        return self.fn.constant(FLOAT.by(self.machine.lanes), number)

    def _score(self, query: Emitter, row: Int, key: Int, columns: Int) -> None:
        """Turns a row's products into scores, and finds the greatest. NaN is left to `exp`."""
        peak = Variable(self._vector(-math.inf))
        for here in query.vectors(self.body.n, key, columns):
            place = self.scores + (row * self.key.pitch - key) + here.lanes.first
            score = here.giving(place.load(here.width)).vector(self.body.score)
            score = score if here.mask is None else here.mask.select(score, -math.inf)
            place.store(score)
            peak.set(at_least(peak.get(), score))
        greatest = peak.get()
        while (half := greatest.type.lanes // 2) > 0:
            parts = (greatest.shuffle(greatest, range(n, n + half)) for n in (0, half))
            greatest = at_least(*parts)
        (self.shifts + row).store(greatest)

    def _weigh(self, row: Int, start: Int, key: Int, columns: Int) -> None:
        fn, lanes = self.fn, self.machine.lanes
        saved_peak, saved_total = self.peaks + start + row, self.totals + start + row
        begun = fn.integer(key) > 0
        before = begun.select(saved_peak.load(), -math.inf)
        peak = at_least(before, (self.shifts + row).load())
        saved_peak.store(peak)
        shift = peak.equals(-math.inf).select(0, peak)
        weights = Variable(self._vector(0))
        for done in fn.range(0, columns, lanes):
            place = self.scores + row * self.key.pitch + done
            weight = exp_of_negative(place.load(lanes) - shift)
            place.store(weight)
            weights.set(weights.get() + weight)
        total = Variable(reduce_lanes("add", F32, weights.get()))
        with fn.when(begun):
            fading = exp_of_negative(before - shift)
            total.set(fma(saved_total.load(), fading, total.get()))
            for done in fn.range(0, self.width, lanes):
                place = self.sums + (start + row) * self.value.pitch + done
                place.store(place.load(lanes) * fading)
        saved_total.store(total.get())

    def _finish(self, query: Emitter, row: Int, has_keys: Value) -> None:
        body, total = self.body, (self.totals + row).load()
        scale = 1.0 / (total.equals(0).select(1, total) if body.nan_to_zero else total)
        for here in query.vectors(body.e, 0, self.width):
            sums = (self.sums + row * self.value.pitch + here.lanes.first).load(here.width)
            result = Variable(has_keys.select(sums * scale, 0))
            if body.nan_to_zero:
                with self.fn.when(~total.equals(total)):  # Weights of zero still pass NaN on.
                    result.set(here.vector(Expr("fold", F32, (body.value * 0,), (body.n,), "add")))
            here.giving(result.get()).store(body.stores)
