"""The order of the process's locks, and what a fork does with them.

A thread that holds a lock may only take one from further down:

1. `COMPILE_LOCK`, for all tracing, compiling and loading of code.
2. A back end's own: the pool of workers, a GPU's modules, and then a GPU's queue.
3. The standard library's, such as those of `logging` and `concurrent.futures`, a crew's, and file
   locks.
4. The list of allocators, and then each allocator, which `memory.allocator` holds across a fork.

A fork takes 1, 3 and 4 in that order, so a child never inherits half a job. It does not wait for
2: a child starts with a new pool, and may not use a GPU.
"""

import fcntl
import os
import threading
from collections.abc import Callable, Iterator

# A fork runs the hook that was registered last first, and these register theirs when imported.
from concurrent.futures import thread as _pools  # noqa: F401
from contextlib import contextmanager, suppress

from memory import allocator as _allocators  # noqa: F401

COMPILE_LOCK = threading.RLock()
os.register_at_fork(
    before=COMPILE_LOCK.acquire,
    after_in_parent=COMPILE_LOCK.release,
    after_in_child=COMPILE_LOCK.release,
)


def in_forked_child(reset: Callable[[], None]) -> None:
    """Has each forked child call `reset`, for state that belongs to the parent's threads."""
    os.register_at_fork(after_in_child=reset)


@contextmanager
def locked_file(path: os.PathLike[str]) -> Iterator[int]:
    """The descriptor of a file, made if need be, that no other process or thread has locked."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        # Closing alone would leave the lock with a child that was forked meanwhile.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
