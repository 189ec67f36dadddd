"""Type inference where control flow merges: for a branch's results and a loop's carried values."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from devices.kernel.symbolic import Dim, Sym, substitute, symbols_of
from engine.errors import UnsupportedError
from engine.graph.control import EmptySequenceType
from engine.graph.types import ObjectType, OptionalType, SequenceType, TensorType, Type
from engine.ir.sizes import invalid
from engine.ir.tracer import tracer


class RanksDiffer(UnsupportedError):
    """No one type fits, because rank is static. Callers may specialise instead."""


class Incoming(NamedTuple):
    """A value's type, and the equalities that hold where it leaves its block."""

    type: Type
    equalities: Mapping[Sym, Dim]


class TypeJoin:
    """Divides the symbols that exist now from those made later, which stay inside their blocks."""

    def __init__(self) -> None:
        self._ranks = tracer().symbols
        self._count = len(self._ranks)

    def is_outer(self, *dims: Dim) -> bool:
        return all(self._ranks.get(symbol, -1) < self._count for symbol in symbols_of(*dims))

    def erased(self, declared: Type) -> object:
        """Equal for types that differ only in their inner sizes."""
        if isinstance(declared, OptionalType):
            return (self.erased(declared.inner),)
        if not isinstance(declared, TensorType):
            return declared
        return declared.dtype, [dim if self.is_outer(dim) else None for dim in declared.shape]

    def join(self, incoming: Sequence[Incoming]) -> Type:
        """A type that all fit, with a new symbol for each size that is not one outer size."""
        types = [value.type for value in incoming]
        if any(isinstance(t, OptionalType) for t in types):
            inner = [Incoming(_unwrapped(t), equalities) for t, equalities in incoming]
            return OptionalType(self.join(inner))
        objects = [t for t in types if isinstance(t, ObjectType)]
        if len(objects) == len(types) and len(set(objects)) == 1:
            return objects[0]
        if objects:
            return ObjectType()
        if len({(isinstance(t, TensorType), t.dtype) for t in _shaped(incoming)}) > 1:
            raise invalid(f"a value may be {' or '.join(map(str, dict.fromkeys(types)))}")
        first = _shaped(incoming)[0]
        filled = [a for a in incoming if not isinstance(a.type, EmptySequenceType)]
        if not filled:
            return first
        shape = self._common_shape(filled)
        if isinstance(first, SequenceType):
            return SequenceType(first.dtype, shape)
        if shape is None:
            cause = f"the rank of a value varies: {' or '.join(map(str, types))}"
            raise RanksDiffer(tracer().site.explain(cause))
        return TensorType(first.dtype, tuple(tracer().symbol() if d is None else d for d in shape))

    def _common_shape(self, incoming: Sequence[Incoming]) -> tuple[Dim | None, ...] | None:
        shapes = [t.shape for t in _shaped(incoming) if t.shape is not None]
        if len(shapes) < len(incoming) or len(set(map(len, shapes))) > 1:
            return None
        equalities = [value.equalities for value in incoming]
        return tuple(self._common_size(sizes, equalities) for sizes in zip(*shapes))

    def _common_size(
        self, sizes: Sequence[Dim | None], known: Sequence[Mapping[Sym, Dim]]
    ) -> Dim | None:
        given = [size for size in sizes if size is not None]
        if len(given) < len(sizes):
            return None
        simplest = list(map(substitute, given, known))
        for candidate in (*given, *simplest):
            if self.is_outer(candidate) and [substitute(candidate, e) for e in known] == simplest:
                return candidate
        return None


def _unwrapped(declared: Type) -> Type:
    return declared.inner if isinstance(declared, OptionalType) else declared


def _shaped(incoming: Sequence[Incoming]) -> list[TensorType | SequenceType]:
    return [t for t, _ in incoming if isinstance(t, TensorType | SequenceType)]
