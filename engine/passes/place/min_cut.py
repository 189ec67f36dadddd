"""Moves work to one device wherever that saves copies, by a minimum cut."""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

_UNCUT = 1 << 256
_SOURCE, _SINK = object(), object()


@dataclass(eq=False)
class Link:
    """Costs `weight` for each device beyond the first among `fixed` and those of `members`."""

    weight: int = 0
    members: dict[Hashable, None] = field(default_factory=dict)
    fixed: set[int] = field(default_factory=set)


def worth_moving(
    links: Iterable[Link],
    assignment: Mapping[Hashable, int],
    movable: Collection[Hashable],
    device: int,
) -> list[Hashable]:
    """The smallest set of `movable` members whose move to `device` gives the least cost."""
    network = _Network()  # Those on the source's side of the cut move.
    for link in links:
        staying = set(link.fixed)
        groups: dict[int, list[Hashable]] = defaultdict(list)
        for member in link.members:
            if member in movable and assignment[member] != device:
                groups[assignment[member]].append(member)
            else:
                staying.add(assignment[member])
        everyone = [member for group in groups.values() for member in group]
        leaving = [group for current, group in groups.items() if current not in staying]
        if device not in staying:
            # Paid if any member moves, unless all that share a device do, and so empty it.
            together = len(groups) == len(leaving) == 1
            network.charge(everyone, leaving.pop() if together else [_SINK], link.weight)
        for group in leaving:
            network.charge([_SOURCE], group, link.weight)
    return [vertex for vertex in network.source_side() if vertex in movable]


class _Network:
    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)

    def charge(self, moved: Iterable[Hashable], left: Iterable[Hashable], weight: int) -> None:
        """Adds `weight` to a cut in which any of `moved` moves and any of `left` does not."""
        start, end = object(), object()
        self._connect(start, end, weight)
        for vertex in moved:
            self._connect(vertex, start, _UNCUT)
        for vertex in left:
            self._connect(end, vertex, _UNCUT)

    def source_side(self) -> Iterable[Hashable]:
        """Fills the shortest path with room until none is left, as Edmonds and Karp do."""
        while _SINK in (before := self._search()):
            path, vertex = [], _SINK
            while vertex is not _SOURCE:
                path.append((before[vertex], vertex))
                vertex = before[vertex]
            flow = min(self._room[tail][head] for tail, head in path)
            for tail, head in path:
                self._room[tail][head] -= flow
                self._room[head][tail] += flow
        return before

    def _connect(self, tail: Hashable, head: Hashable, room: int) -> None:
        self._room[tail][head] = room
        self._room[head].setdefault(tail, 0)

    def _search(self) -> dict[Hashable, Hashable]:
        """For each vertex that the source reaches, the one before it."""
        before: dict[Hashable, Hashable] = {_SOURCE: _SOURCE}
        queue: deque[Hashable] = deque(before)
        while queue and _SINK not in before:
            tail = queue.popleft()
            for head, room in self._room[tail].items():
                if room and head not in before:
                    before[head] = tail
                    queue.append(head)
        return before
