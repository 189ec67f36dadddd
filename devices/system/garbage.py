"""Slows the garbage collector during a compile, and trims the C heap afterwards."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

#: New objects between collections, in place of a few hundred. They take some tens of megabytes.
_THRESHOLD = 200_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Keeps the cycle collector from going over a growing graph again and again.

    Blocks may nest or overlap: the one that raised the threshold puts it back.
    """
    before, *older = gc.get_threshold()
    is_raised = 0 < before < _THRESHOLD
    try:
        if is_raised:
            gc.set_threshold(_THRESHOLD, *older)
        yield
    finally:
        if is_raised and gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(before)


def trim_heap() -> None:
    """glibc keeps what was freed below anything that lives, and all that ended threads freed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
