"""Runs a segment: launch by launch at first, and as one CUDA graph once its sizes come again.

For a stream's step, it is enough that they grow steadily.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from devices.cuda.calls import Call, enqueue
from devices.cuda.memory.tensor import Block, Buffer
from devices.cuda.runtime.decode_graph import History, Schedule, Unsteady
from devices.cuda.runtime.launcher import Launcher, Layout, Prepared
from devices.cuda.state import Graph, Session
from devices.cuda.workspace import graph_block, operands_read
from devices.device import DeviceError, Poll
from devices.kernel.shape_cache import ShapeCache
from devices.segment import Segment
from devices.tensor import AnyTensor

# The captures that may fail for one set of buffers.
_ATTEMPTS = 3


class _Course:
    """The steps on one set of a stream's buffers. It lasts no longer than the first of them."""

    def __init__(self, session: Session, addresses: dict[int, int]) -> None:
        #: The address of each operand that is a buffer.
        self.addresses = addresses
        self.history, self.attempts = History(), _ATTEMPTS
        #: The latest step that had no graph, and the schedule of the graph under `key`.
        self.direct: Prepared | None = None
        self.schedule: Schedule | None = None
        self.key = object()
        weakref.finalize(self, session.forgetter(self.key)).atexit = False


class CudaProgram:
    def __init__(
        self, session: Session, segment: Segment, constants: Sequence[AnyTensor], launcher: Launcher
    ) -> None:
        self._session, self._queue, self._segment = session, session.queue, segment
        self._constants, self._launcher = tuple(constants), launcher
        self._read = operands_read(segment)
        self._written = range(segment.inputs, segment.inputs + segment.outputs)
        self._prepared = ShapeCache[tuple[int, ...], Prepared]()
        self._courses: weakref.WeakKeyDictionary[Buffer, _Course] = weakref.WeakKeyDictionary()

    def __call__(
        self, sizes: tuple[int, ...], operands: Sequence[AnyTensor], poll: Poll | None
    ) -> None:
        tensors: Sequence[Any] = operands
        if self._segment.donated:
            self._step(sizes, tensors)
            return
        prepared = self._prepare(sizes)
        graph = self._session.graph(prepared)
        if graph is None and prepared.ran_directly and prepared.attempts:
            # Should the graph be evicted, these sizes must come twice more to earn another.
            prepared.ran_directly = False
            graph = self._capture(prepared, prepared.calls, prepared.layout, prepared.operand_bytes)
            prepared.attempts -= graph is None
        if graph is None:
            self._run(prepared, tensors)
        else:
            self._replay(graph, prepared.layout, tensors)

    def _step(self, sizes: tuple[int, ...], tensors: Sequence[Any]) -> None:
        """A graph names a stream's buffers where they lie, so it is for those buffers alone."""
        addresses = {n: x.address for n, x in enumerate(tensors) if isinstance(x.base, Buffer)}
        if not addresses or not self._session.allocator.caches:
            self._run(self._prepare(sizes), tensors)
            return
        first = tensors[next(iter(addresses))].base
        course = self._courses.get(first)
        if course is None or course.addresses != addresses:
            course = self._courses[first] = _Course(self._session, addresses)
        course.history.add(sizes)
        if self._follow(course, sizes, tensors):
            return
        if not (self._plan(course, sizes) and self._follow(course, sizes, tensors)):
            prepared = self._prepare(sizes)
            self._run(prepared, tensors)
            course.direct = prepared

    def _follow(self, course: _Course, sizes: tuple[int, ...], tensors: Sequence[Any]) -> bool:
        graph, schedule = self._session.graph(course.key), course.schedule
        rows = schedule.rows(sizes) if graph and schedule else None
        if graph is None or schedule is None or rows is None:
            return False
        self._queue.upload(graph.block.address + schedule.table, np.array(rows, np.int64))
        self._replay(graph, schedule.layout, tensors)
        course.direct = None
        return True

    def _plan(self, course: _Course, sizes: tuple[int, ...]) -> bool:
        """Captures a graph for this step and the next ones, if the last one shows the way."""
        stride = course.history.stride
        if stride is None or course.direct is None or not course.attempts:
            return False
        try:
            schedule = Schedule(course.direct, stride, list(course.addresses))
        except Unsteady:
            return False
        calls, donated = schedule.calls(self._launcher.load), course.addresses
        graph = self._capture(course.key, calls, schedule.layout, schedule.operand_bytes, donated)
        course.attempts -= graph is None or schedule.rows(sizes) is None
        if graph is not None:
            course.schedule = schedule
        return graph is not None

    def _prepare(self, sizes: tuple[int, ...]) -> Prepared:
        known = self._prepared.get(sizes)
        return known or self._prepared.keep(sizes, self._launcher.prepare(sizes))

    def _run(self, prepared: Prepared, tensors: Sequence[Any]) -> None:
        nbytes = prepared.layout.workspace
        workspace = self._session.allocate(nbytes) if nbytes else None
        start = workspace.address if workspace else 0
        with self._queue.lock:
            self._clear(start + prepared.layout.flag, self._queue.stream)
            self._launcher.run(prepared, [*(tensor.address for tensor in tensors), start, 0])
            self._watch(start + prepared.layout.flag)
        prepared.ran_directly = True

    def _clear(self, flag: int, stream: int) -> None:
        if self._segment.faults:
            self._queue.gpu.zero(flag, 4, stream)

    def _watch(self, flag: int) -> None:
        if self._segment.faults:
            self._session.watch(flag, self._segment.faults)

    def _capture(
        self,
        key: Hashable,
        calls: Sequence[Call],
        layout: Layout,
        operand_bytes: Sequence[int],
        donated: Mapping[int, int] | None = None,
    ) -> Graph | None:
        """None if it is not worth it, or fails. The `donated` operands are used where they lie."""
        session, queue, donated = self._session, self._queue, donated or {}
        found = graph_block(self._segment, len(calls), layout.workspace, operand_bytes, donated)
        if found is None or not session.allocator.caches or found[1] > session.graph_budget:
            return None
        offsets, nbytes = found
        try:
            block = Block(queue, session.allocator, nbytes)
            own = {n: block.address + offset for n, offset in offsets.items()}
            bases = [
                *(donated.get(n) or own[n] for n in range(len(operand_bytes))),
                block.address,
                0,
            ]

            def work(stream: int) -> None:
                self._clear(block.address + layout.flag, stream)
                enqueue(queue.gpu, calls, bases, stream)

            handle = queue.capture(work)
        except (MemoryError, DeviceError):
            # Launching directly needs less memory, no other thread can spoil it, and it reports
            # any error that lasts.
            return None
        graph = Graph(queue, handle, block, own, self._constants)
        session.keep(key, graph)
        return graph

    def _replay(self, graph: Graph, layout: Layout, tensors: Sequence[Any]) -> None:
        queue, copies = self._queue, graph.copies
        with queue.lock:
            for n in self._read:
                if n in copies:
                    queue.copy_from(queue, copies[n], tensors[n].address, tensors[n].nbytes)
            queue.gpu.replay(graph.handle, queue.stream)
            for n in self._written:
                if n in copies:
                    queue.copy_from(queue, tensors[n].address, copies[n], tensors[n].nbytes)
            self._watch(graph.block.address + layout.flag)
