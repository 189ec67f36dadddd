"""The process's own memory, as a source for allocators."""

import ctypes
import mmap
import os
import sys
from contextlib import suppress

from devices.system.mappings import anonymous
from memory import OutOfMemoryError

# Blocks from this size up get their own mapping, as the C heap may keep what is freed.
_SMALLEST_MAPPING = 128 << 10
_HUGE_PAGE = 2 << 20


class HostSource:
    """The process's own memory. Freeing a large block returns it to the system."""

    alignment = 64

    def __init__(self) -> None:
        self.capacity = _installed_bytes()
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


def _installed_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().total)
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def _map(nbytes: int) -> mmap.mmap:
    try:
        mapping = anonymous(nbytes)
    except OSError as error:
        raise MemoryError(f"cannot map {nbytes} bytes: {error.strerror}") from error
    if sys.platform == "linux" and nbytes >= _HUGE_PAGE:
        with suppress(OSError):  # Kernels built without huge pages refuse the advice.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping
