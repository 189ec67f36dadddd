"""Device memory with an owner, and tensors as views of it.

A tensor in host memory is a C-contiguous NumPy array; on any other device it is a `Tensor`.
"""

import _thread
import math
from typing import Any, TypeAlias

from devices.kernel.dtypes import Array, DType
from memory import Allocator


class Storage:
    """A block that goes back to its allocator when the last reference to it does."""

    __slots__ = ("__weakref__", "address", "allocator", "nbytes")

    def __init__(self, allocator: Allocator, nbytes: int) -> None:
        self.address = allocator.allocate(nbytes)
        self.allocator, self.nbytes = allocator, nbytes

    def __del__(self) -> None:
        try:
            if hasattr(self, "allocator"):
                self.allocator.free(self.address)
        except KeyboardInterrupt:
            # Python drops what a finaliser raises, so Ctrl-C is sent again from outside it.
            _thread.start_new_thread(_thread.interrupt_main, ())


class Tensor:
    """A dense, row-major array on the named device. `base` keeps its memory alive."""

    __slots__ = ("__weakref__", "address", "base", "device", "dtype", "shape")

    def __init__(
        self, device: str, base: Any, address: int, dtype: DType, shape: tuple[int, ...]
    ) -> None:
        self.device, self.base, self.address = device, base, address
        self.dtype, self.shape = dtype, shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reshape(self, shape: tuple[int, ...]) -> "Tensor":
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {list(self.shape)} to {list(shape)}")
        return type(self)(self.device, self.base, self.address, self.dtype, shape)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)} on {self.device})"


AnyTensor: TypeAlias = Array | Tensor
