"""CUDA's own stream-ordered pool behind our interface, as a baseline."""

import threading
import weakref
from functools import partial

from devices.cuda.memory.queue import Memory
from devices.device import DeviceError
from memory import Allocator, InvalidFreeError, Source, Stats


class StreamOrderedPool(Allocator):
    """It is for measuring, and has no limits.

    The driver does not report its raw calls, so each change in reserved bytes that `stats` sees
    counts as one. That is exact only if it is called after each request.
    """

    def __init__(
        self, source: Source, *, limit: int | None = None, idle_limit: int | None = None
    ) -> None:
        if not isinstance(source, Memory) or limit is not None:
            raise ValueError("CUDA's stream-ordered pool is for a GPU with no memory_limit")
        self._queue, self._gpu = source.queue, source.queue.gpu
        try:
            self._pool = self._gpu.create_pool()
        except DeviceError as error:
            raise ValueError(f"CUDA's stream-ordered pool cannot be used: {error}") from error
        destroy = partial(self._gpu.destroy_pool, self._pool)
        weakref.finalize(self, self._queue.dispose, destroy).atexit = False
        self._blocks: dict[int, int] = {}
        self._live = self._peak_live = self._requests = 0
        self._seen, self._lock = Stats(), threading.Lock()

    def allocate(self, nbytes: int) -> int:
        address = self._gpu.allocate_in_order(self._pool, nbytes or 1, self._queue.stream)
        self._blocks[address] = nbytes
        self._requests += 1
        self._live += nbytes
        self._peak_live = max(self._peak_live, self._live)
        return address

    def free(self, address: int) -> None:
        if address not in self._blocks:
            raise InvalidFreeError(f"address {address:#x} was freed twice, or never allocated here")
        self._live -= self._blocks.pop(address)
        self._queue.dispose(partial(self._gpu.free_in_order, address, self._queue.stream))

    def stats(self) -> Stats:
        with self._lock:
            reserved, old = self._gpu.pool_bytes(self._pool), self._seen
            misses = old.misses + (reserved > old.reserved)
            self._seen = Stats(
                live=self._live,
                reserved=reserved,
                peak_live=self._peak_live,
                peak_reserved=max(old.peak_reserved, reserved),
                hits=self._requests - misses,
                misses=misses,
                raw_allocations=misses,
                raw_frees=old.raw_frees + (reserved < old.reserved),
            )
            return self._seen

    def trim(self) -> None:
        self._queue.synchronize()  # Blocks count as freed once the stream has come to them.
        self._gpu.trim_pool(self._pool)
