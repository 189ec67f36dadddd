"""Products of codes in blocks, where the rows may be rounded to bytes."""

from devices.cpu.codegen.builder import BYTE, FLOAT, INT32, Int, Value, smaller
from devices.cpu.codegen.denormals import flushing
from devices.cpu.codegen.emitter import Emitter
from devices.cpu.codegen.gemm import quantised_microkernels
from devices.cpu.codegen.gemm.driver import ProductGenerator, Range
from devices.cpu.codegen.gemm.pack_rows import STAGED_BYTES
from devices.cpu.codegen.generator import Frame
from devices.cpu.codegen.maths import ROUNDER, fma
from devices.cpu.codegen.operations import reduce_lanes
from devices.cpu.codegen.pointers import Pointer
from devices.cpu.machine import Machine
from devices.kernel.dtypes import I8, I32, U8
from devices.kernel.formats import Codes
from devices.kernel.kernels import Kernel
from devices.kernel.product import Request
from devices.kernel.symbolic import estimate

_ROUNDER_BITS = 0x4B400000
#: A group whose greatest element is less than this is zero: the inverse would overflow.
_TINY = 1e-35


def suits(request: Request) -> bool:
    format = request.format
    is_linear = isinstance(format, Codes) and not format.table and format.block % 16 == 0
    return is_linear and request.codes.dtype in (U8, I8) and request.window is None


def group_of(format: Codes) -> int:
    """How many elements of a row share a scale."""
    return 16 if format.block % 32 else 32


class BlockGenerator(ProductGenerator):
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        packing = self.body.weights.packing
        assert packing is not None and isinstance(packing.format, Codes)
        format, (codes, scales, *zeros) = packing.format, packing.dtypes
        self._kind = kind = quantised_microkernels.Blocks(
            format.bits, group_of(format), self.vectors, codes, scales, "".join(zeros)
        )
        self.helper, self._k = kind.name, estimate(self.form.k.extent)
        self._groups = -(-self._k // kind.group)
        self._groups_in_block = format.block // kind.group or self._groups
        self._zero = 1 if format.zero is None else format.zero + kind.bias(machine)
        self.tile_rows, self._record = kind.height(machine), kind.record(machine)
        self.rows_worth_sharing = 8 * self.tile_rows
        self.limit_rows(STAGED_BYTES // (self._groups * self._record))

    def prepare(self, frame: Frame, outer: Emitter, rows: Range) -> Pointer:
        form, fn, size, height = self.form, outer.fn, self._kind.group, self.tile_rows
        staged = frame.reserve(BYTE, self.most_rows * self._groups * self._record)
        step = height * self._record
        for row in fn.range(0, rows[1]):
            source = outer.at([form.row], [rows[0] + row]).place(form.a.attr, form.a.dims[0])
            first = staged + (row // height * self._groups * step + row % height * self._record)
            for group in fn.range(0, self._k // size):
                self._round((source + group * size).load(size), first + group * step)
            if rest := self._k % size:
                last = (source + (self._k - rest)).load(size, outer.mask_of(rest, size))
                self._round(last, first + (self._groups - 1) * step)
        return staged

    def _round(self, x: Value, record: Pointer) -> None:
        """Writes one group. As integers, magnitudes have NaN as the greatest, so it is kept."""
        kind, element = self._kind, self._kind.element(self.machine)
        magnitudes = x.convert("bitcast", INT32) & 0x7FFFFFFF
        greatest = reduce_lanes("max", I32, magnitudes).convert("bitcast", FLOAT)
        inverse = (greatest < _TINY).select(0, 127.0 / greatest)
        steps = fma(x, inverse, ROUNDER).convert("bitcast", INT32)
        total = reduce_lanes("add", I32, steps) - kind.group * _ROUNDER_BITS
        narrow = steps.convert("trunc", element)
        record.of(element).store(narrow.shuffle(narrow, kind.order(self.machine)))
        factors, scale = (record + (self._record - 8)).of(FLOAT), greatest * (1 / 127)
        factors.store(scale)
        (factors + 1).store((total * -self._zero).convert("sitofp", FLOAT) * scale)

    def multiply(
        self, frame: Frame, outer: Emitter, prepared: Pointer, rows: Range, panel: Int, columns: Int
    ) -> None:
        sums = frame.reserve(FLOAT, self.tile_rows * self.width)
        numbers = (0, 1, 2 if self._kind.zeros else 1)
        codes, scales, zeros = (self.part(outer, number, panel).address for number in numbers)
        for start in outer.fn.range(0, rows[1], self.tile_rows):
            strip = rows[0] + start, smaller(rows[1] - start, self.tile_rows)
            a = prepared + start * (self._groups * self._record)
            operands = quantised_microkernels.Operands(
                a.address, codes, scales, zeros, sums.address, self._groups, self._groups_in_block
            )
            self.prefetch_epilogue(outer, strip, panel)
            with flushing(outer.fn):
                quantised_microkernels.call_tile(frame.helper, strip[1], operands)
            self.epilogue(outer, sums, strip, panel, columns)
