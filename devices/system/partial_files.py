"""Files that are being written under a temporary name, and those that a killed writer has left.

A writer holds a lock on its file, which the system releases when the process ends in any way.
"""

import os
import re
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from devices.system.files import open_descriptor
from devices.system.locks import lock_file, unlock_and_close

#: Where the file system has no locks, a file left alone for this long is taken to be abandoned.
_ABANDONED_SECONDS = 3600
#: Only a plain file is opened: no link is followed, and no pipe waited for.
if sys.platform == "win32":
    _PLAINLY = 0
else:
    _PLAINLY = os.O_NOFOLLOW | os.O_NONBLOCK


def create_partial(path: Path, mode: int = 0o600) -> BinaryIO:
    """A new file, which `remove_abandoned` spares until it is closed. Rename it before that."""
    while True:
        file = open(path, "xb", opener=partial(open_descriptor, mode=mode))  # noqa: SIM115
        with suppress(OSError):
            lock_file(file.fileno())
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
    descriptor = open_descriptor(path, os.O_WRONLY | _PLAINLY)
    try:
        try:
            lock_file(descriptor, wait=False)
        except BlockingIOError:
            return
        except OSError:
            if time.time() - os.fstat(descriptor).st_mtime < _ABANDONED_SECONDS:
                return
        path.unlink()
    finally:
        unlock_and_close(descriptor)
