"""Where allocators get raw memory: the interface, and the host's implementation."""

import contextlib
import ctypes
import mmap
import os
from typing import Protocol

from memory.errors import OutOfMemoryError

# Blocks from this size up get their own mapping, as the C heap may keep what is freed.
_SMALLEST_MAPPING = 128 << 10
_HUGE_PAGE = 2 << 20


class Source(Protocol):
    """A device's raw memory. Every address it gives is a multiple of `alignment`."""

    alignment: int

    def allocate(self, nbytes: int) -> int:
        """Return the address of `nbytes` new bytes, or raise MemoryError."""

    def free(self, address: int, nbytes: int) -> None:
        """Take back a whole block that `allocate` gave."""


class HostSource:
    """The process's own memory. Freeing a large block returns it to the system."""

    alignment = 64

    def __init__(self) -> None:
        self.capacity = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self._blocks: dict[int, bytearray | mmap.mmap] = {}

    def allocate(self, nbytes: int) -> int:
        # A system that overcommits would grant this, and kill the process when it is touched.
        if nbytes > self.capacity:
            raise OutOfMemoryError(nbytes, 0, self.capacity)
        block = _map(nbytes) if nbytes >= _SMALLEST_MAPPING else bytearray(nbytes + self.alignment)
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        address += -address % self.alignment
        self._blocks[address] = block
        return address

    def free(self, address: int, nbytes: int) -> None:
        del self._blocks[address]


def _map(nbytes: int) -> mmap.mmap:
    try:
        # Private, so that a forked child never writes into its parent's tensors.
        mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot map {nbytes} bytes: {error.strerror}") from error
    if nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Kernels built without huge pages refuse the advice.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping
