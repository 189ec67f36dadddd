"""Memory mappings."""

import mmap

import numpy as np

from devices.kernel.dtypes import Array


def untouched(nbytes: int) -> Array:
    """Zeros that take no memory until they are used."""
    return np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), np.uint8)
