"""Files that are read, renamed and deleted by several processes at once."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from devices.system import win32


def open_descriptor(path: str | os.PathLike[str], flags: int) -> int:
    """A binary file, which can be renamed or deleted while it is open."""
    if sys.platform == "win32":
        return win32.open_descriptor(path, flags)
    return os.open(path, flags, 0o666)


def open_to_read(path: Path) -> BinaryIO:
    return open(path, "rb", opener=open_descriptor)


def read_at(descriptor: int, length: int, offset: int) -> bytes:
    """Up to `length` bytes. Any number of threads may read one descriptor."""
    if sys.platform == "win32":
        return win32.read_at(descriptor, length, offset)
    return os.pread(descriptor, length, offset)


def changed_ns(descriptor: int) -> int:
    """When a file last changed in any way. Unlike its modification time, no copy preserves it."""
    if sys.platform == "win32":
        return win32.changed_ns(descriptor)  # There, st_ctime is when the file was made.
    return os.fstat(descriptor).st_ctime_ns


def replace(new: Path, path: Path, aside: Path) -> None:
    """Renames `new` to `path`. Whoever has the old file open or mapped goes on reading that.

    Windows can rename such a file but not replace it. So there it first becomes `aside`, which is
    left for the caller to remove later if it cannot be deleted yet.
    """
    try:
        new.replace(path)
    except PermissionError:
        if sys.platform != "win32" or not (path.is_file() and os.access(path, os.W_OK)):
            raise
        path.rename(aside)
        try:
            new.replace(path)
        except BaseException:
            aside.rename(path)
            raise
        with suppress(OSError):
            aside.unlink()


def cache_home() -> Path:
    """Where this user's programs keep their caches. It may start with a tilde."""
    local = os.environ.get("LOCALAPPDATA") if sys.platform == "win32" else None
    return Path(os.environ.get("XDG_CACHE_HOME") or local or "~/.cache")
