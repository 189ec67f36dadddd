"""Measures what a GPU can do at best: cuBLASLt's large products, and a kernel that only reads."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import numpy as np

from devices.cuda.bindings import Gemm, Layout, Refused
from devices.cuda.memory.queue import Queue
from devices.cuda.memory.tensor import Block
from devices.cuda.target import compiler_options
from devices.device import Ceiling
from devices.kernel.dtypes import F16, F32, I8, I32, DType
from memory import NaiveAllocator

# Work grows until one call takes this long, by when no cache holds it and no launch counts.
_LONG_ENOUGH = 5e-4
_SIDES = [128 << n for n in range(7)]
_READ_BYTES = [1 << n for n in range(17, 32, 2)]
_CALLS, _ROUNDS = 4, 3
_THREADS, _BYTES_A_THREAD = 256, 64
# The memory holds zeros, which the compiler cannot know.
_READ = """
struct alignas(16) Words { unsigned at[4]; };
extern "C" __global__ void read_all(Words* data) {
  const Words* own = data + (long long)blockIdx.x * 1024 + threadIdx.x;
  const Words got[4] = {own[0], own[256], own[512], own[768]};
  unsigned bits = 0;
#pragma unroll
  for (int n = 0; n < 16; ++n) bits |= got[n / 4].at[n % 4];
  if (bits) data->at[0] = bits;
}
"""


def measure(queue: Queue) -> Ceiling:
    """The rate of 16-bit floats is that of float16, which every GPU has."""
    gpu = queue.gpu
    cubin, _ = gpu.libraries.compile(_READ, compiler_options(gpu.arch))
    read = gpu.load(cubin, ["read_all"])["read_all"]
    with queue.lock:
        rates = {"fp32": _best(partial(_multiplying, queue, F32, F32), _SIDES)}
        for name, types in (("bf16", (F16, F16)), ("int8", (I8, I32))):
            rates[name] = rates["fp32"]  # Narrow numbers can always be multiplied as float32.
            with suppress(Refused):
                rates[name] = _best(partial(_multiplying, queue, *types), _SIDES)
        return Ceiling(rates, _best(partial(_reading, queue, read), _READ_BYTES))


def _best(attempt: Callable[[int], tuple[int, float]], sizes: Iterable[int]) -> float:
    """The rate at the last size that is needed and fits. `attempt` gives work, and its seconds."""
    rate = None
    for size in sizes:
        try:
            work, seconds = attempt(size)
        except MemoryError:
            if rate is None:
                raise
            break
        rate = work / seconds
        if seconds >= _LONG_ENOUGH:
            break
    assert rate is not None
    return rate


def _reading(queue: Queue, function: int, nbytes: int) -> tuple[int, float]:
    block, blocks = _block(queue, nbytes), nbytes // (_THREADS * _BYTES_A_THREAD)
    queue.gpu.zero(block.address, nbytes, queue.stream)
    launch = partial(queue.gpu.launch, function, blocks, _THREADS, [block.address], queue.stream)
    return nbytes, _seconds(queue, launch)


def _multiplying(queue: Queue, operands: DType, result: DType, side: int) -> tuple[int, float]:
    """Of random numbers, since zeros draw less power and so run at a higher clock."""
    numbers = np.random.default_rng(0).normal(0, 40 if operands == I8 else 1, 65521)
    matrix = np.resize(numbers.clip(-127, 127).astype(operands), side * side)
    both, out = _block(queue, matrix.nbytes), _block(queue, matrix.size * result.itemsize)
    queue.upload(both.address, matrix)
    layout = Layout(side, side, side, 0)
    gemm = Gemm(layout, layout, layout, 1, True, False, False, False, "fp32", operands, result)
    addresses = [both.address] * 2 + [out.address] * 3
    return 2 * side**3, _seconds(queue, partial(queue.gpu.gemm, gemm, addresses, queue.stream))


def _block(queue: Queue, nbytes: int) -> Block:
    return Block(queue, NaiveAllocator(queue.memory), nbytes)


def _seconds(queue: Queue, call: Callable[[], None]) -> float:
    def calls() -> None:
        for _ in range(_CALLS):
            call()

    times = []
    for _ in range(_ROUNDS):
        call()  # This keeps the GPU busy while the host starts the clock.
        times.append(queue.gpu.time(queue.stream, calls))
    return min(times) / _CALLS
