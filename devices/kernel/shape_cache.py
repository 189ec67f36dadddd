"""A small bounded cache, for what depends on the shapes of recent calls."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class ShapeCache(dict[K, V]):
    """Read it as a dict, from any thread, with no lock. When it is full the oldest quarter goes."""

    __slots__ = ("most",)

    def __init__(self, most: int = 64) -> None:
        self.most = most

    def keep(self, key: K, value: V) -> V:
        if len(self) >= self.most:
            for old in list(self)[: -(self.most * 3 // 4)]:
                self.pop(old, None)
        self[key] = value
        return value
