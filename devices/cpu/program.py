"""A loaded segment: for each set of sizes, a table of launches for the native runner."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

from devices.cache import DiskCache
from devices.cpu.runtime import layout
from devices.cpu.runtime.pool import POOL
from devices.cpu.tables import Table, Tables
from devices.cpu.target import CpuTarget
from devices.device import KernelFault, Poll
from devices.kernel.dtypes import Array
from devices.kernel.kernels import Kernel
from devices.kernel.shape_cache import ShapeCache
from devices.segment import Segment
from devices.system.mappings import untouched
from devices.tensor import AnyTensor
from memory import Allocator

_METH_FASTCALL = 0x80


class Program:
    def __init__(
        self,
        segment: Segment,
        constants: Sequence[Array],
        target: CpuTarget,
        cache: DiskCache,
        allocator: Allocator,
        threads: int,
    ) -> None:
        self._segment, self._constants = segment, constants
        self._target, self._cache, self._allocator = target, cache, allocator
        self._run = _builtin(target.routine("run", cache))
        # Now, so that the first call that is large enough for threads compiles nothing.
        self._work = target.routine("work", cache) if threads > 1 else 0
        self._libraries = target.load([launch.kernel for launch in segment.launches], cache)
        self._tables = Tables(segment, constants, target, self._addresses(), threads)
        self._calls = ShapeCache[tuple[int, ...], Table | None]()
        self._spares: list[Table] = []

    def _addresses(self) -> dict[Kernel, tuple[int, int]]:
        """Those of each kernel and of its helper."""
        kernels = {k: lib for k, lib in self._libraries.items() if isinstance(k, Kernel)}
        names = {kernel: self._target.generator(kernel).helper for kernel in kernels}
        helpers = {n: self._target.routine(n, self._cache) if n else 0 for n in {*names.values()}}
        return {k: (lib.address(k.digest), helpers[names[k]]) for k, lib in kernels.items()}

    def __call__(
        self, sizes: tuple[int, ...], operands: Sequence[AnyTensor], poll: Poll | None
    ) -> None:
        table, is_borrowed = self._calls.get(sizes), False
        if table is None:
            table, is_borrowed = self._prepare(sizes)
        words, nbytes = table.words, table.workspace
        if table.threads > POOL.threads:
            POOL.grow(table.threads, self._work)
        try:
            state = POOL.states.pop()
        except IndexError:
            state = untouched(layout.STATE_BYTES)
        operands = tuple(operands)
        workspace = self._allocator.allocate(nbytes) if nbytes else 0
        try:
            while (status := self._run(words, state, operands, workspace)) == layout.PAUSED:
                if poll:
                    poll()
        finally:
            if nbytes:
                self._allocator.free(workspace)
        # After an exception the state may be in the middle of a run, so it is dropped.
        POOL.states.append(state)
        if is_borrowed:
            self._spares.append(table)
        if status:
            raise KernelFault(self._segment.faults[status - 1])

    def _prepare(self, sizes: tuple[int, ...]) -> tuple[Table, bool]:
        """A table, and whether it is only borrowed. Sizes get their own when they come again."""
        if sizes in self._calls:
            table = self._tables.fill(self._tables.blank(), sizes)
            self._calls[sizes] = table
            return table, False
        self._calls.keep(sizes, None)
        try:
            spare = self._spares.pop()
        except IndexError:
            spare = self._tables.blank()
        return self._tables.fill(spare, sizes), True


@cache
def _builtin(address: int) -> Callable[[Array, Array, tuple[AnyTensor, ...], int], int]:
    """Native code as a built-in function, which takes a tenth of the time of a ctypes call."""
    name = ctypes.create_string_buffer(b"run")
    definition = (ctypes.c_void_p * 4)(ctypes.addressof(name), address, _METH_FASTCALL, None)
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    create = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    # The function holds its second argument, and so the memory of its own definition.
    made: Callable[..., int] = create(definition, (name, definition), None)
    return made
