"""Where the bytes of constants lie: aligned for kernels, and resident only while needed."""

import mmap
from collections.abc import Iterable

import numpy as np

from devices.kernel.dtypes import Array

#: A cache line, and the widest vector.
ALIGNMENT = 64


def bytes_of(array: Array) -> Array:
    """An array's elements in row-major order, as bytes. It copies only what is strided."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def aligned(array: Array) -> Array:
    """The array itself if it starts on a cache line, and else a copy that does."""
    return _copy(array) if array.ctypes.data % ALIGNMENT and not array.dtype.hasobject else array


def detached(array: Array) -> Array:
    """Like `aligned`, but never a view of a file, since any view keeps all of a file mapped."""
    return aligned(array) if _mapping_under(array) is None else _copy(array)


def drop_pages(arrays: Iterable[Array]) -> None:
    """Makes the files under these arrays no longer resident. They are read again if needed."""
    for mapping in set(map(_mapping_under, arrays)):
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)


def _copy(array: Array) -> Array:
    block = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, block, -block.ctypes.data % ALIGNMENT)
    copy[...] = array
    copy.flags.writeable = False
    return copy


def _mapping_under(array: Array) -> mmap.mmap | None:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    # Dropping the pages of a private, writable mapping would lose what was written to it.
    if isinstance(owner, memoryview) and owner.readonly and isinstance(owner.obj, mmap.mmap):
        return owner.obj
    return None
