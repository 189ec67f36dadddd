"""Proves, without reading it, that memory which maps a file privately has not changed.

A write to such a page replaces it by a copy, which Linux's page table shows. Until then it has what
the file has, and the file's timestamps show any write to that. Elsewhere nothing can be proved.
"""

import mmap
import os
import sys
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress

from devices.system.files import SETTLED_NS, stamp_of, timestamps_every_write

#: The top byte of an entry of the page table, for pages that are absent or are the file's own.
_CLEAN = bytes(n for n in range(256) if not n & 0xC0 or n & 0x20)


class CleanPages:
    """Watches some ranges of this process's addresses."""

    def __init__(self) -> None:
        self._mappings: list[list[str]] | None = None
        #: For each path, a descriptor and its timestamps; None if they prove nothing.
        self._files: dict[str, tuple[int, tuple[int, ...]] | None] = {}
        self._pages: list[range] = []
        self._faults: tuple[int, ...] = ()

    def add(self, address: int, nbytes: int) -> bool:
        """Whether the range is clean, and so is watched from now on."""
        pages = range(address // mmap.PAGESIZE, (address + nbytes - 1) // mmap.PAGESIZE + 1)
        with suppress(OSError):
            if sys.platform == "linux" and self._maps_a_file(pages) and _are_clean([pages]):
                self._pages, self._faults = _joined([*self._pages, pages]), ()
                return True
        return False

    def are_unchanged(self) -> bool:
        if sys.platform == "win32" or not self._pages:
            return True
        import resource

        if any(file and stamp_of(os.fstat(file[0])) != file[1] for file in self._files.values()):
            return False
        # The first write to a page is a fault. With none since the last look, there is no need.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        faults = os.getpid(), usage.ru_minflt, usage.ru_majflt
        if faults != self._faults and not _are_clean(self._pages):
            return False
        self._faults = faults
        return True

    def _maps_a_file(self, pages: range) -> bool:
        if self._mappings is None:
            with open("/proc/self/maps", errors="surrogateescape") as lines:
                self._mappings = [line.rstrip("\n").split(maxsplit=5) for line in lines]
        for span, modes, _, _, inode, *path in self._mappings:
            start, end = (int(each, 16) // mmap.PAGESIZE for each in span.split("-"))
            if start <= pages.start and pages.stop <= end and modes[3] == "p" and inode != "0":
                if path[0] not in self._files:
                    self._files[path[0]] = self._opened(path[0], int(inode))
                return self._files[path[0]] is not None
        return False

    def _opened(self, path: str, inode: int) -> tuple[int, tuple[int, ...]] | None:
        weakref.finalize(self, os.close, descriptor := os.open(path, os.O_RDONLY))
        if os.fstat(descriptor).st_ino != inode or not timestamps_every_write(descriptor):
            return None
        stamp = stamp_of(os.fstat(descriptor))
        return (descriptor, stamp) if time.time_ns() - stamp[-1] > SETTLED_NS else None


def _are_clean(spans: Iterable[range]) -> bool:
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        for pages in spans:
            table.seek(8 * pages.start)
            entries = table.read(8 * len(pages))
            if len(entries) < 8 * len(pages) or entries[7::8].translate(None, _CLEAN):
                return False
    return True


def _joined(spans: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if joined and span.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    return joined
