"""A segment's launches at given sizes: where their buffers lie, and the way that each is run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from devices.cuda.bindings import Refused
from devices.cuda.calls import Call, Loader, Place, Way, bind, enqueue
from devices.cuda.codegen import FAULT, PLAIN, SCRATCH, Code
from devices.cuda.memory.queue import Queue
from devices.cuda.runtime.prefetch import Fetcher
from devices.cuda.trial import Operand
from devices.cuda.tuning import Tuner
from devices.cuda.workspace import aligned, workspace_bytes
from devices.kernel.evaluate import Formula
from devices.segment import Launch, Ref, Segment, Workspace


@dataclass(frozen=True)
class Layout:
    """A run's bases are its operands, then its workspace, and then zero.

    The workspace has the temps at `offsets`, and the fault flag at `flag`.
    """

    segment: Segment
    constants: Sequence[Any]
    offsets: Sequence[int]
    flag: int

    @property
    def workspace(self) -> int:
        return workspace_bytes(self.segment, self.flag)

    @property
    def workspace_base(self) -> int:
        return len(self.segment.operand_bytes)

    def places(self, launch: Launch) -> dict[int, Place]:
        places = dict(enumerate(map(self._place, launch.buffers)))
        places[FAULT] = self.workspace_base, self.flag
        if launch.scratch is not None:
            places[SCRATCH] = self._place(launch.scratch)
        return places

    def _place(self, ref: Ref) -> Place:
        if ref.space == "constant":
            return self.workspace_base + 1, self.constants[ref.index].address
        if ref.space == "operand":
            return ref.index, 0
        return self.workspace_base, self.offsets[ref.index]


@dataclass(eq=False)
class Work:
    """A launch at its kernel's `sizes`. Once it has run, `calls` are those of the first way."""

    launch: Launch
    code: Code
    sizes: tuple[int, ...]
    ways: list[Way] | None = None
    calls: list[Call] | None = None


@dataclass(eq=False)
class Prepared:
    """A segment for one set of sizes."""

    sizes: tuple[int, ...]
    works: list[Work]
    operand_bytes: tuple[int, ...]
    layout: Layout
    #: Whether it has run with no graph since it last earned one.
    ran_directly: bool = False
    #: The captures that it may still fail.
    attempts: int = 3

    @property
    def calls(self) -> list[Call]:
        """Once it has run."""
        return [call for work in self.works for call in work.calls or ()]


class Launcher:
    """Prepares a segment for the values of its symbols, and runs it launch by launch."""

    def __init__(
        self,
        queue: Queue,
        segment: Segment,
        constants: Sequence[Any],
        codes: Sequence[Code],
        load: Loader,
        tuner: Tuner,
    ) -> None:
        self._queue, self._segment, self._constants = queue, segment, constants
        self._launches, self.load, self._tuner = list(zip(segment.launches, codes)), load, tuner
        launch_sizes = [size for launch in segment.launches for size in launch.sizes]
        self._formula = Formula([*segment.operand_bytes, *launch_sizes], segment.symbols)
        self._temp_bytes = Formula(segment.temps, segment.symbols)
        self._workspace = Workspace(segment)
        self._fetched = {fetch.temp for fetch in segment.fetches}

    def prepare(self, sizes: tuple[int, ...]) -> Prepared:
        offsets, temp_bytes = self._workspace.layout(sizes)
        layout = Layout(self._segment, self._constants, offsets, aligned(temp_bytes))
        values = iter(self._formula.at(sizes))
        operand_bytes = tuple(islice(values, len(self._segment.operand_bytes)))
        works = [
            Work(launch, code, tuple(islice(values, len(launch.sizes))))
            for launch, code in self._launches
        ]
        # A size that no grid can hold must fail before any launch has changed anything.
        for work in works:
            work.code.candidates(work.sizes)
        return Prepared(sizes, works, operand_bytes, layout)

    def run(self, prepared: Prepared, bases: Sequence[int]) -> None:
        """The caller holds the queue's lock."""
        layout = prepared.layout
        temps = bases[layout.workspace_base], layout.offsets
        with Fetcher(self._queue, self._segment.fetches, self._constants, *temps) as fetcher:
            for step, work in enumerate(prepared.works):
                fetcher.before(step)
                self._launch(prepared, work, bases)

    def _launch(self, prepared: Prepared, work: Work, bases: Sequence[int]) -> None:
        while True:
            calls = self._settle(prepared, work, bases) if work.calls is None else work.calls
            try:
                return enqueue(self._queue.gpu, calls, bases, self._queue.stream)
            except Refused as error:
                # A kernel with candidates stores to nothing that it reads, so it can restart.
                if not work.ways or work.ways[0].route == PLAIN:
                    raise
                self._tuner.refused(work.launch.kernel, work.sizes, work.ways[0], error)
                work.ways, work.calls = work.ways[1:], None

    def _settle(self, prepared: Prepared, work: Work, bases: Sequence[int]) -> list[Call]:
        launch, places = work.launch, prepared.layout.places(work.launch)
        if work.ways is None and len(candidates := work.code.candidates(work.sizes)) == 1:
            work.ways = [Way(candidates[0].name)]
        elif work.ways is None:
            temps = self._temp_bytes.at(prepared.sizes)

            def operand(slot: int, ref: Ref) -> Operand:
                address = bases[places[slot][0]] + places[slot][1]
                if ref.space == "constant":
                    return Operand(address, self._constants[ref.index].nbytes, True)
                sizes = prepared.operand_bytes if ref.space == "operand" else temps
                is_weight = ref.space == "temp" and ref.index in self._fetched
                return Operand(address, sizes[ref.index], is_weight)

            operands = [operand(slot, ref) for slot, ref in enumerate(launch.buffers)]
            scratch = 0 if launch.scratch is None else temps[launch.scratch.index]
            work.ways = self._tuner.ranking(launch.kernel, work.sizes, operands, scratch)
        work.calls = bind(work.code, work.sizes, work.ways[0], places, self.load)
        return work.calls
