"""Tables of sizes: the values of the symbols in scope, and all that was worked out from them.

Equal shapes give the very same table, so a repeated call checks and evaluates nothing again.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

from devices.kernel.evaluate import Formula
from devices.kernel.symbolic import Dim, Sym, substitute
from devices.segment import Segment
from engine.errors import InputError, RunError, ShapeError
from engine.graph.guards import Respecialise
from engine.graph.site import Site
from engine.graph.types import ObjectType, OptionalType, SequenceType, TensorType, Type
from engine.values import TENSORS, has_kind, register_kind, wrong_kind
from engine.vm.instructions import Condition, ShapeOf

#: Tables that one instruction remembers.
MOST_TABLES = 256
#: No tensor may have this many bytes, so that offsets into it cannot overflow.
TOO_MANY_BYTES = 1 << 62

Known = dict[Sym, int]
Query = Callable[[Known], Any]


class Sizes(dict[Query, Any]):
    """`sizes[query]` is `query(sizes.known)`, worked out once."""

    __slots__ = ("known",)
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, known: Known) -> None:
        self.known = known

    def __missing__(self, query: Query) -> Any:
        answer = self[query] = query(self.known)
        return answer


register_kind(Sizes, "shape")


def shapes_query(shapes: Sequence[Sequence[Dim]], site: Site) -> Query:
    numbers: dict[tuple[Dim, ...], int] = {}
    order = [numbers.setdefault(tuple(shape), len(numbers)) for shape in shapes]
    formula = Formula([dim for shape in numbers for dim in shape])
    spans = [slice(*span) for span in pairwise(accumulate(map(len, numbers), initial=0))]

    def query(known: Known) -> list[tuple[int, ...]]:
        found = list(map(formula(known).__getitem__, spans))
        for shape in found:
            # NumPy refuses an empty array too if its other sizes multiply to this much.
            if min(shape, default=0) < 0 or 16 * math.prod(filter(None, shape)) >= TOO_MANY_BYTES:
                raise ShapeError(f"{site}: no tensor can have the shape {list(shape)}")
        return list(map(found.__getitem__, order))

    return query


def segment_query(segment: Segment) -> Query:
    """The values of a segment's symbols, if all of its sizes then fit in 64 bits."""
    temps = list(dict.fromkeys(segment.temps))
    sizes = {size: None for launch in segment.launches for size in launch.sizes}
    checked = [size for size in sizes if isinstance(size, Sym) or abs(size) >= TOO_MANY_BYTES]
    formula, count = Formula([*temps, *checked], segment.symbols), len(temps)

    def query(known: Known) -> tuple[int, ...]:
        symbols = tuple(map(known.__getitem__, segment.symbols))
        values = formula.at(symbols) + symbols
        if not values or 0 <= min(values) <= max(values) < TOO_MANY_BYTES:
            return symbols
        absurd = [n for n in values[:count] if not 0 <= n < TOO_MANY_BYTES]
        absurd += [n for n in values[count:] if not -(1 << 63) <= n < 1 << 63]
        if absurd:
            site = Site(next((name for step in segment.launches for name in step.nodes), ""))
            raise ShapeError(f"{site} or a node after it needs the impossible size {absurd[0]}")
        return symbols

    return query


def guard_query(conditions: Sequence[Condition]) -> Query:
    formula = Formula([condition.holds for condition in conditions])

    def query(known: Known) -> None:
        values = formula(known)
        for condition, holds in () if all(values) else zip(conditions, values):
            if holds:
                continue
            if condition.assumed:
                raise Respecialise(condition.site, condition.holds, known)
            raise ShapeError(condition.site.explain(*condition.message, sizes=known))

    return query


class Matcher:
    """Binds the symbols of some tensor types to shapes, and checks them, with no search."""

    def __init__(self, types: Sequence[TensorType]) -> None:
        dims = [dim for tensor in types for dim in tensor.shape]
        plain = {dim: n for n, dim in reversed([*enumerate(dims)]) if _is_symbol(dim)}
        self._symbols: list[Any] = list(reversed(plain))
        self._positions = list(reversed(plain.values()))
        self._ranks, self._sizes = [len(tensor.shape) for tensor in types], Formula(dims)

    def __call__(self, shapes: Sequence[tuple[int, ...]], outer: Known) -> Known | None:
        """`outer` with the new symbols, or None if the shapes do not match."""
        if list(map(len, shapes)) != self._ranks:
            return None
        sizes = tuple(chain.from_iterable(shapes))
        known = dict(zip(self._symbols, map(sizes.__getitem__, self._positions))) | outer
        return known if self._sizes(known) == sizes else None


def _is_symbol(dim: Dim) -> bool:
    return isinstance(dim, Sym) and dim.op == "symbol"


def match_types(instruction: ShapeOf, values: Sequence[Any], outer: Known) -> Known:
    """The sizes with the new symbols of the types bound, if the values have those types."""
    known = dict(outer)
    tensors = []
    for value, declared, site in zip(values, instruction.types, instruction.sites):
        if (expected := _missing_kind(value, declared)) is not None:
            error = InputError if instruction.sizes is None else RunError
            raise error(f"{site}: {wrong_kind(expected, value)}")
        if isinstance(declared, TensorType):
            tensors.append((value, declared, site))
            for dim, size in zip(declared.shape, value.shape):
                if isinstance(dim, Sym) and dim.op == "symbol":
                    known.setdefault(dim, size)
    for value, declared, site in tensors:
        shape = tuple([substitute(dim, known) for dim in declared.shape])
        if value.dtype != declared.dtype or value.shape != shape:
            wanted = TensorType(declared.dtype, shape) if len(shape) == len(value.shape) else None
            got = TensorType(value.dtype, value.shape)
            raise ShapeError(f"{site}: expected {wanted or declared}, got {got}")
    return known


def _missing_kind(value: Any, declared: Type) -> str | None:
    match declared:
        case TensorType():
            return None if isinstance(value, TENSORS) else "tensor"
        case SequenceType():
            return None if isinstance(value, list) else "sequence"
        case OptionalType(inner):
            return None if value is None else _missing_kind(value, inner)
        case ObjectType(key):
            return None if has_kind(value, key) else key
