"""Builds a segment's table, as `runtime.layout` describes it, quickly for each new set of sizes."""

from collections.abc import Mapping, Sequence

import numpy as np

from devices.cpu.codegen.generator import EXTRAS, Generator
from devices.cpu.runtime import layout
from devices.cpu.runtime.pool import POOL
from devices.cpu.target import CpuTarget
from devices.kernel.dtypes import Array
from devices.kernel.evaluate import Formula
from devices.kernel.kernels import Kernel
from devices.kernel.symbolic import Dim, substitute
from devices.segment import Jump, Launch, Ref, Segment, Workspace

#: In a shorter run, letting other Python threads in costs more than it gives them.
_SHORTEST_UNLOCKED_CYCLES = 20_000
_MOST_CYCLES = 1 << 60


class Tables:
    """A template, in which the words that vary are holes.

    They are filled from one list: the temps' offsets, and then for each distinct launch its tasks,
    cycles, extras and sizes.
    """

    def __init__(
        self,
        segment: Segment,
        constants: Sequence[Array],
        target: CpuTarget,
        addresses: Mapping[Kernel, tuple[int, int]],
    ) -> None:
        self._constants = [constant.ctypes.data for constant in constants]
        self._words = [POOL.address, 0, 0, 0]
        self._holes: dict[int, int] = {}
        self._generators: list[Generator] = []
        self._loops = any(isinstance(step, Jump) for step in segment.steps)
        dims: list[Dim] = []
        firsts: dict[tuple[Kernel, tuple[Dim, ...]], int] = {}
        starts, free = [], len(segment.temps)
        for step in segment.steps:
            starts.append(len(self._words))
            if isinstance(step, Jump):
                self._words += [0, 0, 0, int(step.unless is not None)]
                if step.unless is not None:
                    self._buffer(step.unless)
                continue
            if (step.kernel, step.sizes) not in firsts:
                firsts[step.kernel, step.sizes] = free
                free += 2 + EXTRAS + len(step.sizes)
                self._generators.append(generator := target.generator(step.kernel))
                values = dict(zip(step.kernel.sizes, step.sizes))
                dims += [*(substitute(dim, values) for dim in generator.dims), *step.sizes]
            self._launch(step, *addresses[step.kernel], firsts[step.kernel, step.sizes])
        starts.append(len(self._words))
        for start, step in zip(starts, segment.steps):
            if isinstance(step, Jump):
                self._words[start + layout.STEP_TASKS // 8] = 8 * starts[step.target]
        self._words[layout.TABLE_BYTES // 8] = 8 * len(self._words)
        self._template = np.array(self._words, np.int64)
        self._places, self._sources = np.array([*self._holes.items()], np.intp).reshape(-1, 2).T
        self._steps = len(segment.steps)
        self._workspace, self._formula = Workspace(segment), Formula(dims, segment.symbols)

    def build(self, sizes: tuple[int, ...], threads: int) -> tuple[Array, int, int]:
        """The table, the bytes of its workspace, and the most threads that it uses."""
        (offsets, nbytes), values = self._workspace.layout(sizes), self._formula.at(sizes)
        numbers, start, most_tasks, most_cycles = list(offsets), 0, 1, 0
        for generator in self._generators:
            middle = start + len(generator.dims)
            tasks, cycles, extras = generator.schedule(threads, values[start:middle])
            start = middle + len(generator.kernel.sizes)
            numbers += (tasks, min(cycles, _MOST_CYCLES), *extras, *[0] * (EXTRAS - len(extras)))
            numbers += values[middle:start]
            most_tasks, most_cycles = max(most_tasks, tasks), max(most_cycles, cycles)
        table = self._template.copy()
        table[self._places] = np.array(numbers, np.int64)[self._sources]
        is_short = not self._loops and most_cycles * self._steps < _SHORTEST_UNLOCKED_CYCLES
        table[layout.TABLE_THREADS // 8], table[layout.TABLE_HOLDS_LOCK // 8] = threads, is_short
        return table, nbytes, min(threads, most_tasks)

    def _launch(self, launch: Launch, function: int, helper: int, first: int) -> None:
        self._words.append(function)
        self._hole(first)
        self._hole(first + 1)
        self._words.append(3 + len(launch.buffers) + len(launch.sizes) + EXTRAS)
        self._words += [0, layout.FAULT_BASE, helper, layout.NO_BASE]
        for ref in (launch.scratch, *launch.buffers):
            self._buffer(ref)
        sizes = range(first + 2 + EXTRAS, first + 2 + EXTRAS + len(launch.sizes))
        for source in (*sizes, *range(first + 2, first + 2 + EXTRAS)):
            self._hole(source)
            self._words.append(layout.NO_BASE)

    def _hole(self, source: int) -> None:
        self._holes[len(self._words)] = source
        self._words.append(0)

    def _buffer(self, ref: Ref | None) -> None:
        if ref is None or ref.space == "constant":
            self._words += [0 if ref is None else self._constants[ref.index], layout.NO_BASE]
        elif ref.space == "operand":
            self._words += [0, layout.FIRST_OPERAND_BASE + ref.index]
        else:
            self._hole(ref.index)
            self._words.append(layout.WORKSPACE_BASE)
