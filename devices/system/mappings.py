"""Memory mappings."""

import ctypes
import mmap
import sys
from collections.abc import Iterable

import numpy as np

from devices.kernel.dtypes import Array
from devices.system import win32

if sys.platform != "win32":
    _madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def discard(address: int, nbytes: int, small_pages: bool) -> None:
    """Gives up the contents of the whole pages in a block, so that they are no longer resident.

    With `small_pages`, a later write makes only one small page resident again, and not a huge one.
    """
    start, end = address + -address % mmap.PAGESIZE, address + nbytes
    if (length := end - end % mmap.PAGESIZE - start) <= 0:
        return
    if sys.platform == "win32":
        win32.forget_pages(start, length)
        win32.evict_pages(start, length)
    elif sys.platform == "linux":
        _madvise(start, length, mmap.MADV_DONTNEED)
        _madvise(start, length, mmap.MADV_NOHUGEPAGE if small_pages else mmap.MADV_HUGEPAGE)
    else:
        _madvise(start, length, mmap.MADV_FREE)  # There, MADV_DONTNEED keeps the contents.


def anonymous(nbytes: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    # Private, so that a forked child never writes into its parent's tensors.
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)


def untouched(nbytes: int) -> Array:
    """Zeros that take no memory until they are used."""
    return np.frombuffer(anonymous(nbytes), np.uint8)


def map_file(descriptor: int, nbytes: int) -> Array:
    """A file's bytes, read-only. It stays mapped for as long as any view of them lives."""
    return np.frombuffer(mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_READ), np.uint8)


def file_under(array: Array) -> mmap.mmap | None:
    """The read-only mapping that an array is a view of, if any."""
    owner: object = array
    while hasattr(owner, "base"):  # `as_strided` puts an object between that is no array.
        owner = owner.base
    # Dropping the pages of a private, writable mapping would lose what was written to it.
    if isinstance(owner, memoryview) and owner.readonly and isinstance(owner.obj, mmap.mmap):
        return owner.obj
    return None


def drop_pages(arrays: Iterable[Array]) -> None:
    """Makes the files under these arrays no longer resident. They are read again if needed."""
    for mapping in set(map(file_under, arrays)):
        if mapping is None:
            continue
        if sys.platform == "win32":
            win32.evict_pages(np.frombuffer(mapping, np.uint8).ctypes.data, len(mapping))
        else:
            mapping.madvise(mmap.MADV_DONTNEED)
