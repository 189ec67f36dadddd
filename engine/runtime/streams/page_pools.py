"""The memory of a paged KV cache, on its devices, and the flat step that runs over it."""

import math
from collections import Counter
from collections.abc import Mapping

from devices.device import Poll
from devices.kernel.dtypes import Array
from devices.kernel.kernels import PAGE
from devices.registry import get_device
from engine.config import HOST
from engine.graph import paging
from engine.graph.carrying import STEP
from engine.graph.types import TensorType
from engine.runtime.compilation.executable import Executable
from engine.runtime.execution.binding import Binding, Runner
from engine.runtime.streams.state_tensors import StateCopier, StateTensor, leading, within
from memory import OutOfMemoryError

#: By default, the share of a device's free memory that sequences in progress may take.
_HOST_SHARE, _DEVICE_SHARE = 0.5, 0.8
#: By default, the pools grow no further than this for pages that are only cached.
_CACHED_BYTES = 1 << 30
#: Copying more would be a pause. The host then takes all the addresses that the pools may need,
#: which cost no memory until they are written to.
_MOST_COPIED = 32 << 20


class PagePools:
    """See `engine.graph.paging`. `limit` and `cache_limit` are in pages, for a BlockAllocator."""

    def __init__(
        self, executable: Executable, binding: Binding, runner: Runner, context: int | None
    ) -> None:
        self._runner, self._binding, self._config = runner, binding, executable.config
        self._copier = StateCopier(binding.context, binding.advise)
        params, homes = runner.params[STEP], runner.param_devices[STEP]
        first = list(params).index(paging.PORTS[-1].name) + 1
        self._fed, self._pools = list(params)[:first], list[StateTensor]()
        #: The bytes of one page of every pool, by device.
        self.page_bytes: Counter[str] = Counter()
        for declared, home in zip(list(params.values())[first:], homes[first:]):
            assert isinstance(declared, TensorType)
            page = tuple(size for size in declared.shape if isinstance(size, int))
            self._pools.append(self._copier.blank(home, declared.dtype, (0, *page), None))
            self.page_bytes[home] += math.prod(page) * declared.dtype.itemsize
        self.limit, self.cache_limit = self._limits(executable, -(-(context or 1) // PAGE))

    def run(self, feed: Mapping[str, Array], poll: Poll | None) -> Array:
        """Gives a row of logits, or of a choice, for each of `paging.ROWS`."""
        arguments = [*(feed[name] for name in self._fed), *(pool.tensor for pool in self._pools)]
        try:
            rows: Array = self._runner.invoke(STEP, arguments, poll=poll, kept=len(self._pools))[0]
        except OutOfMemoryError as error:
            self._binding.advise(error)
            raise
        return rows

    def grow(self, pages: int) -> int:
        """Makes room for at least that many, and says for how many."""
        is_free = (
            self.page_bytes.keys() == {HOST} and not self._config.for_device(HOST).memory_limit
        )
        if is_free and pages * self.page_bytes[HOST] > _MOST_COPIED:
            pages = max(pages, self.cache_limit)
        before = self._pools[0].shape[0]
        try:
            # One at a time, so that old and new are never all in memory at once.
            for n, old in enumerate(self._pools):
                new = self._binding.context(old.device).sparse(
                    old.tensor.dtype, (pages, *old.shape[1:])
                )
                self._copier.copy(StateTensor(new), old.box, old, old.box)
                self._pools[n] = StateTensor(new)
        except MemoryError:
            self._pools = [leading(pool, before) for pool in self._pools]
            raise
        return pages

    def copy(self, source: int, target: int) -> None:
        for pool in self._pools:
            old, new = (within(pool.box, 0, page, page + 1) for page in (source, target))
            self._copier.copy(pool, new, pool, old)

    def release(self) -> None:
        """Gives all the pages back to the allocators."""
        self._pools = [
            self._copier.blank(pool.device, pool.tensor.dtype, (0, *pool.shape[1:]), None)
            for pool in self._pools
        ]

    def _limits(self, executable: Executable, context: int) -> tuple[int, int]:
        budget, nbytes = executable.compiler.budget, self.page_bytes.total()
        if self._config.kv_cache_limit is not None:
            return (self._config.kv_cache_limit // nbytes,) * 2
        planned = budget.profile.largest.flat[paging.PAGES] if budget.planned else 0
        if budget.partition is not None:  # The rest of each device is spoken for.
            return planned, planned
        pages = min(self._room(device) // size for device, size in self.page_bytes.items())
        return max(pages, planned, context), min(pages // 2, _CACHED_BYTES // nbytes)

    def _room(self, device: str) -> int:
        free = get_device(device).free_bytes() or _CACHED_BYTES
        if (limit := self._config.for_device(device).memory_limit) is not None:
            free = min(free, limit - self._binding.context(device).allocator.stats().live)
        return int(free * (_HOST_SHARE if device == HOST else _DEVICE_SHARE))
