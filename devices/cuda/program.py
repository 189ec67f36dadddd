"""Runs a segment: launch by launch at first, and as one CUDA graph once its sizes come again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from devices.cuda.codegen import FAULT, SCRATCH, Code, KernelCall, Unit
from devices.cuda.seam import Gemm
from devices.cuda.session import Graph, Session
from devices.cuda.tensor import Block
from devices.device import Poll
from devices.kernel.evaluate import Formula
from devices.kernel.kernels import Scatter, stored_slots
from devices.kernel.shape_cache import ShapeCache
from devices.segment import Ref, Segment, Workspace
from devices.tensor import AnyTensor

# A graph has fixed addresses, so operands are copied in and out. Copying this many bytes takes
# about as long as the launch from Python that the graph saves.
_BYTES_WORTH_A_LAUNCH = 8 << 20
_ALIGNMENT = 256


@dataclass(frozen=True)
class _Call:
    """A kernel (`function`, `blocks`, `threads`) or a product, and its arguments.

    A pointer is a byte offset from one of the run's bases: an operand, the workspace, or zero.
    """

    work: tuple[int, int, int] | Gemm
    pointers: tuple[tuple[int, int], ...]
    values: tuple[int, ...]
    shared: int = 0


@dataclass(eq=False)
class _Prepared:
    """A segment for one set of sizes. The fault flag is at `flag` in the workspace."""

    calls: list[_Call]
    operand_bytes: tuple[int, ...]
    flag: int
    workspace: int
    suits_graph: bool
    ran_directly: bool = False


class CudaProgram:
    def __init__(
        self,
        session: Session,
        segment: Segment,
        constants: Sequence[AnyTensor],
        codes: Sequence[Code],
        functions: Callable[[Unit, bool], dict[str, int]],
    ) -> None:
        self._session, self._queue, self._segment = session, session.queue, segment
        self._constants = tuple(constants)
        self._read = _operands_read(segment)
        self._written = range(segment.inputs, segment.inputs + segment.outputs)
        self._prepare = _Preparer(session, segment, self._constants, codes, functions)
        self._prepared = ShapeCache[tuple[int, ...], _Prepared]()

    def __call__(
        self, sizes: tuple[int, ...], operands: Sequence[AnyTensor], poll: Poll | None
    ) -> None:
        prepared = self._prepared.get(sizes) or self._prepared.keep(sizes, self._prepare(sizes))
        if not prepared.calls:
            return
        tensors: Sequence[Any] = operands
        addresses = [tensor.address for tensor in tensors]
        graph = self._session.graph(prepared)
        if graph is None and prepared.suits_graph and prepared.ran_directly:
            graph = self._capture(prepared)
        if graph is not None:
            self._replay(graph, prepared, addresses)
            return
        workspace = self._session.allocate(prepared.workspace) if prepared.workspace else None
        start = workspace.address if workspace else 0
        with self._queue.lock:
            self._enqueue(prepared, [*addresses, start, 0], self._queue.stream)
            self._watch(start + prepared.flag)
        prepared.ran_directly = True

    def _enqueue(self, prepared: _Prepared, bases: Sequence[int], stream: int) -> None:
        gpu = self._queue.gpu
        if self._segment.faults:
            gpu.zero(bases[-2] + prepared.flag, 4, stream)
        for call in prepared.calls:
            pointers = [bases[base] + offset for base, offset in call.pointers]
            if isinstance(call.work, Gemm):
                gpu.gemm(call.work, pointers, stream)
            else:
                gpu.launch(*call.work, [*pointers, *call.values], stream, call.shared)

    def _watch(self, flag: int) -> None:
        if self._segment.faults:
            self._session.watch(flag, self._segment.faults)

    def _capture(self, prepared: _Prepared) -> Graph | None:
        # Should the graph be evicted, these sizes must come twice more to earn another.
        prepared.ran_directly = False
        nbytes = _graph_bytes(prepared.workspace, prepared.operand_bytes)
        try:
            block = Block(self._queue, self._session.allocator, nbytes)
            bases = [*_operand_copies(block, prepared), block.address, 0]
            handle = self._queue.capture(lambda stream: self._enqueue(prepared, bases, stream))
        except MemoryError:
            prepared.suits_graph = False  # Launching directly needs less.
            return None
        graph = Graph(self._queue, handle, block, self._constants)
        self._session.keep(prepared, graph)
        return graph

    def _replay(self, graph: Graph, prepared: _Prepared, addresses: Sequence[int]) -> None:
        queue, nbytes = self._queue, prepared.operand_bytes
        copies = _operand_copies(graph.block, prepared)
        with queue.lock:
            for n in self._read:
                queue.copy_from(queue, copies[n], addresses[n], nbytes[n])
            queue.gpu.replay(graph.handle, queue.stream)
            for n in self._written:
                queue.copy_from(queue, addresses[n], copies[n], nbytes[n])
            self._watch(graph.block.address + prepared.flag)


class _Preparer:
    """Works out a segment's calls for the values of its symbols."""

    def __init__(
        self,
        session: Session,
        segment: Segment,
        constants: Sequence[Any],
        codes: Sequence[Code],
        functions: Callable[[Unit, bool], dict[str, int]],
    ) -> None:
        self._session, self._segment, self._constants = session, segment, constants
        self._codes, self._functions = codes, functions
        # Each copy round a replay costs the host nearly as much as a launch.
        self._copies = len(_operands_read(segment)) + segment.outputs
        launch_sizes = [size for launch in segment.launches for size in launch.sizes]
        self._formula = Formula([*segment.operand_bytes, *launch_sizes], segment.symbols)
        self._workspace = Workspace(segment)

    def __call__(self, sizes: tuple[int, ...]) -> _Prepared:
        offsets, temp_bytes = self._workspace.layout(sizes)
        values = iter(self._formula.at(sizes))
        operand_bytes = tuple(islice(values, len(self._segment.operand_bytes)))
        flag = _aligned(temp_bytes)
        in_workspace, absolute = len(operand_bytes), len(operand_bytes) + 1

        def place(ref: Ref) -> tuple[int, int]:
            if ref.space == "constant":
                return absolute, self._constants[ref.index].address
            return (ref.index, 0) if ref.space == "operand" else (in_workspace, offsets[ref.index])

        calls = []
        for launch, code in zip(self._segment.launches, self._codes):
            places = {**dict(enumerate(map(place, launch.buffers))), FAULT: (in_workspace, flag)}
            if launch.scratch is not None:
                places[SCRATCH] = place(launch.scratch)
            for call in code.calls(tuple(islice(values, len(launch.sizes)))):
                pointers = tuple((places[s][0], places[s][1] + at) for s, at in call.pointers)
                if isinstance(call, KernelCall):
                    function = self._functions(code.unit(call.function), call.wide)[call.function]
                    grid = function, call.blocks, call.threads
                    calls.append(_Call(grid, pointers, call.values, call.shared))
                else:
                    calls.append(_Call(call.gemm, pointers, ()))

        workspace = flag + _ALIGNMENT if self._segment.temps or self._segment.faults else 0
        suits_graph = (
            self._session.allocator.caches
            and not self._segment.lent
            and len(calls) >= max(self._copies, 2)
            and sum(operand_bytes) <= len(calls) * _BYTES_WORTH_A_LAUNCH
            and _graph_bytes(workspace, operand_bytes) <= self._session.graph_budget
        )
        return _Prepared(calls, operand_bytes, flag, workspace, suits_graph)


def _operands_read(segment: Segment) -> list[int]:
    """The operands whose contents matter when the call starts."""
    read: dict[int, bool] = {}
    for launch in segment.launches:
        body = launch.kernel.body
        stored = [] if isinstance(body, Scatter) else stored_slots(body)
        for slot, ref in sorted(enumerate(launch.buffers), key=lambda item: item[0] in stored):
            if ref.space == "operand":
                read.setdefault(ref.index, slot not in stored)
    # An output that no kernel touches is copied back, so it must be copied in as well.
    count = segment.inputs + segment.outputs
    return [n for n in range(count) if read.get(n, n >= segment.inputs)]


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _graph_bytes(workspace: int, operand_bytes: Sequence[int]) -> int:
    return workspace + sum(_aligned(nbytes + 1) for nbytes in operand_bytes)


def _operand_copies(block: Block, prepared: _Prepared) -> list[int]:
    """Where a graph keeps each operand: behind its workspace."""
    addresses, end = [], block.address + prepared.workspace
    for nbytes in prepared.operand_bytes:
        addresses.append(end)
        end += _aligned(nbytes + 1)
    return addresses
