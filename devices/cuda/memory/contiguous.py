"""Dense copies of other libraries' strided GPU arrays, such as a transposed or a sliced tensor."""

import math
from collections.abc import Sequence

from devices.cuda.memory.queue import Queue
from devices.cuda.memory.tensor import Block, CudaTensor
from memory import PooledAllocator

_THREADS = 256
#: The most memory that is kept on a GPU between such copies.
_IDLE_BYTES = 64 << 20
_WORDS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_SOURCE = """
extern "C" __global__ void gather({word}* out, const {word}* in, long long count{parameters}) {{
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= count) return;
  long long rest = at, from = 0;
{axes}  out[at] = in[from];
}}
"""


class _Copy(Block):
    """It keeps the original alive, since the kernel that reads it may only be queued."""

    __slots__ = ("original",)
    original: CudaTensor


class ContiguousCopier:
    """An array is adopted before any model is known, so this has a pool of its own."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._pool = PooledAllocator(queue.memory, idle_limit=_IDLE_BYTES)

    def dense(self, tensor: CudaTensor, strides: Sequence[int]) -> CudaTensor:
        """`tensor` has the address of the first element, and `strides` count bytes."""
        queue, itemsize = self._queue, tensor.dtype.itemsize
        word = math.gcd(max(_WORDS), itemsize, tensor.address, *strides)
        axes = [*zip(tensor.shape, (stride // word for stride in strides)), (itemsize // word, 1)]
        numbers = [number for axis in reversed(axes) if axis[0] != 1 for number in axis]
        queue.reclaim()
        block = _Copy(queue, self._pool, tensor.nbytes)
        block.original, count = tensor, tensor.nbytes // word
        arguments = [block.address, tensor.address, count, *numbers]
        function = queue.gpu.compile(_source(word, len(numbers) // 2), "gather")
        queue.gpu.launch(function, -(-count // _THREADS), _THREADS, arguments, queue.stream)
        return block.view(tensor.dtype, tensor.shape)

    def trim(self) -> None:
        self._pool.trim()


def _source(word: int, rank: int) -> str:
    sizes = "".join(f", long long size{n}, long long step{n}" for n in range(rank))
    axes = "".join(f"  from += rest % size{n} * step{n}, rest /= size{n};\n" for n in range(rank))
    return _SOURCE.format(word=_WORDS[word], parameters=sizes, axes=axes)
