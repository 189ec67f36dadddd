"""Maps and folds: nested loops, of which one is vectorised."""

from collections.abc import Sequence

from devices.cpu.codegen import costs
from devices.cpu.codegen.builder import ceil_div, smaller
from devices.cpu.codegen.emitter import STREAMS
from devices.cpu.codegen.generator import Frame, Generator, Schedule, useful_tasks
from devices.cpu.machine import Machine
from devices.expr import walk
from devices.kernel import Kernel, Loops
from devices.symbolic import Dim, product

#: Past this many operations an element, one vector keeps a core busy, and code size matters.
_LONGEST_INTERLEAVED = 40
_LONGEST_WHOLE = 256


class LoopsGenerator(Generator):
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        assert isinstance(kernel.body, Loops)
        body = self._body = kernel.body
        values = [store.value for store in body.stores]
        parts = list(walk(*values))
        loops = [part for part in parts if part.op in ("fold", "iterate")]
        rows = body.rows
        # Tasks take whole rows if rows have folds: a row may be overwritten once they are done.
        by_rows = rows < len(body.counters) and any(loop.op == "fold" for loop in loops)
        candidates = body.counters[rows:] if by_rows else body.counters
        lane = self._lane = costs.lane_of_stores(body.stores, candidates, machine.lanes)
        others = [counter for counter in body.counters if counter != lane]
        split = rows if by_rows else len(others)
        self._shared, self._inner = others[:split], others[split:]
        self._streams = 1
        if lane is not None and len(parts) <= _LONGEST_INTERLEAVED:
            folded = any(lane in loop.vars for loop in loops)
            self._streams = _streams(lane.extent, machine.lanes) if folded else 1
        length = 1 if lane is None or by_rows else lane.extent
        # Short rows stay whole too, so that the length of their loop is known.
        short = isinstance(length, int) and length <= (_LONGEST_WHOLE if self._shared else 1)
        self._piece = 0 if short else self._streams * machine.lanes
        self.dims = (
            product(counter.extent for counter in body.counters),
            product(counter.extent for counter in self._shared),
            1 if short else (length + self._piece - 1) // self._piece,
            costs.work_of(values, body.counters, lane, machine.lanes),
        )

    def schedule(self, threads: int, sizes: Sequence[int]) -> Schedule:
        elements, rows, pieces, work = sizes
        return Schedule(min(useful_tasks(threads, work // 16), rows * pieces, elements), work // 16)

    def write(self, frame: Frame) -> None:
        lane, piece = self._lane, self._piece
        length = 1 if lane is None else frame.emitter.dim(lane.extent)
        pieces = ceil_div(length, piece) if piece else 1
        for row, first, last in frame.shared_loops(self._shared, pieces):
            start = first * piece if piece else 0
            size = smaller(last * piece, length) - start if piece else length
            for outer in row.loops(self._inner):
                inner = [outer] if lane is None else outer.vectors(lane, start, size, self._streams)
                for here in inner:
                    here.store(self._body.stores)


def _streams(extent: Dim, lanes: int) -> int:
    if not isinstance(extent, int) or extent >= 4 * STREAMS * lanes:
        return STREAMS
    return next((n for n in (STREAMS, 2) if extent % (n * lanes) == 0), 1)
