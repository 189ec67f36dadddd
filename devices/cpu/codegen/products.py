"""Matrix products and convolutions: blocks the work for the caches, and runs the epilogue.

A task has a block of rows and some panels of columns. For each panel, and each slab of it along
k, the tiles go down the rows while they prefetch the next slab. The stores run on each tile's
result while it is in the first-level cache.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from devices.cpu.codegen import costs, tiles
from devices.cpu.codegen.builder import (
    FLOAT,
    INT32,
    POINTER,
    Int,
    Value,
    ceil_div,
    larger,
    smaller,
)
from devices.cpu.codegen.emitter import Emitter
from devices.cpu.codegen.generator import Frame, Generator, Schedule, useful_tasks
from devices.cpu.codegen.memory import Pointer
from devices.cpu.codegen.packing import Packer, pack_panels
from devices.cpu.codegen.prefetch import prefetch_block
from devices.cpu.codegen.product_forms import product_of
from devices.cpu.machine import Machine
from devices.kernel.dtypes import Array
from devices.kernel.kernels import Conv, Kernel, MatMul
from devices.kernel.symbolic import estimate, product, unflatten, var

_SLAB_BYTES = 192 << 10
_MOST_ROWS = 264
#: A task costs little to start, and the last one sets how long the other threads wait.
_TASKS_PER_THREAD = 32
_TABLE_ENTRIES = 1 << 16


class _Slab(NamedTuple):
    tap: Int
    taps: Int
    word: Int
    words: Int


class ProductGenerator(Generator):
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        assert isinstance(kernel.body, MatMul | Conv)
        form = self._form = product_of(kernel.body)
        self._dtype = kernel.buffers[form.a.slot]
        self._depth = 4 // self._dtype.itemsize
        self._type = FLOAT if self._depth == 1 else INT32
        self.helper = tiles.LIBRARIES[self._depth]
        columns = form.n.extent if isinstance(form.n.extent, int) else 1 << 10
        self._vectors = tiles.vectors_for(machine, columns)
        self._width = self._vectors * machine.lanes
        self._tile_rows = tiles.most_rows(machine, self._vectors)
        self._taps, self._words = (
            estimate(form.tap.extent),
            (form.k.extent + self._depth - 1) // self._depth,
        )
        rows = min(_MOST_ROWS, _TABLE_ENTRIES // self._taps)
        self._most_rows = max(rows // self._tile_rows, 1) * self._tile_rows
        self.packing = f"panels {self._taps} {form.k.extent} {self._width}"
        counters = (*form.batch, form.row, form.n)
        epilogue = costs.work_of([s.value for s in form.stores], counters, form.n, machine.lanes)
        batch = product(counter.extent for counter in form.batch)
        self.dims = (batch, form.row.extent, form.n.extent, self._taps * self._words, epilogue)

    def pack(self, weights: Array) -> Array:
        shape = (len(weights), self._taps, estimate(self._form.k.extent), weights.shape[-1])
        return pack_panels(weights.reshape(shape), self._width)

    def schedule(self, threads: int, sizes: Sequence[int]) -> Schedule:
        batch, rows, columns, words, epilogue = sizes
        if 0 in (batch, rows, columns):
            return Schedule(0, 0)
        # Loading a vector of B from afar takes about as long as a few rows' products with it.
        vectors = batch * -(-columns // self.machine.lanes) * words
        cycles = vectors * (rows + 3) // 2 + epilogue // 16
        wanted = -(-useful_tasks(threads, cycles, _TASKS_PER_THREAD) // batch)
        strips, panels = -(-rows // self._tile_rows), -(-columns // self._width)
        blocks = -(-rows // self._most_rows)
        # Threads share out the larger operand, and each reads all of the other.
        if rows > columns:
            blocks = max(blocks, min(wanted, threads))
        groups = min(panels, -(-wanted // blocks))
        if blocks > 1 or groups % threads:
            blocks = max(blocks, wanted // groups)
            while wanted > 1 and (batch * blocks * groups) % min(wanted, threads):
                blocks += 1
        blocks = min(blocks, strips)
        return Schedule(batch * blocks * groups, cycles, (blocks, groups))

    def write(self, frame: Frame) -> None:
        form, outer, fn = self._form, frame.emitter, frame.emitter.fn
        all_rows, all_columns = outer.dim(form.row.extent), outer.dim(form.n.extent)
        if 0 in (form.row.extent, form.n.extent):
            return  # It has no tasks.
        strips, panels = ceil_div(all_rows, self._tile_rows), ceil_div(all_columns, self._width)
        blocks, groups = (
            1 if isinstance(most, int) and most == 1 else (frame.extras + n).load()
            for n, most in enumerate((strips, panels))
        )
        group, block = frame.task % groups, frame.task // groups % blocks
        extents = [counter.extent for counter in form.batch]
        item = var("item", product(extents))
        outer = outer.at([item], [frame.task // groups // blocks])
        outer = outer.at(form.batch, [outer.dim(i) for i in unflatten(item, extents)])
        rows = tiles.block_of_rows(block, blocks, all_rows, self._tile_rows)
        table = self._row_table(frame, outer, *rows)
        for panel in fn.range(group * panels // groups, (group + 1) * panels // groups):
            self._panel(
                frame, outer, table, rows, panel, tiles.panel_width(panel, all_columns, self._width)
            )

    def _row_table(self, frame: Frame, outer: Emitter, first: Int, rows: Int) -> Pointer:
        """For each tap and row, where A's elements start; padding points at zeros."""
        form, pitch = self._form, self._most_rows
        table = frame.reserve(POINTER, self._taps * pitch)
        if form.inside != 1:
            zeros = frame.zeros(INT32, estimate(self._words))
        for lanes in outer.vectors(form.row, first, rows):
            for here in lanes.loops([form.tap]):
                start = (here.buffers[form.a.slot] + here.dim(form.a.offset)).address
                if form.inside != 1:
                    outside = outer.fn.integer(here.dim(form.inside)).equals(0)
                    start = outside.select(zeros.address, start)
                entry = table + (here.lanes.first - first) + here.dim(form.tap) * pitch
                entry.store(start.splat(outer.width), here.mask)
        return table

    def _slab_shape(self) -> tuple[int, int]:
        """The most taps and words in a slab. Slabs are of even sizes."""
        most, words = _SLAB_BYTES // (4 * self._width), self._words
        if not isinstance(words, int):
            return 1, most
        if words > most:
            return 1, -(-words // -(-words // most))
        taps = min(most // max(words, 1), self._taps)
        return -(-self._taps // -(-self._taps // taps)), max(words, 1)

    def _slabs(self, outer: Emitter) -> Iterator[_Slab]:
        most_taps, most_words = self._slab_shape()
        words = outer.dim(self._words)
        for tap, taps in outer.fn.spans(0, self._taps, most_taps):
            for word in outer.fn.range(0, larger(words, 1), most_words):
                yield _Slab(tap, taps, word, smaller(words - word, most_words))

    def _panel(
        self,
        frame: Frame,
        outer: Emitter,
        table: Pointer,
        span: tuple[Int, Int],
        panel: Int,
        columns: Int,
    ) -> None:
        fn, form, width, (first_row, rows) = outer.fn, self._form, self._width, span
        words, k = outer.dim(self._words), outer.dim(form.k.extent)
        sums = frame.reserve(self._type, self._most_rows * width)
        count, packed = ceil_div(rows, self._tile_rows), form.group is not None
        for slab in self._slabs(outer):
            b = self._slab_of_b(frame, outer, slab, panel, columns)
            size = slab.taps * slab.words
            begun = slab.tap + slab.word
            left = self._taps - slab.tap - slab.taps + words - slab.word - slab.words
            for tile, start, height in tiles.strips(fn, rows, self._tile_rows):
                c = sums if isinstance(begun, int) else sums + start * width
                pointers = table + slab.tap * self._most_rows + start
                operands = tiles.Operands(
                    pointers.address, self._most_rows, slab.taps,
                    slab.word * self._depth, smaller((slab.word + slab.words) * self._depth, k),
                    b.address, width, c.address, width, begun,
                    *(tiles.next_slab(b, size, width, tile, count) if packed else (b.address, 0)),
                )  # fmt: skip
                tile_rows, tile_columns = (first_row + start, height), (panel * width, columns)
                with fn.when(left.equals(0)) if isinstance(left, Value) else nullcontext():
                    prefetch_block(
                        outer, form.stores, (form.row, *tile_rows), (form.n, panel * width, width)
                    )
                tiles.call_tile(frame.helper, height, ceil_div(columns, outer.width), operands)
                with fn.when(left.equals(0)) if isinstance(left, Value) else nullcontext():
                    self._epilogue(outer, c, tile_rows, tile_columns)

    def _slab_of_b(
        self, frame: Frame, outer: Emitter, slab: _Slab, panel: Int, columns: Int
    ) -> Pointer:
        form, width = self._form, self._width
        if form.group is not None:
            panel += outer.dim(form.group) * -(-estimate(form.n.extent) // width)
            word = (panel * self._taps + slab.tap) * estimate(self._words) + slab.word
            return outer.buffers[form.b.slot].of(self._type) + word * width
        counter, value = form.word(self._dtype)
        most_taps, most_words = self._slab_shape()
        packer = Packer(frame, value, most_taps * most_words, width)
        for tap in outer.fn.range(0, slab.taps):
            packer.pack(
                outer.at([form.tap], [slab.tap + tap]),
                (counter, slab.word, slab.words),
                (form.n, panel * width, columns),
                first_row=tap * slab.words,
            )
        return packer.packed

    def _epilogue(
        self, outer: Emitter, sums: Pointer, rows: tuple[Int, Int], columns: tuple[Int, Int]
    ) -> None:
        streams = tiles.streams_for(self._vectors)
        for lanes in outer.vectors(self._form.n, *columns, streams):
            for row in outer.fn.range(0, rows[1]):
                place = sums + (lanes.lanes.first - columns[0]) + row * self._width
                here = lanes.at([self._form.row], [rows[0] + row])
                here.giving(place.load(lanes.lanes.count)).store(self._form.stores)
