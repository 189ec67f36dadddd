"""Memory mappings."""

import ctypes
import mmap
from collections.abc import Iterable

import numpy as np

from devices.kernel.dtypes import Array

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def discard(address: int, nbytes: int, small_pages: bool) -> None:
    """Gives up the contents of the whole pages in a block, so that they are no longer resident.

    With `small_pages`, a later write makes only one small page resident again, and not a huge one.
    """
    start, end = address + -address % mmap.PAGESIZE, address + nbytes
    if (length := end - end % mmap.PAGESIZE - start) > 0:
        _madvise(start, length, mmap.MADV_DONTNEED)
        if advice := getattr(mmap, "MADV_NOHUGEPAGE" if small_pages else "MADV_HUGEPAGE", None):
            _madvise(start, length, advice)


def untouched(nbytes: int) -> Array:
    """Zeros that take no memory until they are used."""
    return np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), np.uint8)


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
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)
