"""CuPy's memory pool behind our interface, as the baseline on a GPU."""

from dataclasses import replace
from typing import Any

from memory.allocator import Allocator, Stats
from memory.baselines import NaiveAllocator
from memory.errors import InvalidFreeError
from memory.source import Source


class CupyPool(Allocator):
    """CuPy decides what to keep and split, and draws on `source`, so that raw calls are counted.

    It is for measuring: its counters are exact only on one thread, and it has no `idle_limit`.
    """

    def __init__(
        self, source: Source, *, limit: int | None = None, idle_limit: int | None = None
    ) -> None:
        self._raw = raw = NaiveAllocator(source, limit=limit)
        try:
            from cupy import cuda

            chunks = cuda.PythonFunctionAllocator(
                lambda nbytes, device: raw.allocate(nbytes),
                lambda address, device: raw.free(address),
            )
            self._pool = cuda.MemoryPool(chunks.malloc)
            cuda.runtime.getDeviceCount()  # Fails if CuPy sees no GPU.
        except (ImportError, RuntimeError) as error:
            raise ValueError(f"CuPy's pool cannot be used: {error}") from error
        self._blocks: dict[int, tuple[Any, int]] = {}
        self._live = self._peak_live = self._requests = 0

    def allocate(self, nbytes: int) -> int:
        block = self._pool.malloc(nbytes or 1)
        self._blocks[block.ptr] = block, nbytes
        self._requests += 1
        self._live += nbytes
        self._peak_live = max(self._peak_live, self._live)
        return int(block.ptr)

    def free(self, address: int) -> None:
        if address not in self._blocks:
            raise InvalidFreeError(f"address {address:#x} was freed twice, or never allocated here")
        self._live -= self._blocks.pop(address)[1]

    def stats(self) -> Stats:
        raw = self._raw.stats()
        hits, misses = self._requests - raw.raw_allocations, raw.raw_allocations
        return replace(raw, live=self._live, peak_live=self._peak_live, hits=hits, misses=misses)

    def trim(self) -> None:
        self._pool.free_all_blocks()
