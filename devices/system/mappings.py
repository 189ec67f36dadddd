"""Memory mappings."""

import mmap
from collections.abc import Iterable

import numpy as np

from devices.kernel.dtypes import Array


def untouched(nbytes: int) -> Array:
    """Zeros that take no memory until they are used."""
    return np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), np.uint8)


def map_file(descriptor: int, nbytes: int) -> Array:
    """A file's bytes, read-only. It stays mapped for as long as any view of them lives."""
    return np.frombuffer(mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_READ), np.uint8)


def file_under(array: Array) -> mmap.mmap | None:
    """The read-only mapping that an array is a view of, if any."""
    owner: object = array
    while isinstance(owner, np.ndarray):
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
