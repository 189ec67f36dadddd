"""What the programs of one context share: its memory, its graphs and each thread's faults."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from devices.cuda.memory.queue import Queue
from devices.cuda.memory.tensor import Block
from devices.device import KernelFault
from devices.kernel.dtypes import Array
from memory import Allocator

#: A context keeps at most this many graphs, and their memory is at most this share of the GPU's.
MOST_GRAPHS, GRAPH_SHARE = 64, 1 / 8
# A loop that never waits for the GPU has its fault flags read after this many segments.
_MOST_UNREAD_FLAGS = 1024


class Graph:
    """A captured segment. It owns the memory that it names, but for a stream's buffers.

    `copies` has the address in `block` of each operand that is copied in or out.
    """

    def __init__(
        self, queue: Queue, handle: int, block: Block, copies: dict[int, int], constants: object
    ) -> None:
        self.handle, self.block, self.copies, self.constants = handle, block, copies, constants
        destroy = partial(queue.gpu.destroy_graph, handle)
        weakref.finalize(self, queue.dispose, destroy).atexit = False


class _Flags(threading.local):
    """The fault flags that are on their way to the host, with the messages of their segments."""

    def __init__(self) -> None:
        self.unread: list[tuple[Array, Callable[[], None], Sequence[str]]] = []


class ContextState:
    def __init__(self, queue: Queue, allocator: Allocator) -> None:
        self.queue, self.allocator = queue, allocator
        self.graph_budget = int(queue.gpu.capacity * GRAPH_SHARE)
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()  # Least recently used first.
        self._flags = _Flags()
        # A block that waits to be reclaimed would keep all of its allocator's memory.
        weakref.finalize(self, queue.expedite_frees).atexit = False

    def allocate(self, nbytes: int, kind: type[Block] = Block) -> Block:
        """Raises OutOfMemoryError only if there is no room even without the graphs."""
        self.queue.gpu.libraries.check_process()
        self.queue.reclaim()
        try:
            return kind(self.queue, self.allocator, nbytes)
        except MemoryError:
            if not self.queue.reclaim(everything=True) and not self._graphs:
                raise
        self.drop_graphs()
        return kind(self.queue, self.allocator, nbytes)

    def graph(self, key: Hashable) -> Graph | None:
        with self.queue.lock:
            if key in self._graphs:
                self._graphs.move_to_end(key)
            return self._graphs.get(key)

    def keep(self, key: Hashable, graph: Graph) -> None:
        with self.queue.lock:
            graphs = self._graphs
            graphs[key] = graph
            while (
                len(graphs) > MOST_GRAPHS
                or sum(each.block.nbytes for each in list(graphs.values())) > self.graph_budget
            ):
                graphs.popitem(last=False)

    def graph_dropper(self, key: Hashable) -> Callable[[], object]:
        """For finalisers: drops a graph. It takes no lock, and keeps nothing alive."""
        reference = weakref.ref(self._graphs)
        return lambda: (graphs := reference()) and graphs.pop(key, None)

    def drop_graphs(self) -> None:
        with self.queue.lock:
            self._graphs.clear()

    def watch_faults(self, flag: int, messages: Sequence[str]) -> None:
        """Has this thread's next `synchronize` look at what the int32 at `flag` holds now."""
        code = np.zeros(1, np.int32)
        self._flags.unread.append((code, self.queue.download(code, flag), messages))
        if len(self._flags.unread) >= _MOST_UNREAD_FLAGS:
            self.synchronize()

    def synchronize(self) -> None:
        """Waits for the GPU, and raises this thread's earliest fault."""
        unread, self._flags.unread = self._flags.unread, []
        self.queue.synchronize()
        for code, complete, messages in unread:
            complete()
            if code[0]:
                raise KernelFault(messages[code[0] - 1])
