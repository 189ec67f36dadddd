"""Sends weights that live in host memory to the GPU, while it works on earlier launches."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

from devices.cuda.memory.queue import Queue
from devices.segment import Fetch


class Prefetcher:
    """For one run. `constants` are in pinned memory, and temps lie at `offsets` from `start`."""

    def __init__(
        self,
        queue: Queue,
        fetches: Sequence[Fetch],
        constants: Sequence[Any],
        start: int,
        offsets: Sequence[int],
    ) -> None:
        self._queue, self._constants, self._start, self._offsets = queue, constants, start, offsets
        self._starting: dict[int, list[Fetch]] = defaultdict(list)
        for fetch in fetches:
            self._starting[fetch.start].append(fetch)
        #: By the step that must wait for them.
        self._events: dict[int, list[int]] = defaultdict(list)

    def before(self, step: int) -> None:
        """Starts the copies whose temps are now free, and has the step wait for its own."""
        queue, gpu = self._queue, self._queue.gpu
        if step in self._starting:
            queue.signal(queue.second_stream)
            for fetch in self._starting[step]:
                source, target = self._constants[fetch.constant], self._offsets[fetch.temp]
                gpu.copy(self._start + target, source.address, source.nbytes, queue.second_stream)
                self._events[fetch.reader].append(gpu.record(queue.second_stream))
        for event in self._events.pop(step, ()):
            gpu.wait(queue.stream, event)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """After an error, no copy may outlive the workspace."""
        if error is not None and self._starting:
            self._queue.wait_for(self._queue.second_stream)
            while self._events:
                for event in self._events.popitem()[1]:
                    self._queue.gpu.wait(self._queue.stream, event)
