"""Attention's two products for many queries, on the GEMM microkernels, over packed operands."""

from collections.abc import Callable

from devices.cpu.codegen.attention.decode import Matrix
from devices.cpu.codegen.builder import FLOAT, INT16, INT32, POINTER, Int, Value, Variable, ceil_div
from devices.cpu.codegen.emitter import Emitter
from devices.cpu.codegen.gemm import microkernels
from devices.cpu.codegen.generator import Frame
from devices.cpu.codegen.maths import ROUNDER, at_least, fma
from devices.cpu.codegen.operations import reduce_lanes
from devices.cpu.codegen.packing import Packer
from devices.cpu.codegen.pointers import Pointer
from devices.cpu.machine import Machine
from devices.kernel.dtypes import F32, I32
from devices.kernel.expr import Expr, walk
from devices.kernel.kernels import Attention
from devices.kernel.symbolic import estimate

#: The most queries in a block, and keys in a span.
QUERIES, KEYS = 264, 256
#: In int16: the length of a query or a key, the greatest element of a value, and the sum of a row's
#: weights. No sum of products can then pass 2**31.
_LENGTH, _GREATEST_VALUE, _TOTAL_WEIGHT = 32700.0, 4000.0, 2.0**19
#: Anything smaller is zero, as its inverse might overflow.
_TINY = 1e-30

#: Gives the products of one query with the keys from a column on, from where the tiles left them.
Products = Callable[[Int], Value]


def products_for(body: Attention, machine: Machine) -> type["PackedProducts"]:
    """x86 multiplies int16 twice as fast as float32, and rounds about as much as float16."""

    def is_rounded(operand: Expr) -> bool:
        return any(part.op == "load" and part.dtype.itemsize <= 2 for part in walk(operand))

    is_faster = machine.lanes == 8 or (machine.lanes == 16 and "bytes" in machine.dots)
    is_allowed = body.ragged is not None and is_rounded(body.key) and is_rounded(body.value)
    fits = all(estimate(size.extent) % machine.lanes == 0 for size in (body.d, body.e))
    return Int16Products if is_faster and is_allowed and fits else PackedProducts


class PackedProducts:
    """A strip of `tile_rows` queries at a time has its `scores`."""

    library = "tiles_f32"

    def __init__(self, frame: Frame, body: Attention, machine: Machine, rows: int) -> None:
        """`scores` has at least `rows` rows."""
        self._frame, self._body = frame, body
        self._fn, self._lanes = frame.emitter.fn, machine.lanes
        self._vectors = microkernels.widest(machine)
        self.tile_rows = microkernels.most_rows(machine, self._vectors)
        self._depth, self._width = estimate(body.d.extent), estimate(body.e.extent)
        depth, width = (size + -size % self._lanes for size in (self._depth, self._width))
        self._query = Packer(frame, body.query, QUERIES, depth)
        self._key = Packer(frame, body.key, depth, KEYS + self._lanes)
        self._value = Packer(frame, body.value, KEYS, width)
        self._table = frame.reserve(POINTER, self.tile_rows)
        self.queries: Matrix = self._query.packed, self._query.pitch
        pitch = self._key.pitch
        self.scores = frame.reserve(FLOAT, max(rows, self.tile_rows) * pitch), pitch

    def pack_queries(self, outer: Emitter, first: Int, rows: Int, is_for_tiles: Value) -> None:
        self._query.pack(outer, (self._body.m, first, rows), (self._body.d, 0, self._depth))

    def pack_keys(self, outer: Emitter, key: Int, count: Int) -> None:
        body = self._body
        self._key.pack(outer, (body.d, 0, self._depth), (body.n, key, count))
        self._value.pack(outer, (body.n, key, count), (body.e, 0, self._width))

    def score(self, start: Int, rows: Int, columns: Int) -> None:
        queries = row_of(self.queries, start), self.queries[1]
        self._multiply(queries, rows, self._depth, self._key, columns, self.scores[0], 0)

    def products(self, start: Int, row: Int) -> Products:
        return lambda column: (row_of(self.scores, row) + column).load(self._lanes)

    def mix(self, rows: Int, columns: Int, sums: Pointer, begun: Value) -> None:
        """Adds the values, weighted by `scores`, to sums that have `begun`, or else sets them."""
        self._multiply(
            self.scores, rows, columns, self._value, self._width, sums, begun.select(1, 0)
        )

    def _multiply(
        self, a: Matrix, rows: Int, k: Int, b: Packer, columns: Int, c: Pointer, add: Int
    ) -> None:
        lanes = self._lanes
        for row in range(self.tile_rows):
            (self._table + row).store(row_of(a, row).address)
        for vector, vectors in self._fn.spans(0, ceil_div(columns, lanes), self._vectors):
            panel, result = (b.packed + vector * lanes).address, (c + vector * lanes).address
            operands = microkernels.Operands(
                self._table.address, 0, 1, 0, k, panel, b.pitch, result, b.pitch, add, panel, 0
            )
            microkernels.call_tile(self._frame.helper, rows, vectors, *operands)


class Int16Products(PackedProducts):
    """Rounds what was packed, in place. Each query, key, value and row of weights has a scale.

    A scale is NaN if its row is not finite, and so is the result.
    """

    library = "tiles_i16"

    def __init__(self, frame: Frame, body: Attention, machine: Machine, rows: int) -> None:
        super().__init__(frame, body, machine, rows)
        sizes = QUERIES, *[KEYS + 2 * self._lanes] * 2, self.tile_rows, self.tile_rows * self._width
        *scales, self._sums = (frame.reserve(FLOAT, size) for size in sizes)
        self._query_scales, self._key_scales, self._value_scales, self._weight_scales = scales

    def pack_queries(self, outer: Emitter, first: Int, rows: Int, is_for_tiles: Value) -> None:
        super().pack_queries(outer, first, rows, is_for_tiles)
        for row in self._fn.range(0, is_for_tiles.select(rows, 0)):
            query = row_of(self.queries, row)
            squares = reduce_lanes(
                "add", F32, self._squares(query, self._depth // self._lanes, self._lanes)
            )
            inverse = _inverse(
                self._fn.intrinsic("sqrt", squares) / _LENGTH, self._query_scales + row
            )
            self._round_row(query, self._depth, inverse)

    def pack_keys(self, outer: Emitter, key: Int, count: Int) -> None:
        super().pack_keys(outer, key, count)
        fn, lanes, pitch = self._fn, self._lanes, self._key.pitch
        for column in fn.range(0, count, lanes):
            keys = self._key.packed + column
            length = fn.intrinsic("sqrt", self._squares(keys, self._depth, pitch))
            inverse = _inverse(length / _LENGTH, self._key_scales + column)
            for pair in fn.range(0, self._depth // 2):
                rows = [(keys + (2 * pair + n) * pitch).load(lanes) for n in (0, 1)]
                (keys + pair * pitch).store(_paired(rows, [inverse, inverse]))
        values = self._value.packed, self._value.pitch
        for pair in fn.range(0, ceil_div(count, 2)):
            inverses = [self._scale_value(values, 2 * pair + n) for n in (0, 1)]
            for column in fn.range(0, self._width, lanes):
                rows = [(row_of(values, 2 * pair + n) + column).load(lanes) for n in (0, 1)]
                (row_of(values, pair) + column).store(_paired(rows, inverses))
        (self._value_scales + count).store(fn.constant(FLOAT.by(lanes), 0))

    def products(self, start: Int, row: Int) -> Products:
        scale, sums = (self._query_scales + start + row).load(), row_of(self.scores, row).of(INT32)

        def at(column: Int) -> Value:
            scales = (self._key_scales + column).load(self._lanes) * scale
            return (sums + column).load(self._lanes).convert("sitofp", FLOAT) * scales

        return at

    def mix(self, rows: Int, columns: Int, sums: Pointer, begun: Value) -> None:
        """The sums of a flat step have always begun."""
        fn, lanes = self._fn, self._lanes
        for row in fn.range(0, rows):
            weights = row_of(self.scores, row)
            total = Variable(fn.constant(FLOAT.by(lanes), 0))
            for done in fn.range(0, columns, lanes):
                weight = (weights + done).load(lanes) * (self._value_scales + done).load(lanes)
                (weights + done).store(weight)
                total.set(total.get() + weight)
            # No weight is more than its lane's total.
            lane = reduce_lanes("max", I32, total.get().convert("bitcast", INT32))
            scale = reduce_lanes("add", F32, total.get()) * (1 / _TOTAL_WEIGHT)
            least = lane.convert("bitcast", FLOAT) * (1 / _LENGTH)
            (self._weight_scales + row).store(at_least(scale, least))
        for row in fn.range(0, rows):
            inverse = _inverse((self._weight_scales + row).load(), self._weight_scales + row)
            self._round_row(row_of(self.scores, row), columns, inverse)
        k = ceil_div(columns, 2) * 2
        self._multiply(self.scores, rows, k, self._value, self._width, self._sums, 0)
        for row in fn.range(0, rows):
            scale = (self._weight_scales + row).load()
            for done in fn.range(0, self._width, lanes):
                at = row * self._width + done
                part = (self._sums.of(INT32) + at).load(lanes).convert("sitofp", FLOAT)
                (sums + at).store(fma(part, scale, (sums + at).load(lanes)))

    def _squares(self, first: Pointer, count: int, stride: int) -> Value:
        total = Variable(self._fn.constant(FLOAT.by(self._lanes), 0))
        for n in self._fn.range(0, count):
            x = (first + n * stride).load(self._lanes)
            total.set(fma(x, x, total.get()))
        return total.get()

    def _scale_value(self, values: Matrix, row: Int) -> Value:
        """As integers, magnitudes have NaN as the greatest, so it is kept."""
        greatest = Variable(self._fn.constant(INT32.by(self._lanes), 0))
        for done in range(0, self._width, self._lanes):
            size = (row_of(values, row).of(INT32) + done).load(self._lanes) & 0x7FFFFFFF
            greatest.set(self._fn.intrinsic("smax", greatest.get(), size))
        size = reduce_lanes("max", I32, greatest.get()).convert("bitcast", FLOAT)
        return _inverse(size * (1 / _GREATEST_VALUE), self._value_scales + row)

    def _round_row(self, row: Pointer, count: Int, inverse: Value) -> None:
        for done in self._fn.range(0, count, self._lanes):
            steps = fma((row + done).load(self._lanes), inverse, ROUNDER)
            (row.of(INT16) + done).store(steps.convert("bitcast", INT32).convert("trunc", INT16))


def row_of(matrix: Matrix, row: Int) -> Pointer:
    return matrix[0] + row * matrix[1]


def _inverse(scale: Value, place: Pointer) -> Value:
    """Stores the scale too."""
    place.store(scale)
    return (scale < _TINY).select(0, 1.0 / scale)


def _paired(rows: list[Value], inverses: list[Value]) -> Value:
    """Words of the first's int16 and the second's."""
    low, high = (fma(x, by, ROUNDER).convert("bitcast", INT32) for x, by in zip(rows, inverses))
    return low & 0xFFFF | high << 16
