"""Times both allocators, and CUDA's and CuPy's pools, on one seeded sequence of requests."""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from bench.gpu.timing import milliseconds
from devices import get_device
from devices.cuda.memory.ordered_pool import StreamOrderedPool
from devices.tensor import Storage
from memory import create_allocator

_REQUESTS, _LIVE = 200, 8


def compare(emulated: bool) -> None:
    device = get_device("cuda:0")
    exponents = np.random.default_rng(0).uniform(8, 14 if emulated else 25, _REQUESTS)
    sizes = [int(2**exponent) for exponent in exponents]
    # Each gives an object that frees its block when dropped, as CuPy's pool does.
    sources: dict[str, Callable[[int], object]] = {
        name: partial(Storage, create_allocator(name, device.memory))
        for name in ("naive", "pooled")
    }
    sources["CUDA's pool"] = partial(Storage, StreamOrderedPool(device.memory))
    if not emulated:
        import cupy

        sources["CuPy's pool"] = cupy.cuda.MemoryPool().malloc
    for name, allocate in sources.items():
        each = milliseconds(partial(_churn, allocate, sizes)) / _REQUESTS
        print(f"  {name:12} {1e3 * each:9.2f}")


def _churn(allocate: Callable[[int], object], sizes: list[int]) -> None:
    deque(map(allocate, sizes), maxlen=_LIVE)
