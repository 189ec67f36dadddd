"""The process's one pool of worker threads, and the state of calls. Neither is ever freed."""

import ctypes
import threading
from contextlib import suppress

from devices.cpu.runtime import layout
from devices.kernel.dtypes import Array
from devices.system.locks import in_forked_child
from devices.system.mappings import untouched
from devices.system.threads import prepare_to_wait

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Pool:
    def __init__(self) -> None:
        self._memory = untouched(layout.POOL_QUEUES + layout.MOST_THREADS * layout.QUEUE_BYTES)
        self.address: int = self._memory.ctypes.data
        #: Those that can work on a job, the caller included.
        self.threads = 1
        #: The states of calls that are not in use.
        self.states: list[Array] = []
        self._lock = threading.Lock()
        in_forked_child(self._forget_workers)

    def grow(self, threads: int, routine: int) -> None:
        """A job is done even with no workers, so a thread that cannot be started is no error."""
        with self._lock:
            while self.threads < threads:
                number, self.threads = self.threads, self.threads + 1
                queue = self.address + layout.POOL_QUEUES + number * layout.QUEUE_BYTES
                prepare_to_wait(queue + layout.QUEUE_MUTEX, queue + layout.QUEUE_CONDITION)
                worker = threading.Thread(
                    target=self._work, args=(routine, number), name=f"engine-{number}", daemon=True
                )
                with suppress(RuntimeError):
                    worker.start()

    def _work(self, routine: int, number: int) -> None:
        scratch = untouched(layout.THREAD_SCRATCH)
        _Worker(routine)(self.address, number, scratch.ctypes.data)

    def _forget_workers(self) -> None:
        self._memory.fill(0)
        self.threads, self._lock = 1, threading.Lock()


POOL = Pool()
