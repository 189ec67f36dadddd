"""The calls of a stream's step, in a form that stays the same while its length grows.

Kernels that depend on the length read their sizes from a table in device memory, which is written
before each replay. Their grids, and the memory of the graph, are those of the greatest length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from devices.cuda.calls import Call, Loader, Way, bind, placed
from devices.cuda.codegen.code import (
    Code,
    GemmCall,
    GemmStep,
    KernelCall,
    KernelStep,
    Pointer,
    Step,
    Unit,
)
from devices.cuda.runtime.launcher import Prepared, Work
from devices.cuda.workspace import aligned
from devices.kernel.evaluate import Formula
from devices.kernel.symbolic import Dim, Sym, substitute, symbols_of
from devices.segment import Segment

Sizes = tuple[int, ...]

# Bounds are the greatest values at this many lengths, and every step is checked against them.
_SAMPLES = 32
# A graph is not worth capturing for fewer steps than this.
_FEWEST_STEPS = 4
_ENTRY_BYTES = 8


class History:
    """The sizes of the latest steps on one set of buffers."""

    def __init__(self) -> None:
        self._sizes: list[Sizes] = []

    def add(self, sizes: Sizes) -> None:
        self._sizes = [*self._sizes[-2:], sizes]

    @property
    def stride(self) -> Sizes | None:
        """What each of the last two steps added to the sizes, if that was the same."""
        strides = [tuple(b - a for a, b in zip(*pair)) for pair in pairwise(self._sizes)]
        is_steady = len(strides) == 2 and strides[0] == strides[1]
        return strides[0] if is_steady and min(strides[0], default=0) >= 0 else None


class Unsteady(Exception):
    """No one list of calls would serve the coming steps."""


class _Live(NamedTuple):
    """A launch that follows the length: its calls at the greatest, each with its row's start."""

    way: Way
    calls: list[tuple[KernelCall | GemmCall, int]]


class Schedule:
    """The calls for the steps from that of `prepared`, which has run, until the buffers are full.

    The table lies in the workspace, at `table`.
    """

    def __init__(self, prepared: Prepared, stride: Sizes, buffers: Sequence[int]) -> None:
        segment, sizes = prepared.layout.segment, prepared.sizes
        if (room := _room(segment, sizes, stride, buffers)) < _FEWEST_STEPS:
            raise Unsteady
        counts = sorted({room * n // _SAMPLES for n in range(_SAMPLES + 1)} | {_FEWEST_STEPS})
        self._samples = [tuple(a + n * b for a, b in zip(sizes, stride)) for n in counts]
        self._soon = counts.index(_FEWEST_STEPS) + 1
        self._symbols, self._works = segment.symbols, prepared.works
        self._steady = {s: size for s, size, more in zip(self._symbols, sizes, stride) if not more}
        self._sampled: dict[Dim, list[int]] = {}
        # The table's entries, what must stay as it is, and what must not pass a bound.
        self._entries: list[Dim] = []
        self._fixed: dict[Dim, int] = dict(self._steady.items())
        self._bounds: dict[Dim, int] = {}
        # Alike layers share their rows.
        alike = {(work.code, work.launch.sizes): work for work in self._works}
        self._live = {key: self._live_launch(work) for key, work in alike.items()}

        self.operand_bytes = tuple(map(self._bound, segment.operand_bytes))
        offsets, temp_bytes = segment.plan.offsets(list(map(self._bound, segment.temps)))
        self.table = aligned(temp_bytes)
        flag = self.table + aligned(_ENTRY_BYTES * len(self._entries))
        self.layout = replace(prepared.layout, offsets=offsets, flag=flag)
        self._formula = Formula([*self._entries, *self._fixed, *self._bounds], self._symbols)
        self._expected = tuple(self._fixed.values())

    def calls(self, load: Loader) -> list[Call]:
        units = {
            _live_unit(code, call): None
            for (code, _), live in self._live.items()
            for call, _ in (live.calls if live else ())
            if isinstance(call, KernelCall)
        }
        load.compile_ahead(list(units))
        return [call for work in self._works for call in self._calls_of(work, load)]

    def rows(self, sizes: Sizes) -> Sizes | None:
        """The table for a step, or None if the calls cannot serve it."""
        values, count = self._formula.at(sizes), len(self._entries)
        end = count + len(self._expected)
        fits = all(value <= bound for value, bound in zip(values[end:], self._bounds.values()))
        return values[:count] if fits and values[count:end] == self._expected else None

    def _calls_of(self, work: Work, load: Loader) -> Iterator[Call]:
        places, live = self.layout.places(work.launch), self._live[work.code, work.launch.sizes]
        if live is None:
            assert work.ways
            yield from bind(work.code, work.sizes, work.ways[0], places, load)
            return
        for call, start in live.calls:
            pointers = placed(call.pointers, places)
            if isinstance(call, GemmCall):
                yield Call(call.gemm._replace(algorithm=live.way.algorithm), pointers)
                continue
            function = load.functions(_live_unit(work.code, call), call.wide)[call.function]
            row = self.layout.workspace_base, self.table + _ENTRY_BYTES * start
            yield Call((function, call.blocks, call.threads), (*pointers, row), (), call.shared)

    def _live_launch(self, work: Work) -> _Live | None:
        """By the best way whose calls stay the same. None if the length does not matter to it."""
        sizes = [substitute(size, self._steady) for size in work.launch.sizes]
        if not any(isinstance(size, Sym) for size in sizes):
            return None
        known = dict(zip(work.launch.kernel.sizes, sizes))
        for way in work.ways or ():
            (route,) = (route for route in work.code.routes if route.name == way.route)
            steps, fixed = [], [substitute(route.usable, known)]
            for step in route.steps:
                if any(self._values(enabled := substitute(step.enabled, known))):
                    steps.append(step)
                    fixed += [substitute(dim, known) for dim in _unchangeable(step)]
                else:
                    fixed.append(enabled)
            if all(len(set(self._values(dim)[: self._soon])) == 1 for dim in fixed):
                self._fixed |= {dim: self._values(dim)[0] for dim in fixed}
                return _Live(way, [each for step in steps for each in self._enter(step, known)])
        raise Unsteady

    def _enter(
        self, step: Step, known: dict[Sym, Dim]
    ) -> Iterator[tuple[KernelCall | GemmCall, int]]:
        """Gives a kernel its row of the table."""

        def now(dim: Dim) -> int:
            return self._values(substitute(dim, known))[0]

        if isinstance(step, GemmStep):
            if now(step.enabled) and (product := step.call(now)) is not None:
                yield product, 0
            return
        row = [substitute(dim, known) for dim in step.live_row()]
        greatest = replace(
            step,
            blocks=self._bound(row[0]),
            pointers=tuple(
                Pointer(slot, 0 if n in step.shifted else offset)
                for n, (slot, offset) in enumerate(step.pointers)
            ),
            values=(),
            reach=tuple(self._bound(substitute(dim, known)) for dim in step.reach),
        )
        if (call := greatest.call(now)) is not None:
            yield call, len(self._entries)
            self._entries += row

    def _bound(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        values = self._values(dim)
        # One that rises and falls may be greater between the samples.
        slack = 0 if values == sorted(values) else max(values) // 4 + 1
        return self._bounds.setdefault(dim, max(values) + slack)

    def _values(self, dim: Dim) -> list[int]:
        """At each sample."""
        if dim not in self._sampled:
            formula = Formula([dim], self._symbols)
            self._sampled[dim] = [formula.at(sizes)[0] for sizes in self._samples]
        return self._sampled[dim]


def _room(segment: Segment, sizes: Sizes, stride: Sizes, buffers: Sequence[int]) -> int:
    """The steps until the buffers are full, if their greatest size is their capacity."""
    known = dict(zip(segment.symbols, sizes))
    shaping = symbols_of(*(segment.operand_bytes[n] for n in buffers))
    capacity = max((known[symbol] for symbol in shaping), default=0)
    steps = [(capacity - size) // more for size, more in zip(sizes, stride) if more]
    return min(steps, default=_FEWEST_STEPS)


def _unchangeable(step: KernelStep | GemmStep) -> list[Dim]:
    """What a graph holds of a step, and a table cannot."""
    if isinstance(step, GemmStep):
        return [step.enabled, *step.dims()]
    offsets = [pointer.offset for n, pointer in enumerate(step.pointers) if n not in step.shifted]
    return [step.threads, *offsets]


def _live_unit(code: Code, call: KernelCall) -> Unit:
    unit = code.unit(call.function).live
    assert unit is not None
    return unit
