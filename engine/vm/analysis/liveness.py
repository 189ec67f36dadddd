"""Liveness over a list of steps with jumps, for registers and for a segment's buffers alike."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import pairwise
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Liveness(Generic[T]):
    """Step n reads `reads[n]`, then overwrites `writes[n]`, then goes to one of `successors[n]`."""

    def __init__(
        self,
        reads: Sequence[Collection[T]],
        writes: Sequence[Collection[T]],
        successors: Sequence[Sequence[int]],
    ) -> None:
        self._reads, self._writes, self._successors = reads, writes, successors
        starts = {0}
        for position, targets in enumerate(successors):
            if tuple(targets) != (position + 1,):
                starts.update(targets, [position + 1])
        bounds = sorted(starts | {len(reads)})
        self._blocks = [range(start, end) for start, end in pairwise(bounds)]
        #: What is live on reaching the first step, each target of a jump, and the step after one.
        self.on_entry: dict[int, set[T]] = {start: set() for start in bounds}
        changed = True
        while changed:
            changed = False
            for block in reversed(self._blocks):
                live = self._on_exit(block)
                for position in reversed(block):
                    live.difference_update(writes[position])
                    live.update(reads[position])
                changed |= live != self.on_entry[block.start]
                self.on_entry[block.start] = live

    def after_each(self) -> Iterator[tuple[int, set[T]]]:
        """Each position, last first, with what is live after it. The set is reused."""
        for block in reversed(self._blocks):
            live = self._on_exit(block)
            for position in reversed(block):
                yield position, live
                live.difference_update(self._writes[position])
                live.update(self._reads[position])

    def _on_exit(self, block: range) -> set[T]:
        return set().union(*(self.on_entry[target] for target in self._successors[block[-1]]))
