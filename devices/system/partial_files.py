"""Files that are being written under a passing name, and those that a killed writer has left.

A writer holds a lock on its file, which the system releases when the process ends in any way.
"""

import fcntl
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

#: Where the file system has no locks, a file left alone for this long is taken to be abandoned.
_ABANDONED_SECONDS = 3600


def create_partial(path: Path) -> BinaryIO:
    """A new file, which `remove_abandoned` spares until it is closed. Rename it before that."""
    while True:
        file = path.open("xb")
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        if os.path.lexists(path):
            return file
        file.close()  # Another process removed it just before it was locked.


def remove_abandoned(folder: Path, names: re.Pattern[str]) -> None:
    """Removes the files with such names that nobody is writing."""
    with suppress(OSError):
        for name in filter(names.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                _remove_unless_locked(folder / name)


def _remove_unless_locked(path: Path) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            if time.time() - os.fstat(descriptor).st_mtime < _ABANDONED_SECONDS:
                return
        path.unlink()
    finally:
        with suppress(OSError):  # Closing alone would leave it with a child forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
