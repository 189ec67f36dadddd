"""Allocators by name, built in or plugged in."""

import pkgutil
from collections.abc import Callable

from memory.allocator import Allocator
from memory.baselines import ExactSizeAllocator, NaiveAllocator
from memory.pooled import PooledAllocator
from memory.source import Source

_factories: dict[str, Callable[..., Allocator]] = {
    "naive": NaiveAllocator,
    "exact": ExactSizeAllocator,
    "pooled": PooledAllocator,
}


def register_allocator(name: str, factory: Callable[..., Allocator]) -> None:
    """Make `name` stand for `factory(source, limit=..., idle_limit=...)`."""
    _factories[name] = factory


def allocator_names() -> tuple[str, ...]:
    """Return the registered names, built-in ones first."""
    return tuple(_factories)


def create_allocator(
    name: str, source: Source, *, limit: int | None = None, idle_limit: int | None = None
) -> Allocator:
    """Build a registered allocator, or "package.module:Class". A bad name is a ValueError."""
    factory = find_allocator(name)
    try:
        allocator = factory(source, limit=limit, idle_limit=idle_limit)
    except TypeError as error:
        raise ValueError(
            f"allocator {name!r} cannot be built from (source, limit=, idle_limit=): {error}"
        ) from error
    if not isinstance(allocator, Allocator):
        raise ValueError(
            f"allocator {name!r} gave a {type(allocator).__name__}, not a memory.Allocator"
        )
    return allocator


def find_allocator(name: str) -> Callable[..., Allocator]:
    """Return what builds an allocator of this name, or raise ValueError."""
    if name in _factories:
        return _factories[name]
    if ":" not in name:
        raise ValueError(
            f"unknown allocator {name!r}: use {', '.join(_factories)}, "
            'or "package.module:Class" for your own'
        )
    try:
        factory: Callable[..., Allocator] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import allocator {name!r}: {error}") from error
    return factory
