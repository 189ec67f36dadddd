"""Tables of sizes: the values of the symbols in scope, and all that was worked out from them.

Equal shapes give the very same table, so a repeated call checks and evaluates nothing again.
"""

import math
from collections.abc import Callable, Sequence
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
    formula = Formula([dim for shape in shapes for dim in shape])

    def query(known: Known) -> list[tuple[int, ...]]:
        sizes = iter(formula(known))
        found = [tuple(next(sizes) for _ in shape) for shape in shapes]
        for shape in found:
            # NumPy refuses an empty array too if its other sizes multiply to this much.
            if min(shape, default=0) < 0 or 16 * math.prod(filter(None, shape)) >= TOO_MANY_BYTES:
                raise ShapeError(f"{site}: no tensor can have the shape {list(shape)}")
        return found

    return query


def segment_query(segment: Segment) -> Query:
    """The values of a segment's symbols, if all of its sizes then fit in 64 bits."""
    nbytes = Formula(list(dict.fromkeys(segment.temps)))
    sizes = Formula(list({size: None for launch in segment.launches for size in launch.sizes}))

    def query(known: Known) -> tuple[int, ...]:
        symbols = tuple([known[symbol] for symbol in segment.symbols])
        absurd = [n for n in nbytes(known) if not 0 <= n < TOO_MANY_BYTES]
        absurd += [n for n in (*symbols, *sizes(known)) if not -(1 << 63) <= n < 1 << 63]
        if absurd:
            site = Site(next((name for step in segment.launches for name in step.nodes), ""))
            raise ShapeError(f"{site} or a node after it needs the impossible size {absurd[0]}")
        return symbols

    return query


def guard_query(conditions: Sequence[Condition]) -> Query:
    formula = Formula([condition.holds for condition in conditions])

    def query(known: Known) -> None:
        for condition, holds in zip(conditions, formula(known)):
            if holds:
                continue
            if condition.assumed:
                raise Respecialise(condition.site, condition.holds, known)
            raise ShapeError(condition.site.explain(*condition.message, sizes=known))

    return query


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
